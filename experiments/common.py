"""What the experiments share: their options, the look of their figures, and how they end."""

import argparse
import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

BLUE, RED, GREEN, AMBER, GREY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#6b6b6b"
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.8,
}


def run(experiment):
    """Call `experiment(figure, quick)`, which draws and gives a sentence and its numbers."""
    parser = argparse.ArgumentParser(description=experiment.__globals__["__doc__"])
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"), metavar="DIR")
    parser.add_argument("--quick", action="store_true", help="a small size, as the tests use")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    stem = options.out / Path(sys.argv[0]).stem
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(12, 3.8), layout="constrained")
        finding, numbers = experiment(figure, options.quick)
        figure.savefig(f"{stem}.png", dpi=60 if options.quick else 150)
    record = json.dumps({"finding": finding} | numbers, indent=2, default=lambda x: x.tolist())
    Path(f"{stem}.json").write_text(record + "\n")
    print(f"{finding}\nFigure: {stem}.png")
