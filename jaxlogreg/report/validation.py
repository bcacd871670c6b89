"""Validation log loss against the penalty, or against the degree, with the chosen value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxlogreg.report import canvas, words
from jaxlogreg.report.canvas import Plot
from jaxlogreg.report.cautions import COMPLEXITY
from jaxlogreg.report.standings import best_predictor
from jaxlogreg.study.ranking import Contest, validation_loss

_LABELS = {"l2": "penalty l2", "l1": "penalty l1", "data.degree": "polynomial degree"}


def validation_plots(contests: Sequence[Contest], best: int | None) -> Iterator[Plot]:
    """One figure, if rows were held out and a penalty or the degree has a grid."""
    losses = {contest: validation_loss(best_predictor(contest).runs) for contest in contests}
    scored = [contest for contest in contests if losses[contest] < math.inf]
    varied = [key for key in COMPLEXITY if len({c.traits.get(key) for c in scored}) > 1]
    if not varied:
        return
    key = varied[0]
    figure, axes = canvas.new_axes(_LABELS[key], "validation log loss")
    _scale(axes, key, [contest.traits[key] for contest in scored])

    families = _families(scored, key)
    leading = sorted(families, key=lambda name: min(losses[c] for c in families[name]))
    shown = [name for name in families if name in leading[: canvas.MOST_SERIES]]
    lines = [(_draw(axes, families[n], key, canvas.series(i)), n) for i, n in enumerate(shown)]
    legend = lines if len(families) > 1 else []
    for chosen in (contest for contest in scored if contest.holds(best)):
        axes.axvline(chosen.traits[key], **canvas.GUIDE, zorder=1)
        (ring,) = axes.plot(chosen.traits[key], losses[chosen], "ko", ms=8, mfc="none", mew=0.9)
        legend.append((ring, f"chosen: {words.spell({key: chosen.traits[key]})}"))
    if legend:
        canvas.add_legend(figure, legend)
    _frame_valley(axes, [losses[contest] for contest in scored])
    over = words.repeats(best_predictor(scored[0]).runs)
    spread = f" Mean and standard error over {over}." if over else ""
    yield Plot("validation", figure, f"Log loss on the held-out rows, with no penalty.{spread}")


def _families(contests: Sequence[Contest], key: str) -> dict[str, list[Contest]]:
    """Contests that differ only in `key`, in its order, named by what else they share."""
    families = defaultdict(list)
    others = words.differences([contest.traits | {key: None} for contest in contests])
    for contest, traits in zip(contests, others, strict=True):
        families[words.spell(traits)].append(contest)
    return {name: sorted(found, key=lambda c: c.traits[key]) for name, found in families.items()}


def _scale(axes: Axes, key: str, values: Sequence[float]) -> None:
    if key == "data.degree":
        axes.locator_params(axis="x", integer=True)
    else:
        canvas.log_scale(axes, "x", min(filter(None, values)), max(values), zero=0 in values)


def _frame_valley(axes: Axes, losses: Sequence[float]) -> None:
    """Let wild overfitting leave through the top, since it would flatten all the rest."""
    low = min(losses)
    high = max(loss for loss in losses if loss <= max(4 * low, 1))
    if high < max(losses):
        room = max(high - low, 0.2 * high)
        axes.set_ylim(low - 0.25 * room, high + 0.4 * room)


def _draw(axes: Axes, contests: Sequence[Contest], key: str, style: dict[str, Any]) -> Any:
    x = [contest.traits[key] for contest in contests]
    losses = [[validation_loss([run]) for run in best_predictor(c).runs] for c in contests]
    mean = np.array([np.mean(repeats) for repeats in losses])
    error = np.array([np.std(r) / math.sqrt(max(1, len(r) - 1)) for r in losses])
    axes.fill_between(x, mean - error, mean + error, color=style["color"], alpha=0.15, lw=0)
    return axes.plot(x, mean, markevery=max(1, len(x) // 20), **style)[0]
