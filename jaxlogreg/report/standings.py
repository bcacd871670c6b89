"""The report's tables as plain text, which the terminal and the page each lay out their own way."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxlogreg.report import words
from jaxlogreg.report.cautions import penalty_cautions, trial_cautions, tuning_cautions
from jaxlogreg.report.text import printable
from jaxlogreg.study.ranking import (
    LEADING_ENTRIES,
    TARGET_GAP,
    Contest,
    Traits,
    Trial,
    leaves,
    started,
    validation_loss,
)
from jaxlogreg.study.results import RunRecord

Row = dict[str, str]  # cells by header

WORD_COLUMNS = {
    "#",
    "objective",
    "optimizer",
    "setting",
    "best setting",
    "status",
    "message",
    "coordinate",
}
TARGET = np.format_float_scientific(TARGET_GAP, trim="-", exp_digits=1)
_MOST_RUNS = 1000


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    caption: str
    marked: int | None = None  # the row that stands out
    cautions: list[str] = field(default_factory=list)

    @property
    def headers(self) -> list[str]:
        """Of the columns that have something to say."""
        blank = ("", words.NOTHING)
        return [
            h for h in next(iter(self.rows), ()) if any(row[h] not in blank for row in self.rows)
        ]


def ranking_table(contest: Contest, objective: str) -> Table:
    """The contest's optimizers in order, each at its best setting."""
    names, entries = words.name_entries(contest), contest.entries[:LEADING_ENTRIES]
    setting = "best setting" if any(len(entry.trials) > 1 for entry in entries) else "setting"
    rows = [
        {
            "#": str(place) if len(entries) > 1 else "",
            "optimizer": names[entry],
            "passes to target": _passes(entry.best),
            "final gap": words.gap(entry.best.gap) if contest.has_optimum else "",
            "final J": "" if contest.has_optimum else _cost(entry.best),
            setting: words.spell(entry.best.tuning),
            **_effort(entry.best),
            **_scores(entry.best),
        }
        for place, entry in enumerate(entries, start=1)
    ]
    shown = {entry: names[entry] for entry in entries}
    caption = [_rule(contest), _averages(entries[0].best), _left_out(contest.entries, entries)]
    return Table(
        title=f"Optimizers at {objective}" if objective else "Optimizers",
        rows=rows,
        caption=" ".join(filter(None, caption)),
        marked=0 if len(entries) > 1 else None,
        cautions=[*tuning_cautions(shown), *trial_cautions((n, e.best) for e, n in shown.items())],
    )


def objectives_table(contests: Sequence[Contest], best: int | None) -> Table:
    """A row for each objective, with its best model."""
    names, models = words.name_contests(contests), {c: best_predictor(c) for c in contests}
    by_loss = sorted(contests, key=lambda contest: validation_loss(models[contest].runs))
    kept = set(by_loss[:LEADING_ENTRIES])
    shown = [contest for contest in contests if contest in kept]
    rows = [
        {
            "objective": names[contest] or "default",
            **_scores(models[contest]),
            "final J": _cost(models[contest]),
            **who(contest, models[contest]),
            **_effort(models[contest]),
        }
        for contest in shown
    ]
    held_out = any(run.validation for run in models[by_loss[0]].runs)
    caption = [
        f"Each objective's model with the lowest {'validation log loss' if held_out else 'J'}.",
        "Values of J from different objectives cannot be compared.",
        _averages(models[shown[0]]),
        _left_out(contests, shown),
    ]
    marked = next((row for row, contest in enumerate(shown) if contest.holds(best)), None)
    cautions = penalty_cautions(contests, best) + trial_cautions(
        (names[c], models[c]) for c in shown
    )
    return Table("Objectives", rows, " ".join(filter(None, caption)), marked, cautions)


def best_predictor(contest: Contest) -> Trial:
    """The trial with the best model, which need not be the quickest."""
    return min(contest.trials, key=lambda trial: (validation_loss(trial.runs), trial.gap))


def runs_table(runs: Sequence[RunRecord]) -> Table:
    """A row for each run, with its message."""
    shown = runs[:_MOST_RUNS]
    rows = [
        {
            "optimizer": words.name_optimizer(leaves(run.fit.settings)),
            "setting": words.spell(_chosen(run)),
            "status": str(run.fit.status) if started(run) else "never started",
            "final J": words.number(run.fit.cost, ".7g"),
            "final gap": words.gap(run.gap),
            "steps": f"{run.fit.steps:,}",
            "val. loss": words.number(validation_loss([run]), ".4f"),
            "message": printable(run.fit.message),
        }
        for run in shown
    ]
    return Table("Every run", rows, _left_out(runs, shown))


def gradient_table(check: dict[str, Any]) -> Table:
    """A stored gradient check, coordinate by coordinate."""
    rows = [
        {
            "coordinate": printable(row["name"]),
            **{
                way: words.number(row[way], ".9g")
                for way in ("autodiff", "analytic", "differences")
            },
            "error": words.number(row["error"], ".1e"),
        }
        for row in check["coordinates"][:LEADING_ENTRIES]
    ]
    title = f"{len(rows):,} of {words.plural(check['parameters'], 'coordinate')}"
    caption = f"At the point '{check['point']}'. The points tried: {', '.join(check['points'])}."
    return Table(title, rows, caption)


def _chosen(run: RunRecord) -> Traits:
    """A run's optimizer arguments, the other single values that grids chose, and its fold."""
    chosen = words.arguments(leaves(run.fit.settings)) | {
        key: value
        for key, value in run.choices.items()
        if not isinstance(value, dict) and not key.startswith("optimizer")
    }
    return chosen if run.fit.fold is None else chosen | {"fold": run.fit.fold}


def _rule(contest: Contest) -> str:
    optima = {repeat.run.optimum for repeat in contest.repeats}
    if not contest.has_optimum:
        target = f"No J* is known, so the target is to come within {TARGET} of the lowest final J."
    elif len(optima) > 1:
        target = f"The target is J - J* <= {TARGET}, with the J* of each run's own training rows."
    else:
        target = f"The target is J - J* <= {TARGET}, where J* = {optima.pop():.10g}."
    if len(contest.trials) == 1:
        return target
    measure = "gap" if contest.has_optimum else "J"
    return f"{target} Ranked by passes over the data to reach it and stay, then by final {measure}."


def _averages(trial: Trial) -> str:
    over = words.repeats(trial.runs)
    return f"Over {over}: means of the scores, and medians of the rest." if over else ""


def _left_out(everything: Sequence[object], shown: Sequence[object]) -> str:
    missing = len(everything) - len(shown)
    return f"Another {missing:,} are in results.csv." if missing else ""


def who(contest: Contest, trial: Trial) -> Row:
    entry = next(entry for entry in contest.entries if trial in entry.trials)
    return {"optimizer": words.name_entries(contest)[entry], "setting": words.spell(trial.tuning)}


def _passes(trial: Trial) -> str:
    if np.isinf(trial.passes):
        return "not reached"
    reached = sum(np.isfinite(repeat.passes) for repeat in trial.repeats)
    share = f" ({reached} of {len(trial.repeats)})" * int(reached < len(trial.repeats))
    return words.passes(trial.passes) + share


def _cost(trial: Trial) -> str:
    return words.number(trial.cost, ".7g")


def _effort(trial: Trial) -> Row:
    fits = [run.fit for run in trial.runs]
    statuses = {fit.status for fit in fits}
    return {
        "status": str(statuses.pop()) if len(statuses) == 1 else words.tally(trial.runs),
        "steps": words.number(_median(fit.steps for fit in fits), ",.0f"),
        "seconds": words.number(_median(fit.run_seconds for fit in fits), ".4f"),
    }


def _scores(trial: Trial) -> Row:
    """How well a trial predicts: the held-out rows, or else those that it was trained on."""
    held_out = [run.validation or {} for run in trial.runs]
    return {
        "accuracy": _mean([run.accuracy for run in trial.runs if not run.validation], ".3f"),
        "val. loss": words.number(validation_loss(trial.runs), ".4f"),
        "val. acc.": _mean([scores.get("accuracy") for scores in held_out], ".3f"),
        "val. AUC": _mean([scores.get("auc") for scores in held_out], ".3f"),
    }


def _median(values: Iterable[float]) -> float | None:
    known = [value for value in values if np.isfinite(value)]
    return statistics.median(known) if known else None


def _mean(values: Iterable[float | None], form: str) -> str:
    known = [value for value in values if value is not None and np.isfinite(value)]
    return words.number(statistics.fmean(known) if known else None, form)
