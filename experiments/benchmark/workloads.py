"""The problems, and the one NumPy function that scores every contender's answer."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.model_selection import StratifiedKFold

from jaxlogreg.data.synthetic import correlated

FILES = {"a9a": "a9a", "news20": "news20.bz2"}  # from the LIBSVM collection
TARGETS = {
    "step": 1.25,
    "sweep": 8,
    "tall-raw": 5,
    "tall-easy": 2,
    "wide": 1,
    "cross-validation": 4,
    "multinomial": 1.5,
    "lasso": 1,
    "a9a": 1,
    "news20": 1,
}


@dataclass
class Workload:
    """Reach the optimum for each `l2` and fold; or with `rates`, make `steps` steps of Adam."""

    X: object
    y: np.ndarray
    l2: list[float] = field(default_factory=list)
    l1: float = 0.0
    folds: int | None = None
    rates: list[float] | None = None
    steps: int = 200

    def __post_init__(self):
        self.l2 = self.l2 or [1 / len(self.y)]

    def splits(self):
        """The training and held-out rows of each fold."""
        return list(StratifiedKFold(self.folds, shuffle=True, random_state=0).split(self.y, self.y))

    def costs(self, thetas):
        """J for each theta, `(n + 1,)` or `(n + 1, k)`, with folds varying fastest."""
        kept = [rows for rows, _ in self.splits()] if self.folds else [slice(None)]
        runs = [(l2, rows) for l2 in self.l2 for rows in kept]
        return np.array([self._cost(t, *run) for t, run in zip(thetas, runs, strict=True)])

    def _cost(self, theta, l2, rows):
        theta = np.asarray(theta, float)
        z, y = (theta[0] + self.X @ theta[1:])[rows], self.y[rows]
        fits = (
            log_expit((2 * y - 1) * z) if z.ndim == 1 else log_softmax(z, 1)[np.arange(len(y)), y]
        )
        return -fits.mean() + l2 / 2 * np.sum(theta[1:] ** 2) + self.l1 * np.abs(theta[1:]).sum()


def make(name: str, quick: bool, folder: Path | None, seed: int) -> Workload:
    def data(m, n, rho):
        return correlated(*((500, 8) if quick else (m, n)), rho, seed=seed)

    match name:
        case "step":
            return Workload(*data(20_000, 100, 0), rates=[0.01])
        case "sweep":
            rates = np.geomspace(1e-4, 1e-1, 3 if quick else 64).tolist()
            return Workload(*data(20_000, 100, 0), rates=rates)
        case "tall-raw":
            X, y = data(1_000_000, 100, 0.9)
            random = np.random.default_rng(seed + 1)
            X += random.normal(size=X.shape[1])
            X *= 10 ** random.uniform(-1, 2, X.shape[1])
            return Workload(X, y)
        case "tall-easy":
            return Workload(*data(1_000_000, 100, 0))
        case "wide":
            return Workload(*data(20_000, 2_000, 0.5))
        case "cross-validation":
            X, y = data(50_000, 100, 0.9)
            strengths = np.geomspace(1e-4, 100, 2 if quick else 20)
            return Workload(X, y, l2=(1 / (strengths * 0.8 * len(y))).tolist(), folds=5)
        case "multinomial":
            X, y = load_digits(return_X_y=True, n_class=3 if quick else 10)
            return Workload(X[:, 18:22] if quick else X, y)
        case "lasso":
            X, y = data(5_000, 2_000, 0.5)
            return Workload(X, y, l2=[0.0], l1=np.abs((y - y.mean()) @ X).max() / len(y) / 10)
    X, labels = load_svmlight_file(folder / FILES[name])
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)  # for liblinear
    return Workload(X, (labels == 1).astype(int))
