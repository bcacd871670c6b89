"""The results as Markdown tables and a figure."""

from typing import NamedTuple

from matplotlib.figure import Figure

from experiments.benchmark.referee import GAP, Result
from experiments.benchmark.workloads import TARGETS


class Row(NamedTuple):
    workload: str
    results: list[Result]  # ours first
    runs: int
    read_seconds: float
    megabytes: float  # of X

    @property
    def rival(self):
        there = [peer for peer in self.results[1:] if peer.error <= GAP]
        return min(there, key=lambda peer: peer.seconds)

    @property
    def ratio(self):
        return self.rival.seconds / self.results[0].seconds


def summary(rows):
    header = ["Workload", "Ours, s", "Fastest peer, s", "Ratio", "Target", "First call, s"]
    header += ["Passes", "A pass, ms", "Reading X, ms", "X, MB", "Extra memory, MB"]
    return _table(header, [_summary_line(row, row.results[0], row.rival) for row in rows])


def _summary_line(row, ours, rival):
    target = TARGETS[row.workload]
    return [
        row.workload,
        f"{ours.seconds:.3g}",
        f"{rival.seconds:.3g} ({rival.name})",
        f"**{row.ratio:.2f}x**",
        f"{target:g}x" + ", missed" * int(row.ratio < target),
        f"{ours.first:.2f} (peer {rival.first:.2f})",
        f"{ours.passes:.1f}",
        f"{1e3 * ours.seconds / ours.passes / row.runs:.3g}",
        f"{1e3 * row.read_seconds:.2f}",
        f"{row.megabytes:.0f}",
        f"{ours.megabytes:.0f} (peer {rival.megabytes:.0f})",
    ]


def details(rows):
    def line(row, result):
        if result.dropped:
            return [row.workload, result.name, result.dropped, *[""] * 5]
        setting = f"{result.tol:.0e}, {result.threads}" if result.tol else "default"
        spread = f"{min(result.later):.3g} to {max(result.later):.3g}"
        figures = f"{result.first:.3g}", setting, f"{result.error:.0e}", f"{result.megabytes:.0f}"
        return [row.workload, result.name, f"{result.seconds:.3g}", spread, *figures]

    header = ["Workload", "Contender", "Median, s", "Range, s", "First call, s"]
    header += ["Tolerance, threads", "Error in J", "Extra memory, MB"]
    return _table(header, [line(row, result) for row in rows for result in row.results])


def _table(header, lines):
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def figure(rows, path):
    figure = Figure(figsize=(6.5, 1.2 + 0.34 * len(rows)), layout="constrained")
    axes, names = figure.subplots(), [f"{row.workload}: {row.ratio:.1f}x" for row in rows]
    ratios, targets = [row.ratio for row in rows], [TARGETS[row.workload] for row in rows]
    axes.barh(names, ratios, color="#0072B2", height=0.62, label="measured")
    axes.scatter(targets, names, marker="|", s=220, color="#D55E00", label="target", zorder=3)
    axes.axvline(1, color="0.5", linewidth=0.8)
    axes.set(
        xlabel="fastest peer's time / jaxlogreg's time", xlim=(0, 1.15 * max(ratios + targets))
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=150)
