"""Coordinates in which every column is z-scored, so that units and offsets do not matter."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Scaling(NamedTuple):
    """The mean and standard deviation of each column; without an intercept, 0 and its RMS.

    Both have an entry for each row of theta: the intercept's are 0 and 1.
    """

    center: Array
    scale: Array

    def standard_gradient(self, gradient: Array) -> Array:
        """The gradient with respect to the coefficients of z-scored columns."""
        center, scale = self.like(gradient)
        return (gradient - center * gradient[0]) / scale

    def raw_step(self, step: Array) -> Array:
        """The change of theta that a change of those coefficients makes."""
        center, scale = self.like(step)
        slopes = step / scale
        return slopes.at[0].add(-(center * slopes).sum(axis=0))

    def rounding(self) -> Array:
        """For each column, the size of a standard gradient that is only rounding error."""
        return jnp.finfo(self.scale.dtype).eps * (4 + abs(self.center / self.scale) / 2)

    def like(self, theta: Array) -> "Scaling":
        """Shaped to broadcast against `theta`."""
        return self if theta.ndim == 1 else Scaling(self.center[:, None], self.scale[:, None])
