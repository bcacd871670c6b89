"""Newton's method for `l1`: each step minimises the quadratic model of J plus the `l1` term."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxlogreg.model.curvature import hessian, ridge_diagonal
from jaxlogreg.model.objective import Objective
from jaxlogreg.solvers.base import Solver, State, made_progress
from jaxlogreg.solvers.factor import positive_definite
from jaxlogreg.solvers.line_search import line_search


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProximalNewton(Solver):
    @property
    def estimates_gap(self) -> bool:
        return True

    def workspace(self, logits: int, coefficients: int) -> int:
        return 10 * logits + 8 * coefficients**2

    def init(self, objective: Objective, theta: Array, key: Array) -> State:
        z = objective.logits(theta)
        return State(objective.evaluate(theta, z), memory=jnp.array(jnp.inf, z.dtype), logits=z)

    def step(self, objective: Objective, state: State, count: Array) -> State:
        here, z, theta = state.here, state.logits, state.here.theta
        scale = objective.scaling.like(theta).scale
        matrix = sequential_vmap(hessian)(objective, theta, z)
        matrix, _ = positive_definite(matrix, ridge_diagonal(objective, theta))
        gradient = objective.scaling.standard_gradient(here.gradient).ravel()
        reach = (objective.l1 * objective.penalised(theta) / scale).ravel()
        start = (theta * scale).ravel()
        end = lasso(matrix, gradient, reach, start)

        step = objective.scaling.raw_step((end - start).reshape(theta.shape))
        zeroed = ((end == 0) & (reach > 0)).reshape(theta.shape)
        step = jnp.where(zeroed, -theta, step)  # so that the zeros are exact
        step_logits = objective.logits(step)
        predicted = (gradient * (end - start) + reach * (abs(end) - abs(start))).sum()
        predicted = jnp.where(state.ended, 0, predicted)
        t, score, _ = line_search(
            objective, here, z, step, step_logits, predicted, flatness=jnp.inf
        )

        z = z + t * step_logits
        there = objective.complete(theta + t * step, score)
        norm = abs(objective.standard_gradient(there)).max()
        progress = made_progress(here, there, norm, state.memory)
        return State(
            here=there,
            passes=state.passes + 2,
            stuck=jnp.where(progress, 0, state.stuck + 1 / 4),
            optimal=(abs(predicted) <= 1e-12) & (norm <= 1e-8),
            memory=jnp.minimum(norm, state.memory),
            logits=z,
        )


def lasso(matrix: Array, gradient: Array, reach: Array, start: Array) -> Array:
    """The x that minimises gradient . d + d . matrix @ d / 2 + sum(reach * |x|), d = x - start.

    An active-set method, so collinear columns do not slow it. With the signs of x held fixed the
    problem is a linear system. Move toward its solution until a coefficient reaches 0, and drop
    that one; on arriving, admit each coefficient whose slope is steeper than its reach.
    """

    def slopes(x: Array) -> Array:
        return gradient + matrix @ (x - start)

    def admit(x: Array) -> Array:
        slope = slopes(x)
        return jnp.where(x != 0, jnp.sign(x), -jnp.sign(slope) * (abs(slope) > reach * (1 + 1e-10)))

    def move(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, signs, _, moves = carry
        free = (signs != 0) | (reach == 0)
        system = jnp.where(free & free[:, None], matrix, jnp.eye(len(x), dtype=x.dtype))
        downhill = jnp.where(free, -(slopes(x) + reach * signs), 0)
        d = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(system, lower=True), downhill)
        d = jnp.nan_to_num(d)
        to_zero = jnp.where((reach > 0) & (d * signs < 0), -x / d, jnp.inf)
        length = jnp.minimum(1, to_zero.min())
        dropped = to_zero <= length
        x = jnp.where(dropped, 0, x + length * d)
        following = jnp.where(dropped.any(), jnp.where(dropped, 0, signs), admit(x))
        return x, following, ((following != signs) & (reach > 0)).any(), moves + 1

    carry: tuple[Array, ...] = (start, admit(start), jnp.array(True), jnp.array(0))
    return jax.lax.while_loop(lambda c: c[2] & (c[3] < 100 + 4 * len(start)), move, carry)[0]
