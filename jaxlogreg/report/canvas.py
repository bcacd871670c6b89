"""What all figures share: one column of a paper, colour-blind-safe colours, and text as text."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from jaxlogreg.report.text import printable

# Okabe and Ito's colours, less the yellow. Markers tell them apart in grey too.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C8C8C"]
MARKERS = "os^DvP<h"
MOST_SERIES = len(COLOURS)
GUIDE: dict[str, Any] = {"color": "#555555", "linewidth": 0.7, "linestyle": (0, (4, 3))}

_WIDTH, _HEIGHT, _LEGEND_LINE = 3.4, 2.45, 0.15  # inches
_LEGEND_CHARACTERS = 54
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_STYLE = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 8,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.5,
    "legend.columnspacing": 1.2,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "savefig.dpi": 300,
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxlogreg",  # so that the same results give the same bytes
    "text.parse_math": False,  # so that a column named $x$ is just that
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
}


class Plot(NamedTuple):
    name: str  # of its files
    figure: Figure
    caption: str


@contextmanager
def paper_style() -> Iterator[None]:
    """Make and save figures in here. The caller's own matplotlib settings are put back after."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The PNG shows a box for a character that its font lacks; the SVG keeps the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def render(figure: Figure) -> dict[str, bytes]:
    """The figure's files, by extension."""
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png")
    figure.set_layout_engine(None)  # The layout is settled, and it is half of the work.
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return {"png": png.getvalue(), "svg": svg.getvalue()}


def new_axes(xlabel: str, ylabel: str, *, height: float = _HEIGHT) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, height), layout="constrained")
    axes = figure.add_subplot(xlabel=_wrap(xlabel, 44), ylabel=_wrap(ylabel, 34))
    return figure, axes


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % MOST_SERIES], "marker": MARKERS[index % len(MARKERS)]}


def add_legend(figure: Figure, items: Iterable[tuple[Artist, str]]) -> None:
    """Put a legend under the axes, where it hides nothing, and make the figure taller for it."""
    handles, texts = zip(*items, strict=True)
    labels = [_wrap(text, _LEGEND_CHARACTERS - 6) for text in texts]
    columns = max(1, min(len(labels), _LEGEND_CHARACTERS // (max(map(len, labels)) + 7)))
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_figheight(figure.get_figheight() + lines * _LEGEND_LINE)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def log_scale(axes: Axes, which: str, low: float, high: float, *, zero: bool = False) -> None:
    """Make axis `which` logarithmic from `low` to `high`; with `zero`, 0 has a place before `low`.

    The labels are plain Unicode, since matplotlib's own need the math parser that is switched off.
    """
    axis: Axis = getattr(axes, f"{which}axis")
    margin = max(high / low, 2.0) ** 0.04
    first, last = math.log10(low / margin), math.log10(high * margin)
    ticks = _log_ticks(first, last)
    if zero:
        # One tick's distance stands for all that lies between 0 and `low`.
        gap = max(1.0, (last - first) / 5)
        getattr(axes, f"set_{which}scale")("symlog", linthresh=low, linscale=gap * 0.9)
        axes.set(**{f"{which}lim": (-low * math.log10(margin) / gap, high * margin)})
        ticks = {0.0: "0"} | {tick: label for tick, label in ticks.items() if tick >= low}
    else:
        axes.set(**{f"{which}scale": "log", f"{which}lim": (low / margin, high * margin)})
    axis.set_major_locator(FixedLocator(list(ticks)))
    axis.set_ticklabels(list(ticks.values()))
    axis.set_minor_locator(NullLocator())


def _log_ticks(first: float, last: float) -> Mapping[float, str]:
    """At most seven round values between 10^first and 10^last, with their labels."""
    if last - first < 2.2:
        factors = (1, 2, 5) if last - first > 0.8 else (1, 1.5, 2, 3, 5, 7)
        decades = range(math.floor(first), math.ceil(last))
        values = [factor * 10.0**decade for decade in decades for factor in factors]
        return {value: f"{value:g}" for value in values if first <= np.log10(value) <= last}
    stride = math.ceil((last - first) / 6.5)
    powers = [p for p in range(math.ceil(first), math.floor(last) + 1) if p % stride == 0]
    if powers[0] >= -3 and powers[-1] <= 4:
        return {10.0**power: f"{10.0**power:g}" for power in powers}
    return {10.0**power: f"10{str(power).translate(_SUPERSCRIPTS)}" for power in powers}


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...") or " "
