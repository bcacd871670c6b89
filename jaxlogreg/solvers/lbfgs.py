"""What the last few steps have shown of the curvature, used to correct an approximate Hessian."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Secants(NamedTuple):
    """The latest steps s and changes of gradient y, `(size, p)`, in a ring; unused rows are 0."""

    steps: Array
    changes: Array
    weights: Array  # 1 / (s . y)

    @classmethod
    def empty(cls, size: int, like: Array) -> "Secants":
        zeros = jnp.zeros((size, like.size), like.dtype)
        return cls(zeros, zeros, zeros[:, 0])

    def forget_if(self, condition: Array) -> "Secants":
        return self._replace(weights=jnp.where(condition, 0, self.weights))

    def add(self, count: Array, step: Array, change: Array) -> "Secants":
        """Remember step number `count`, if it showed positive curvature."""
        slot, weight = count % len(self.weights), 1 / (step * change).sum()
        weight = jnp.where(jnp.isfinite(weight) & (weight > 0), weight, 0)
        return Secants(
            self.steps.at[slot].set(step),
            self.changes.at[slot].set(change),
            self.weights.at[slot].set(weight),
        )

    def solve_diagonal(self, count: Array, v: Array, diagonal: Array) -> Array:
        """v / diagonal, with the diagonal scaled to the curvature that the last step showed."""
        last = (count - 1) % len(self.weights)
        seen = self.weights[last] * (self.changes[last] ** 2 / diagonal).sum()
        return v / diagonal / jnp.where(seen > 0, seen, 1)

    def solve(self, count: Array, gradient: Array, solve: Callable[[Array], Array]) -> Array:
        """H^-1 gradient by the two-loop recursion of L-BFGS, starting from `solve`."""

        def backward(v: Array, slot: Array) -> tuple[Array, Array]:
            alpha = self.weights[slot] * (self.steps[slot] * v).sum()
            return v - alpha * self.changes[slot], alpha

        def forward(v: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            slot, alpha = entry
            beta = self.weights[slot] * (self.changes[slot] * v).sum()
            return v + (alpha - beta) * self.steps[slot], None

        oldest_first = (count + jnp.arange(len(self.weights))) % len(self.weights)
        v, alphas = jax.lax.scan(backward, gradient, oldest_first, reverse=True)
        return jax.lax.scan(forward, solve(v), (oldest_first, alphas))[0]
