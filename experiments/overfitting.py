"""When does a curved boundary overfit? At a high degree, unless `l2` holds it back."""

import numpy as np
from common import AMBER, BLUE, GREEN, GREY, RED, run
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jaxlogreg


def draw_boundary(axes, fit, terms, X, y):
    mesh = np.mgrid[-1.8:2.8:200j, -1.5:2:200j]
    z = fit.theta[0] + terms.transform(mesh.reshape(2, -1).T) @ fit.theta[1:]
    z = z.reshape(mesh.shape[1:])
    axes.contourf(*mesh, z, [z.min(), 0, z.max()], colors=[RED, BLUE], alpha=0.12)
    axes.contour(*mesh, z, [0], colors="black", linewidths=1.2)
    axes.scatter(*X[y == 0].T, color=RED, s=14, marker="x", linewidths=1.2)
    axes.scatter(*X[y == 1].T, color=BLUE, s=12)
    axes.set(xticks=[], yticks=[])


def experiment(figure, quick):
    X, y = make_moons(100, noise=0.3, random_state=0)
    new_X, new_y = make_moons(5_000, noise=0.3, random_state=1)
    penalties = np.logspace(-7, 0, 8 if quick else 22)
    degrees = {1: AMBER, 8: BLUE} if quick else {1: AMBER, 3: GREEN, 8: BLUE}
    figure.set_size_inches(13, 3.5)
    *pictures, curves = figure.subplots(1, 4, width_ratios=[1, 1, 1, 1.3])
    terms, fits, losses = {}, {}, {}
    for degree, color in degrees.items():
        terms[degree] = make_pipeline(
            PolynomialFeatures(degree, include_bias=False), StandardScaler()
        )
        columns = terms[degree].fit_transform(X)
        fits[degree] = jaxlogreg.sweep(columns, y, l2={"grid": penalties.tolist()})
        new = terms[degree].transform(new_X)
        losses[degree] = [log_loss(new_y, fit.predict_proba(new)) for fit in fits[degree]]
        trained = [log_loss(y, fit.predict_proba(columns)) for fit in fits[degree]]
        curves.loglog(penalties, losses[degree], color=color, label=f"degree {degree}")
        curves.loglog(penalties, trained, ":", color=color)
    curves.plot([], [], ":", color=GREY, label="on training rows")
    curves.set(title="Log loss on new rows", xlabel="l2")
    curves.legend()

    best = {degree: int(np.argmin(losses[degree])) for degree in degrees}
    cases = {"too stiff": (1, best[1]), "overfitted": (8, 0), "held back": (8, best[8])}
    for axes, (name, (degree, index)) in zip(pictures, cases.items(), strict=True):
        draw_boundary(axes, fits[degree][index], terms[degree], X, y)
        axes.set_title(f"Degree {degree}, l2 = {penalties[index]:.0e}: {name}")
    found = {name: losses[degree][index] for name, (degree, index) in cases.items()}
    finding = (
        f"On new rows the best straight boundary has a log loss of {found['too stiff']:.2f}. "
        f"Degree 8 has {found['overfitted']:.2f} with almost no penalty, and "
        f"{found['held back']:.2f} at l2 = {penalties[best[8]]:.0e}."
    )
    return finding, {"log_loss": found}


if __name__ == "__main__":
    run(experiment)
