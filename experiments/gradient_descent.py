"""What decides gradient descent? The learning rate, the scaling, and updating all at once."""

import numpy as np
from common import AMBER, BLUE, GREY, RED, run
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxlogreg

RATES = {"too small": (0.03, AMBER), "right": (3.0, BLUE), "too large": (100.0, RED)}


def descend(X, y, steps, **rate):
    optimizer = {"name": "gd", **rate}
    return jaxlogreg.fit(X, y, optimizer=optimizer, max_steps=steps, tol=0, record_theta=True)


def one_at_a_time(X, y, rate, steps):
    """The usual slip: each theta_j is overwritten before the next derivative is taken."""
    path = [np.zeros(X.shape[1] + 1)]
    for _ in range(steps):
        theta = path[-1].copy()
        for j in range(len(theta)):
            theta[j] -= rate * jaxlogreg.analytic_gradient(theta, X, y)[j]
        path.append(theta)
    return np.array(path)


def experiment(figure, quick):
    X, y = load_breast_cancer(return_X_y=True)
    raw, steps = X[:, [0, 7]], 150 if quick else 200  # mean radius, and mean concave points
    scaled, gaps = scale(raw), {}
    best = jaxlogreg.fit(scaled, y)
    rates, scaling, updates = figure.subplots(1, 3)

    def show(axes, name, fit, **style):
        gap = fit.history.cost - best.cost
        axes.semilogy(fit.history.step, gap, **style)
        axes.set(xlabel="step", ylabel="J - J*", ylim=(1e-9, 1e1))
        axes.legend(loc="lower left")
        gaps[name] = gap[-40:].max()  # an oscillating run can be lucky at any one step

    for name, (rate, color) in RATES.items():
        fit = descend(scaled, y, steps, learning_rate=rate)
        show(rates, name, fit, color=color, label=f"{rate:g}: {name}")
    rates.set_title("The learning rate")
    for name, columns, color in (("raw", raw, RED), ("standardised", scaled, BLUE)):
        show(scaling, name, descend(columns, y, steps), color=color, label=f"{name} columns")
    scaling.set_title("Scaling, each at its safe rate 1/L")

    rate = RATES["right"][0]
    together, in_turn = (
        descend(scaled, y, 40, learning_rate=rate),
        one_at_a_time(scaled, y, rate, 40),
    )
    for path, label, color in (
        (together.history.theta, "simultaneous", BLUE),
        (in_turn, "one at a time", RED),
    ):
        updates.plot(*path[:, 1:].T, "o-", color=color, markersize=3, linewidth=1.2, label=label)
    updates.plot(*best.theta[1:], "*", color=GREY, markersize=12, label="optimum")
    updates.set(title="The order of updates", xlabel=r"$\theta_1$", ylabel=r"$\theta_2$")
    updates.legend()
    textbook = -rate * jaxlogreg.analytic_gradient(np.zeros(3), scaled, y)
    off = {
        "gd": abs(together.history.theta[1] - textbook).max(),
        "in turn": abs(in_turn[1] - textbook).max(),
    }

    finding = (
        f"Late in {steps} steps, J - J* is still {gaps['too small']:.0e} at too small a rate, "
        f"{gaps['right']:.0e} at a right one and {gaps['too large']:.0e} at too large a one. "
        f"At 1/L it is {gaps['raw']:.0e} on raw columns and {gaps['standardised']:.0e} on "
        "standardised ones. Updating one at a time is another algorithm: its first step is "
        f"{off['in turn']:.2f} away from the gradient's."
    )
    return finding, {"gaps": gaps, "first_step_error": off}


if __name__ == "__main__":
    run(experiment)
