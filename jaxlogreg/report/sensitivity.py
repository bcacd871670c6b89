"""How much the learning rate matters to each optimizer of a contest."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxlogreg.report import canvas, words
from jaxlogreg.report.canvas import Plot
from jaxlogreg.report.convergence import GAP, entry_styles
from jaxlogreg.study.ranking import Contest, Entry, Trial

_SHELF = 1.06  # the height, in axes, of the row of rates that have no value to show


def sensitivity_plots(contest: Contest) -> Iterator[Plot]:
    """Passes to the target and the final gap against the rate, if some optimizer tried several."""
    trials = [trial for entry in entry_styles(contest) for trial in by_rate(entry).values()]
    if any(0 < trial.passes < math.inf for trial in trials):
        figure = _draw(contest, "passes to the target", "not\nreached", lambda trial: trial.passes)
        caption = "A wide valley is an optimizer that is easy to tune. A ring marks its best rate."
        yield Plot("sensitivity-passes", figure, caption)
    if any(trial.gap < math.inf for trial in trials):
        measure, value = (GAP, _gap) if contest.has_optimum else ("J", lambda trial: trial.cost)
        figure = _draw(contest, f"final {measure}", "diverged", value)
        yield Plot("sensitivity-gap", figure, "Where each rate ended, converged or out of budget.")


def by_rate(entry: Entry) -> dict[float, Trial]:
    """The best trial at each learning rate, or at each height of a schedule, the lowest first."""
    for key in entry.best.tuning:
        if key.endswith(("learning_rate", ".init_value", ".peak_value")):
            worst_first = sorted(entry.trials, key=lambda t: (t.passes, t.gap), reverse=True)
            rates = {t.tuning[key]: t for t in worst_first if (t.tuning[key] or 0) > 0}
            if len(rates) > 1:
                return dict(sorted(rates.items()))
    return {}


def _gap(trial: Trial) -> float:
    return max(trial.gap, words.GAP_FLOOR)


def _draw(contest: Contest, ylabel: str, missing: str, value: Callable[[Trial], float]) -> Figure:
    names, styles = words.name_entries(contest), entry_styles(contest)
    tuned = {entry: trials for entry in styles if (trials := by_rate(entry))}
    figure, axes = canvas.new_axes("learning rate", ylabel)
    rates = [rate for trials in tuned.values() for rate in trials]
    values = [v for trials in tuned.values() for t in trials.values() if (v := value(t)) < math.inf]
    canvas.log_scale(axes, "x", min(rates), max(rates))
    if min(values) > 0:
        canvas.log_scale(axes, "y", min(values), max(values))

    lines, shelved = [], 0
    for entry, trials in tuned.items():
        x, y = np.array(list(trials)), np.array([value(trial) for trial in trials.values()])
        every = max(1, len(x) // 20)
        lines.append((axes.plot(x, y, markevery=every, **styles[entry])[0], names[entry]))
        chosen = [trial is entry.best for trial in trials.values()]
        axes.plot(x[chosen], y[chosen], "o", ms=8, mfc="none", mec=styles[entry]["color"], mew=0.8)
        if np.isinf(y).any():
            _shelve(axes, x[np.isinf(y)][::every], shelved, styles[entry])
            shelved += 1
    if shelved:
        middle = _SHELF + 0.02 * (shelved - 1)
        axes.text(-0.02, middle, missing, transform=axes.transAxes, ha="right", va="center", size=7)
    canvas.add_legend(figure, lines)
    return figure


def _shelve(axes: Axes, rates: np.ndarray, row: int, style: dict[str, Any]) -> None:
    """Show failed rates as hollow markers above the axes, a row for each optimizer."""
    heights = np.full(len(rates), _SHELF + 0.04 * row)
    above = axes.get_xaxis_transform()
    axes.plot(rates, heights, transform=above, clip_on=False, ls="", mfc="none", mew=0.7, **style)
