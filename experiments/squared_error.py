"""Why not squared error? It is not convex, and gradient descent stops on its plateaus."""

import jax
import numpy as np
from common import BLUE, GREY, RED, run
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxlogreg

LOSSES = {"logistic": ("log loss", BLUE), "squared": ("squared error", RED)}
START = [0.0, 80.0, 80.0]  # confidently wrong about almost every row


def experiment(figure, quick):
    X, y = load_breast_cancer(return_X_y=True)
    X, steps = scale(X[:, [22, 27]]), 2_500 if quick else 5_000
    z = np.linspace(-8, 8, 321)
    values, curvatures, paths = figure.subplots(1, 3)
    lowest, accuracy, status = {}, {}, {}
    for loss, (label, color) in LOSSES.items():

        def one_example(z, loss=loss):
            return jaxlogreg.cost(z[None], np.ones((1, 1)), [1], intercept=False, loss=loss)

        curvature = jax.jit(jax.vmap(jax.hessian(one_example)))(z)
        values.plot(z, jax.jit(jax.vmap(one_example))(z), color=color, label=label)
        curvatures.plot(z, curvature, color=color)
        descent = {"name": "gd", "learning_rate": 2.0}
        fit = jaxlogreg.fit(
            X, y, loss=loss, optimizer=descent, init=START, max_steps=steps, record_theta=True
        )
        right = [np.mean((jaxlogreg.hypothesis(t, X) >= 0.5) == y) for t in fit.history.theta[::10]]
        paths.plot(fit.history.step[::10], right, color=color, label=f"{label}: {fit.status}")
        lowest[loss], accuracy[loss] = curvature.min(), np.mean(fit.predict(X) == y)
        status[loss] = fit.status

    values.set(title="Squared error levels off when wrong", xlabel="logit z", ylim=(0, 3))
    values.set_ylabel("loss for y = 1")
    values.legend()
    curvatures.axhline(0, color=GREY, linewidth=0.8)
    curvatures.set(title="so its curvature turns negative", xlabel="logit z")
    curvatures.set_ylabel("second derivative")
    paths.set(title="and descent from a bad start is stuck", xlabel="step", ylim=(0, 1))
    paths.legend(loc="center right")
    paths.set_ylabel("accuracy on breast-cancer data")
    finding = (
        f"The curvature of squared error falls to {lowest['squared']:.3f}, and that of the log "
        f"loss only to {lowest['logistic']:.4f}. From one bad start, up to {steps:,} steps of "
        f"gradient descent reach {accuracy['logistic']:.0%} accuracy on the log loss, and "
        f"{accuracy['squared']:.0%} on squared error."
    )
    return finding, {"lowest_curvature": lowest, "accuracy": accuracy, "status": status}


if __name__ == "__main__":
    run(experiment)
