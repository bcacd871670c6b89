"""Is autodiff the textbook formula? Yes, and the check catches a misprinted sigmoid."""

import jax
import numpy as np
from common import BLUE, GREY, RED, run
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxlogreg


def misprinted(theta, X, y):
    design = np.column_stack([np.ones(len(X)), X])
    h = 1 / (1 + np.exp(design @ theta))  # the sigmoid has exp(-z)
    return design.T @ (h - y) / len(y)


def experiment(figure, quick):
    X, y = load_breast_cancer(return_X_y=True)
    X, sizes = scale(X), np.logspace(-4, 1, 11 if quick else 51)
    direction = np.random.default_rng(0).normal(size=31) / np.sqrt(31)
    thetas, shown = np.outer(sizes, direction), np.searchsorted(sizes, 0.99)
    with jax.enable_x64(True):
        autodiff = np.asarray(jax.jit(jax.vmap(jaxlogreg.gradient, (0, None, None)))(thetas, X, y))
    figure.set_figwidth(9)
    pairs, distances = figure.subplots(1, 2)
    formulas = {"formula": (jaxlogreg.analytic_gradient, BLUE), "misprint": (misprinted, RED)}
    apart, checks = {}, {}
    pairs.axline((0, 0), slope=1, color=GREY, linewidth=0.8, zorder=0)
    for name, (formula, color) in formulas.items():
        claimed = np.array([formula(theta, X, y) for theta in thetas])
        errors = abs(claimed - autodiff).max(axis=1)
        pairs.scatter(autodiff[shown], claimed[shown], color=color, s=16, label=name)
        distances.loglog(sizes, errors, color=color)
        apart[name] = errors.max()
        checks[name] = jaxlogreg.check_gradient(jaxlogreg.cost, formula, direction, X, y)
    pairs.set(title="31 coordinates at one random theta", xlabel="autodiff", ylabel="by hand")
    pairs.legend()
    distances.set(title="The misprint hides near theta = 0", xlabel="size of theta")
    distances.set_ylabel("largest difference from autodiff")
    finding = (
        f"Autodiff and the formula differ by at most {apart['formula']:.0e}. "
        f"With the misprint they differ by up to {apart['misprint']:.1f}, and the check says: "
        f"{checks['misprint'].diagnosis}"
    )
    return finding, {"apart": apart, "passed": {name: c.passed for name, c in checks.items()}}


if __name__ == "__main__":
    run(experiment)
