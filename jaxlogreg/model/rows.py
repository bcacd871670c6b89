"""X as the checks on a fit read it: on the host, a sample or a block at a time, in plain units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from jaxlogreg.peers import ALONE, Peers

Matrix = Any  # a NumPy array or a SciPy CSR array; as X, also a JAX array

BLOCK_ENTRIES = 2**19


def present_rows(X: Matrix, weights: np.ndarray | None) -> np.ndarray:
    """The indices of the rows that count: one of weight zero is absent."""
    return np.arange(X.shape[0]) if weights is None else np.flatnonzero(np.asarray(weights) > 0)


def sample(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `rows`, evenly spread, so that sorted data is sampled fairly."""
    return rows if len(rows) <= count else rows[np.arange(count) * len(rows) // count]


def blocks(X: Matrix, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`rows` in pieces that are small enough to copy."""
    width = (X.nnz if sparse.issparse(X) else X.size) // max(X.shape[0], 1)
    size = max(BLOCK_ENTRIES // (width + 1), 256)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def take(X: Matrix, rows: np.ndarray) -> Matrix:
    """A float64 copy of some rows. Sparse rows stay sparse."""
    if sparse.issparse(X):
        return sparse.csr_array(X[rows], dtype=float)
    return np.asarray(X[rows], dtype=float)


def stack(parts: Sequence[Matrix]) -> Matrix:
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.vstack(parts)


def dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def times(matrix: Matrix, factors: np.ndarray) -> Matrix:
    """Each row times its factor."""
    return sparse.diags_array(factors) @ matrix


def row_sizes(matrix: Matrix) -> np.ndarray:
    """Each row's largest magnitude, or 1 for a row of zeros."""
    sizes = dense(abs(matrix).max(axis=1))
    return np.where(sizes > 0, sizes, 1.0)


@dataclass(frozen=True)
class Units:
    """A centre and a spread for each column, so that one tolerance fits all data.

    The centre is the median, which keeps ties exact and sparse columns sparse. The spread is the
    geometric mean of the distances from it that are not zero, which no outlier can dominate.
    """

    centre: np.ndarray
    spread: np.ndarray
    intercept: bool

    @classmethod
    def measure(cls, X: Matrix, rows: np.ndarray, *, intercept: bool, peers: Peers = ALONE) -> Self:
        """From a sample. Only a column that is constant there makes it read every row."""
        some = sparse.csr_array(stack(peers.gather(take(X, sample(rows, 500)))))
        centre = np.zeros(X.shape[1])
        if intercept:
            filled = 2 * some.count_nonzero(axis=0) >= some.shape[0]
            centre[filled] = np.median(some[:, filled].toarray(), axis=0)
        logs, counts = _log_distances(some, centre)
        if (unseen := counts == 0).any():
            parts = (take(X, block)[:, unseen] for block in blocks(X, rows))
            totals = (_log_distances(sparse.csr_array(part), centre[unseen]) for part in parts)
            logs[unseen], counts[unseen] = peers.sum(sum(totals, np.zeros((2, unseen.sum()))))
        return cls(centre, np.exp(logs / np.maximum(counts, 1)), intercept)

    def design(self, X: Matrix, rows: np.ndarray) -> Matrix:
        """Some rows of X in these units, after a column of ones if there is an intercept."""
        ones = np.ones((len(rows), int(self.intercept)))
        centred = _centred(take(X, rows), self.centre)
        if not sparse.issparse(X):
            return np.hstack([ones, centred / self.spread])
        centred.data /= self.spread[centred.indices]
        return sparse.hstack([sparse.csr_array(ones), centred], format="csr")

    def from_raw(self, theta: np.ndarray) -> np.ndarray:
        """The `(p, k)` theta that gives on `design` the logits that `theta` gives on X."""
        head, slopes = np.split(theta, [int(self.intercept)])
        return np.vstack([head + self.centre @ slopes, slopes * self.spread[:, None]])

    def to_raw(self, theta: np.ndarray) -> np.ndarray:
        head, slopes = np.split(theta, [int(self.intercept)])
        slopes = slopes / self.spread[:, None]
        return np.vstack([head - self.centre @ slopes, slopes])


def _centred(matrix: Matrix, centre: np.ndarray) -> Matrix:
    if not sparse.issparse(matrix):
        return matrix - centre
    return matrix - sparse.csr_array(np.ones((matrix.shape[0], 1))) @ sparse.csr_array(centre[None])


def _log_distances(matrix: Matrix, centre: np.ndarray) -> np.ndarray:
    """For each column, the sum of log |x - centre| where the two differ, and how often they do."""
    distances = _centred(matrix, centre)
    columns, width = distances.indices, len(centre)
    logs = np.bincount(columns, np.log(abs(distances.data)), width)
    return np.array([logs, np.bincount(columns, minlength=width)], dtype=float)
