"""What does one example cost? -log h if y = 1 and -log(1 - h) if y = 0, or both in one line."""

import jax
import numpy as np
from common import BLUE, RED, run

import jaxlogreg


def piecewise(h, y):
    return -np.log(h) if y == 1 else -np.log(1 - h)


def one_line(h, y):
    return -y * np.log(h) - (1 - y) * np.log(1 - h)


@jax.jit
@jax.vmap
def ours(z, y):
    return jaxlogreg.cost(z[None], np.ones((1, 1)), y[None], intercept=False)


def experiment(figure, quick):
    z = np.linspace(-6, 6, 61 if quick else 601)
    h, dots = 1 / (1 + np.exp(-z)), slice(None, None, len(z) // 20)
    apart = 0.0
    figure.set_figwidth(9)
    for axes, y, color in zip(figure.subplots(1, 2, sharey=True), (1, 0), (BLUE, RED), strict=True):
        with jax.enable_x64(True):
            costs = np.asarray(ours(z, np.full_like(z, y)))
        apart = max(apart, np.ptp([piecewise(h, y), one_line(h, y), costs], axis=0).max())
        axes.plot(h, piecewise(h, y), color=color, linewidth=6, alpha=0.25, label="piecewise")
        axes.plot(h, one_line(h, y), color=color, linewidth=1.2, label="one line")
        axes.plot(h[dots], costs[dots], "o", color=color, markersize=4, label="jaxlogreg.cost")
        formula = r"$-\log h$" if y else r"$-\log(1 - h)$"
        axes.set(title=f"y = {y}: {formula}", xlabel="predicted probability h", ylabel="cost")
        axes.label_outer()
        axes.legend(loc="upper center")
    finding = (
        f"The piecewise form, the one-line form and jaxlogreg.cost agree to {apart:.0e}. A sure "
        f"answer (h = {h[-1]:.4f}) costs {costs[0]:.4f} if right, and {costs[-1]:.1f} if wrong."
    )
    return finding, {"largest_difference": apart, "right": costs[0], "wrong": costs[-1]}


if __name__ == "__main__":
    run(experiment)
