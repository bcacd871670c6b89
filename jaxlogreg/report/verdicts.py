"""The report's findings, each in a sentence."""

import math
from collections.abc import Sequence

from jaxlogreg.report import words
from jaxlogreg.report.cautions import remark
from jaxlogreg.report.standings import who
from jaxlogreg.report.text import printable
from jaxlogreg.study.ranking import Contest, started, validation_loss
from jaxlogreg.study.results import Results, RunRecord
from jaxlogreg.training.result import Status


def count_runs(runs: Sequence[RunRecord]) -> str:
    """`12 runs: 9 converged, 3 diverged.`"""
    begun = list(filter(started, runs))
    waiting = f"{len(runs) - len(begun):,} never started" * (len(begun) < len(runs))
    counts = ", ".join(filter(None, [words.tally(begun), waiting]))
    return f"{words.plural(len(runs), 'run')}: {counts}."


def winner(contest: Contest) -> str:
    """Who won, and by how much. Empty where there is no rival."""
    if len(contest.entries) < 2:
        return ""
    first, second = contest.entries[:2]
    names = words.name_entries(contest)
    if first.best.gap == math.inf:
        return "Every optimizer diverged."
    if first.best.passes == math.inf:
        return f"No optimizer reached the target. {names[first]} came nearest."
    passes = f"{words.passes(first.best.passes)} pass{'es' * (first.best.passes != 1)}"
    if second.best.passes == math.inf:
        return f"Only {names[first]} reached the target, in {passes}."
    if second.best.passes == first.best.passes:
        tied = [names[entry] for entry in contest.entries if entry.best.passes == first.best.passes]
        return f"{', '.join(tied[:-1])} and {tied[-1]} tie: each reached the target in {passes}."
    behind = f"{names[second]} is next, with {words.passes(second.best.passes)}"
    return f"{names[first]} wins: it reached the target in {passes}. {behind}."


def best_model(results: Results, contests: Sequence[Contest]) -> str:
    """Which run is the best, and how good it is; or why there is none."""
    if results.best is None:
        objectives = {run.objective for run in results.runs}
        if len(objectives) > 1 and not any(run.validation for run in results.runs):
            return (
                "No best model: the objectives differ and nothing is held out. "
                "Set data.validation or train.folds to choose among them."
            )
        return "No best model: no run gave a usable one."
    run = results.runs[results.best]
    contest = next(contest for contest in contests if contest.holds(results.best))
    trial = next(trial for trial in contest.trials if run in trial.runs)
    name = [*who(contest, trial).values(), words.name_contests(contests)[contest]]
    scores = f"J = {run.fit.cost:.7g} and training accuracy {run.accuracy:.3f}"
    if run.fit.fold is not None:
        scores += f" in fold {run.fit.fold}"
    reason = "J"
    if run.validation:
        mean = "mean " * (len(trial.runs) > 1)
        reason = f"{mean}validation log loss ({validation_loss(trial.runs):.4f})"
    by = f", by {reason}" * (len(results.runs) > 1)
    sentence = f"Best model{by}: {', '.join(filter(None, name))}, with {scores}."
    if run.fit.status == Status.CONVERGED:
        return sentence
    why = "" if remark(run.fit) else printable(run.fit.message)  # A table's warning has the rest.
    return f"{sentence} It did not converge. {why}".strip()
