"""How much does it take to try a new loss and a new optimizer? The few lines of plugin.py."""

from functools import partial

import numpy as np
from common import BLUE, GREEN, GREY, RED, run
from plugin import sigmoid_loss, sigmoid_loss_gradient, unit_steps

import jaxlogreg

L2 = 1e-3


def two_clouds(rows, seed):
    y = np.arange(rows) % 2
    return np.random.default_rng(seed).normal(size=(rows, 2)) + np.outer(2 * y - 1, [1.5, 0]), y


def experiment(figure, quick):
    (X, y), (new_X, new_y) = two_clouds(400, 0), two_clouds(10_000, 1)
    X[:40:2] = X[:40:2] / 2 + [7, 4]  # 20 rows of class 0, far on the wrong side
    cost = partial(jaxlogreg.cost, loss=sigmoid_loss, l2=L2)
    check = jaxlogreg.check_gradient(cost, partial(sigmoid_loss_gradient, l2=L2), np.ones(3), X, y)

    own = {"loss": sigmoid_loss, "l2": L2, "max_steps": 300 if quick else 500, "tol": 0}
    ours = jaxlogreg.fit(X, y, optimizer=unit_steps(), **own)
    plain = jaxlogreg.fit(X, y, optimizer={"name": "gd", "learning_rate": 1.0}, **own)
    fits = {"log loss": (jaxlogreg.fit(X, y, l2=L2), GREY), "sigmoid_loss": (ours, GREEN)}
    accuracy = {name: np.mean(fit.predict(new_X) == new_y) for name, (fit, _) in fits.items()}

    figure.set_figwidth(10)
    picture, paths = figure.subplots(1, 2)
    picture.scatter(*X[y == 0].T, color=RED, s=12, marker="x", linewidths=1, alpha=0.7)
    picture.scatter(*X[y == 1].T, color=BLUE, s=10, alpha=0.7, linewidths=0)
    for name, (fit, color) in fits.items():
        bias, across, up = fit.theta
        label = f"{name}: {accuracy[name]:.1%}"
        picture.axline((-bias / across, 0), slope=-across / up, color=color, label=label)
    picture.set(title="A bounded loss ignores the outliers", xlabel="$x_1$", ylabel="$x_2$")
    picture.legend(loc="lower right", title="accuracy on new rows")
    slopes = {"gd": plain.history.gradient_norm, "unit_steps": ours.history.gradient_norm}
    for (name, norms), color in zip(slopes.items(), (GREY, GREEN), strict=True):
        paths.semilogy(np.minimum.accumulate(norms), color=color, label=name)
    paths.set(title="Two optimizers on sigmoid_loss", xlabel="step", ylabel="least gradient so far")
    paths.legend()
    finding = (
        f"The hand-derived gradient {'passes' if check.passed else 'fails'} its check. With 5% "
        f"outliers the new loss is {accuracy['sigmoid_loss']:.1%} accurate on new rows, and the "
        f"log loss {accuracy['log loss']:.1%}. The new optimizer ends at a gradient of "
        f"{slopes['unit_steps'][-1]:.0e}, and gd at rate 1 at {slopes['gd'][-1]:.0e}."
    )
    final = {name: norms[-1] for name, norms in slopes.items()}
    return finding, {"passed": check.passed, "accuracy": accuracy, "gradient_norm": final}


if __name__ == "__main__":
    run(experiment)
