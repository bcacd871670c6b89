"""The products of numeric columns, of degree 2 and more, that curve a decision boundary."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxlogreg.data.limits import MAX_POLYNOMIAL_CELLS, MAX_POLYNOMIAL_TERMS
from jaxlogreg.data.settings import wrong_setting


def product_names(names: Sequence[str], degree: int) -> list[str]:
    """Such as `x1^2*x2`, in the order of `products`."""
    return [
        "*".join(names[j] + f"^{power}" * (power > 1) for j, power in Counter(factors).items())
        for factors in _factors(len(names), degree)
    ]


def products(numbers: np.ndarray, degree: int) -> np.ndarray:
    """A column for each product of the columns of `numbers`, the lowest degrees first."""
    terms = _factors(numbers.shape[1], degree)
    result = np.empty((len(numbers), len(terms)), order="F")
    known: dict[tuple[int, ...], np.ndarray] = {(j,): x for j, x in enumerate(numbers.T)}
    with np.errstate(over="ignore", invalid="ignore"):
        for factors, column in zip(terms, result.T, strict=True):
            known[factors] = np.multiply(known[factors[:-1]], known[factors[-1:]], out=column)
    if not np.isfinite(result).all():
        raise wrong_setting("degree", "the powers overflow; lower it, or use larger units")
    return result


def refuse_expansion(columns: int, degree: int, rows: int) -> None:
    terms = math.comb(columns + degree, degree) - 1
    if degree > 1 and (terms > MAX_POLYNOMIAL_TERMS or terms * rows > MAX_POLYNOMIAL_CELLS):
        count = f"{terms:,}" if terms < 10**15 else "countless"
        raise wrong_setting(
            "degree",
            f"degree {degree} of {columns:,} numeric columns makes {count} terms, and the limit is "
            f"{min(MAX_POLYNOMIAL_TERMS, MAX_POLYNOMIAL_CELLS // rows):,} for {rows:,} rows; "
            "lower it, or choose fewer data.features",
        )


def _factors(columns: int, degree: int) -> list[tuple[int, ...]]:
    return [
        factors
        for count in range(2, degree + 1)
        for factors in itertools.combinations_with_replacement(range(columns), count)
    ]
