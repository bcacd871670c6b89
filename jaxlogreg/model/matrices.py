"""X on a device. All that training asks of it is a product and a few rows.

The transposed product, X.T @ r, is never written: autodiff derives it.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.scaling import Scaling

# Rows are gathered in blocks of about this many entries, which stay in a CPU's cache or fill a GPU.
CPU_BLOCK, GPU_BLOCK = 65_000, 30_000_000


def static(**options: Any) -> Any:
    """A pytree's field that is part of the compiled program, not an argument of it."""
    return field(metadata={"static": True}, **options)


class Matrix(Protocol):
    def times(self, v: Array) -> Array:
        """X @ v, from `(n,)` to `(m,)` or from `(n, k)` to `(m, k)`."""

    def take(self, rows: Array) -> "Matrix":
        """X[rows], in a form that is cheap to multiply."""

    def dense(self, rows: Array) -> Array:
        """X[rows], as an array."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """`values` is `(m, n)`, or X.T if `by_column`, which a CPU multiplies faster."""

    values: Array
    by_column: bool = static(default=False)

    def times(self, v: Array) -> Array:
        # Anything below "highest" lets a GPU round float32 products to TF32.
        if self.by_column:
            return jnp.matmul(v.T, self.values, precision="highest").T
        return jnp.matmul(self.values, v, precision="highest")

    def take(self, rows: Array) -> "Dense":
        return Dense(self.dense(rows))

    def dense(self, rows: Array) -> Array:
        return self.values[:, rows].T if self.by_column else self.values[rows]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """Stored entries in row order. Row i has `lengths[i]` of them from `starts[i]` on."""

    values: Array
    rows: Array
    columns: Array
    starts: Array
    lengths: Array
    width: int = static()  # n
    longest: int = static()  # at least the most entries in any row

    def times(self, v: Array) -> Array:
        terms = (v[self.columns].T * self.values).T
        return jax.ops.segment_sum(terms, self.rows, len(self.starts), indices_are_sorted=True)

    def take(self, rows: Array) -> "Sparse":
        """Each row is padded with zeros to `longest` entries, since shapes must be static."""
        places, order = jnp.arange(self.longest), jnp.arange(len(rows))
        stored = places < self.lengths[rows, None]
        entries = jnp.where(stored, self.starts[rows, None] + places, 0)
        return Sparse(
            values=jnp.where(stored, self.values[entries], 0).ravel(),
            rows=order.repeat(self.longest),
            columns=self.columns[entries].ravel(),
            starts=order * self.longest,
            lengths=self.lengths[rows],
            width=self.width,
            longest=self.longest,
        )

    def dense(self, rows: Array) -> Array:
        taken = self.take(rows)
        zeros = jnp.zeros((len(rows), self.width), self.values.dtype)
        return zeros.at[taken.rows, taken.columns].add(taken.values)


def gram(X: Any, curvatures: Any, scaling: Scaling) -> Any:
    """X.T @ (curvatures * X) on z-scored columns, in NumPy or JAX.

    `(m, n)` and `(m, k, k)` give `(p, k * p * k)`, where p counts any intercept's column of ones.
    """
    xp = X.__array_namespace__()
    ones = xp.ones((len(X), len(scaling.center) - X.shape[1]), X.dtype)
    X = xp.concatenate([ones, X], axis=1)
    X -= scaling.center
    X *= 1 / scaling.scale
    return X.T @ (X[:, None, :, None] * curvatures[:, :, None, :]).reshape(len(X), -1)


def gram_rows(p: int, k: int, on_cpu: bool) -> int:
    """How many rows `gram` should be given at a time."""
    return max(p, (CPU_BLOCK if on_cpu else GPU_BLOCK) // (p * k * k))
