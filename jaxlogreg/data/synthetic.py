"""Data with a known origin, for experiments and benchmarks."""

import numpy as np

_BLOCK = 2**17  # numbers drawn at a time, so that they stay in the cache


def correlated(
    rows: int, features: int, correlation: float, *, classes: int = 2, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """X, `(rows, features)`, and class indices, `(rows,)`, drawn from a logistic model.

    Columns i and j are standard Gaussians with correlation `correlation ** |i - j|`. The true
    logits have standard deviation 2, and for two classes mean -1.
    """
    random = np.random.default_rng(seed)
    X = np.empty((rows, features))
    height = max(_BLOCK // features, 256)
    for start in range(0, rows, height):
        block = X[start : start + height]
        columns = random.standard_normal(block.shape[::-1])
        columns[1:] *= np.sqrt(1 - correlation**2)
        for j in range(1, features):
            columns[j] += correlation * columns[j - 1]
        block[:] = columns.T
    logits = X @ random.standard_normal((features, 1 if classes == 2 else classes))
    logits = 2 * (logits - logits.mean(axis=0)) / logits.std(axis=0)
    if classes == 2:
        return X, (logits[:, 0] - 1 > random.logistic(size=rows)).astype(int)
    return X, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
