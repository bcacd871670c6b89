"""What a study found: all that a report may know."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogreg.training.result import Fit


def term_names(fit: Fit) -> list[str]:
    """A name for each row of `fit.theta`."""
    return ["intercept"] * fit.settings["intercept"] + list(fit.columns or ())


@dataclass(frozen=True, eq=False, kw_only=True)
class RunRecord:
    """One run. `fit.theta` is in the file's units, and `fit.settings` also has `data`."""

    fit: Fit
    choices: dict[str, Any]  # what the grids chose, by dotted key, as in `grids.Point`
    objective: str  # equal for runs that minimise the same J on the same rows
    optimum: float | None  # J*
    gap: float | None  # J - J*, in float64 whatever the run's dtype
    validation: dict[str, float] | None  # log_loss, accuracy and auc on the held-out rows
    accuracy: float  # on the training rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Picture:
    """Data with two numeric features, and the best model's view of the plane around it."""

    names: tuple[str, str]
    classes: tuple[str, ...]
    points: np.ndarray  # (p, 2): a sample of the rows
    labels: np.ndarray  # (p,): indices into `classes`, or fractions of the second class
    xs: np.ndarray  # (nx,)
    ys: np.ndarray  # (ny,)
    probabilities: np.ndarray  # (ny, nx, k): of each class at (xs[j], ys[i])


@dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    name: str
    config_text: str
    runs: list[RunRecord]
    provenance: dict[str, Any]
    gradient_checks: list[dict[str, Any]]
    data_summary: list[str]
    best: int | None  # an index into `runs`
    picture: Picture | None
