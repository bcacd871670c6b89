"""What a reader should know before trusting a table: edges of grids, and runs that went wrong."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jaxlogreg.report import words
from jaxlogreg.report.text import printable
from jaxlogreg.study.ranking import TARGET_GAP, Contest, Entry, Traits, Trial
from jaxlogreg.training.result import Fit, Status

COMPLEXITY = ("l2", "l1", "data.degree")  # the settings that validation chooses


def entry_cautions(names: Mapping[Entry, str]) -> list[str]:
    """About each entry's best trial. Entries with the same thing to say share a line."""
    about = defaultdict(list)
    for entry, name in names.items():
        edges = _edges(entry.best.tuning, [trial.tuning for trial in entry.trials])
        for caution in [*_troubles(entry.best), *(edges if entry.best.gap < math.inf else [])]:
            about[caution].append(name)
    return [f"{', '.join(entries)}: {caution}" for caution, entries in about.items()]


def penalty_cautions(contests: Sequence[Contest], best: int | None) -> list[str]:
    """About the penalty and degree that validation chose."""
    tried = [contest.traits for contest in contests]
    return [
        caution
        for contest in contests
        if contest.holds(best)
        for caution in _edges({key: contest.traits.get(key) for key in COMPLEXITY}, tried)
    ]


def _edges(chosen: Traits, tried: Sequence[Traits]) -> Iterator[str]:
    for key, value in chosen.items():
        values = {traits[key] for traits in tried if type(traits.get(key)) in (int, float)}
        nothing_lower = value == (1 if key == "data.degree" else 0)
        if len(values) > 1 and value in (min(values), max(values)) and not nothing_lower:
            edge = "largest" if value == max(values) else "smallest"
            yield (
                f"The best {words.last(key)}, {words.short(value)}, is the {edge} tried. "
                "Widen the grid: a better one may lie past its edge."
            )


def _troubles(trial: Trial) -> Iterator[str]:
    """One message for each way in which the repeats ended badly."""
    telling = {run.fit.status: run.fit for run in reversed(trial.runs) if _matters(run.fit)}
    yield from (printable(fit.message) for fit in telling.values())
    if trial.passes < math.inf and trial.gap > TARGET_GAP:
        yield "It met the target and left it again: see its final gap."


def _matters(fit: Fit) -> bool:
    return fit.status not in (Status.CONVERGED, Status.MAX_STEPS)
