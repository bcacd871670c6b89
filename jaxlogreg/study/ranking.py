"""Which optimizer wins, and which run is best.

Runs are sorted into three levels. A `Contest` holds those with the same data, loss and penalty.
An `Entry` is one optimizer in a contest. A `Trial` is an entry at one point of its tuning grid,
and holds the repeats: runs that differ only in seed or fold.

Trials are ordered by the median number of data passes until J - J* <= TARGET_GAP for good, and
then by the median final gap. An entry is as good as its best trial. Where there is no J*, the
lowest J that any run ended with on the same rows stands in for it.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxlogreg.study.results import RunRecord
from jaxlogreg.training.result import History, Status

TARGET_GAP = 1e-6
# Timing a run alone forgoes the speed of a grid, so only so much is timed and reported in full.
FEATURED_CONTESTS, LEADING_ENTRIES, TIMED_REPEATS = 3, 50, 5

TUNED = "tuned"  # stands in an entry's traits for a value that its trials vary

_OBJECTIVE_KEYS = {"data", "loss", "l2", "l1", "intercept", "folds"}

T = TypeVar("T")
Traits = dict[str, Any]  # settings by dotted key, such as "optimizer.momentum"


class Repeat(NamedTuple):
    """A run, measured from J* or its stand-in. A run that diverged is infinitely bad."""

    position: int  # among all runs
    run: RunRecord
    passes: float  # from which it stayed within the target gap; inf if it ended outside
    gap: float


@dataclass(frozen=True, eq=False)
class Trial:
    tuning: Traits
    repeats: list[Repeat]

    @cached_property
    def passes(self) -> float:
        return statistics.median(repeat.passes for repeat in self.repeats)

    @cached_property
    def gap(self) -> float:
        return statistics.median(repeat.gap for repeat in self.repeats)

    @property
    def cost(self) -> float:
        return statistics.median(run.fit.cost if _usable(run) else math.inf for run in self.runs)

    @property
    def runs(self) -> list[RunRecord]:
        return [repeat.run for repeat in self.repeats]


@dataclass(frozen=True, eq=False)
class Entry:
    traits: Traits
    trials: list[Trial]  # in the order written

    @cached_property
    def best(self) -> Trial:
        return min(self.trials, key=_score)


@dataclass(frozen=True, eq=False)
class Contest:
    traits: Traits
    entries: list[Entry]  # the winner first

    @cached_property
    def trials(self) -> list[Trial]:
        return [trial for entry in self.entries for trial in entry.trials]

    @cached_property
    def repeats(self) -> list[Repeat]:
        return [repeat for trial in self.trials for repeat in trial.repeats]

    @cached_property
    def has_optimum(self) -> bool:
        return all(repeat.run.optimum is not None for repeat in self.repeats)

    def holds(self, position: int | None) -> bool:
        return any(repeat.position == position for repeat in self.repeats)


def rank(runs: Sequence[RunRecord]) -> list[Contest]:
    """A contest for each objective, in the order written. Runs that never started are left out."""
    contests = []
    for objective, rivals in _group(_measure(runs), lambda r: _objective(r.run)):
        entries = [
            Entry(method, [Trial(*trial) for trial in _group(tried, lambda r: _tuning(r.run))])
            for method, tried in _group(rivals, lambda r: _method(r.run))
        ]
        contests.append(Contest(objective, sorted(entries, key=lambda entry: _score(entry.best))))
    return contests


def featured(contests: Sequence[Contest], best: int | None) -> list[Contest]:
    """The contests to time and draw: the best run's, then others with something to compare."""
    ordered = sorted(contests, key=lambda contest: not contest.holds(best))
    return [*ordered[:1], *(c for c in ordered[1:] if len(c.trials) > 1)][:FEATURED_CONTESTS]


def finalists(runs: Sequence[RunRecord]) -> list[int]:
    """The runs whose seconds the report shows, and that have no time of their own yet."""
    return sorted(
        repeat.position
        for contest in featured(rank(runs), best_run(runs))
        for entry in contest.entries[:LEADING_ENTRIES]
        for repeat in entry.best.repeats[:TIMED_REPEATS]
        if math.isnan(repeat.run.fit.run_seconds)
        and repeat.run.fit.status not in (Status.DIVERGED, Status.INTERRUPTED)
    )


def best_run(runs: Sequence[RunRecord]) -> int | None:
    """The run with the lowest validation log loss, averaged over its repeats, else the lowest J.

    None where objectives differ and nothing is held out, or where no run gave a usable model.
    """
    positions = range(len(runs))
    if any(run.validation for run in runs):
        groups = _group(positions, lambda i: leaves(runs[i].fit.settings) | {"seed": None})
        _, repeats = min(groups, key=lambda group: validation_loss(runs[i] for i in group[1]))
        best = min(repeats, key=lambda i: validation_loss([runs[i]]))
        return best if validation_loss([runs[best]]) < math.inf else None
    if len({run.objective for run in runs}) > 1:
        return None
    usable = (i for i in positions if _usable(runs[i]))
    return min(usable, key=lambda i: runs[i].fit.cost, default=None)


def validation_loss(repeats: Iterable[RunRecord]) -> float:
    """The mean log loss on held-out rows. One repeat with none to show makes it infinite."""
    losses = [
        run.validation["log_loss"] if run.validation and _usable(run) else None for run in repeats
    ]
    mean = statistics.mean(math.inf if loss is None else loss for loss in losses)
    return math.inf if math.isnan(mean) else mean


def started(run: RunRecord) -> bool:
    return run.fit.status != Status.INTERRUPTED or not math.isnan(run.fit.cost)


def _usable(run: RunRecord) -> bool:
    return run.fit.status != Status.DIVERGED and math.isfinite(run.fit.cost)


def _score(trial: Trial) -> tuple[float, float]:
    return trial.passes, trial.gap


def _measure(runs: Sequence[RunRecord]) -> Iterator[Repeat]:
    lowest: dict[str, float] = {}
    for run in filter(_usable, runs):
        lowest[run.objective] = min(run.fit.cost, lowest.get(run.objective, math.inf))
    for position, run in enumerate(runs):
        if _usable(run):
            goal = lowest[run.objective] if run.optimum is None else run.optimum
            gap = run.fit.cost - goal if run.gap is None else run.gap
            yield Repeat(position, run, _passes_to_stay(run.fit.history, goal), gap)
        elif started(run):
            yield Repeat(position, run, math.inf, math.inf)


def _passes_to_stay(history: History, goal: float) -> float:
    """An unstable rate can dip into the target by luck, so only the last arrival counts."""
    within = history.cost.astype(float) - goal <= TARGET_GAP
    staying = history.passes[np.logical_and.accumulate(within[::-1])[::-1]]
    return float(staying[0]) if staying.size else math.inf


def _objective(run: RunRecord) -> Traits:
    return leaves({k: v for k, v in run.fit.settings.items() if k in _OBJECTIVE_KEYS})


def _tuning(run: RunRecord) -> Traits:
    """The optimizer's learning rate, and its other arguments that came from a grid."""
    return {
        key: value
        for key, value in leaves({"optimizer": run.fit.settings["optimizer"]}).items()
        if (key.endswith(".learning_rate") and value is not None)
        or (key in run.choices and not key.endswith(".name"))
    }


def _method(run: RunRecord) -> Traits:
    """What tells one entry from another: all but the objective, the tuning and the seed."""
    rest = {k: v for k, v in run.fit.settings.items() if k not in {*_OBJECTIVE_KEYS, "seed"}}
    tuning = _tuning(run)
    return {key: TUNED if key in tuning else value for key, value in leaves(rest).items()}


def leaves(tree: Mapping[Any, Any], prefix: str = "") -> Traits:
    """Nested settings by dotted key. A chain's links are numbered; any other list is one value."""
    found = {}
    for key, value in tree.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            found.update(leaves(value, f"{prefix}{key}."))
        else:
            found[f"{prefix}{key}"] = value
    return found


def _group(items: Iterable[T], traits_of: Callable[[T], Traits]) -> list[tuple[Traits, list[T]]]:
    """Items with equal traits together, in the order of first appearance."""
    groups: dict[str, tuple[Traits, list[T]]] = {}
    for item in items:
        traits = traits_of(item)
        groups.setdefault(repr(sorted(traits.items())), (traits, []))[1].append(item)
    return list(groups.values())
