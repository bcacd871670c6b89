"""J(theta): the one cost that every solver minimises, and the only code that walks the rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.losses import Loss
from jaxlogreg.model.matrices import Matrix, static
from jaxlogreg.model.scaling import Scaling


def logits(theta: Array, X: Matrix, intercept: bool) -> Array:
    """z = theta[0] + X @ theta[1:], `(m,)` or `(m, k)`."""
    return theta[0] + X.times(theta[1:]) if intercept else X.times(theta)


class Evaluation(NamedTuple):
    """J at `theta`. The gradient leaves out the `l1` term, which has none at 0."""

    theta: Array
    cost: Array
    gradient: Array
    validation_cost: Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Objective:
    """J(theta) = sum(weights * loss(z, y)) + l2/2 * |theta[1:]|^2 + l1 * |theta[1:]|_1.

    The weights sum to 1. Padding, held-out rows and the rest of a short batch have weight 0.
    """

    X: Matrix
    y: Array
    weights: Array
    l2: Array
    l1: Array
    loss: Loss = static()
    intercept: bool = static()
    axis: str | None = static(default=None)  # the mesh axis that the rows are split over
    held_out: Any = None  # the weights of the validation cost
    scaling: Scaling = None  # type: ignore[assignment]
    row_norms: Any = None  # the squared length of each z-scored row

    def cost(self, theta: Array) -> Array:
        return self.mean_loss(self.logits(theta)) + self.penalty(theta)

    def logits(self, theta: Array) -> Array:
        return logits(theta, self.X, self.intercept)

    def mean_loss(self, z: Array) -> Array:
        return self._average(self.losses(z), self.weights)

    def losses(self, z: Array) -> Array:
        losses = jnp.asarray(self.loss(z, self.y), z.dtype)
        if losses.shape != self.y.shape:
            raise ValueError(
                f"a loss must give one value for each row, {self.y.shape}, not {losses.shape}"
            )
        return losses

    def penalty(self, theta: Array) -> Array:
        # sign(t) * t is |t|, with the derivative 0 at 0.
        slopes = theta[self.intercept :]
        return self._ridge(theta) + self.l1 * (jnp.sign(slopes) * slopes).sum()

    def evaluate(self, theta: Array, z: Array | None = None) -> Evaluation:
        """J and its gradient by autodiff, in one pass; in half a pass if `z` is theta's logits."""
        computed, pull_back = jax.vjp(self.logits, theta)

        def smooth_cost(theta: Array, z: Array) -> tuple[Array, tuple[Array, Array]]:
            losses = self.losses(z)
            mean_loss = self._average(losses, self.weights)
            return mean_loss + self._ridge(theta), (mean_loss, losses)

        derivatives = jax.grad(smooth_cost, argnums=(0, 1), has_aux=True)
        (by_theta, by_z), (mean_loss, losses) = derivatives(theta, computed if z is None else z)
        validation = None if self.held_out is None else self._average(losses, self.held_out)
        gradient = by_theta + pull_back(by_z)[0]
        return Evaluation(theta, mean_loss + self.penalty(theta), gradient, validation)

    def standard_gradient(self, at: Evaluation) -> Array:
        """The least subgradient of J with respect to the coefficients of z-scored columns."""
        gradient = self.scaling.standard_gradient(at.gradient)
        reach = self.l1 * self.penalised(at.theta) / self.scaling.like(at.theta).scale
        return gradient + jnp.where(
            at.theta == 0, -jnp.clip(gradient, -reach, reach), jnp.sign(at.theta) * reach
        )

    def penalised(self, theta: Array) -> Array:
        """1 for each coefficient but the intercept."""
        return jnp.ones_like(theta).at[: int(self.intercept)].set(0)

    def batch(self, rows: Array, real: Array, total_rows: int) -> "Objective":
        """The cost of a minibatch: `rows[real]`, counted across all devices, of `total_rows`.

        Each row weighs the same in any batch, and brings its share of the penalty with it.
        """
        filled = real.mean(dtype=self.l2.dtype)
        if self.axis:
            rows = rows - jax.lax.axis_index(self.axis) * len(self.y)
            real = real & (rows >= 0) & (rows < len(self.y))
            rows = jnp.where(real, rows, 0)
        return replace(
            self,
            X=self.X.take(rows),
            y=self.y[rows],
            weights=jnp.where(real, self.weights[rows] * (total_rows / len(rows)), 0),
            l2=self.l2 * filled,
            l1=self.l1 * filled,
            held_out=None,
        )

    def total(self, x: Array) -> Array:
        """The sum over devices of what each found in its own rows."""
        return jax.lax.psum(x, self.axis) if self.axis else x

    def largest(self, x: Array) -> Array:
        """The largest magnitude in `x`, which has an entry for each row, over training rows."""
        largest = jnp.where(self.weights > 0, abs(x).T, 0).max()
        return jax.lax.pmax(largest, self.axis) if self.axis else largest

    def _average(self, losses: Array, weights: Array) -> Array:
        return self.total((losses * weights).sum())

    def _ridge(self, theta: Array) -> Array:
        return self.l2 / 2 * (theta[self.intercept :] ** 2).sum()
