"""Gradient descent: theta := theta - alpha * grad J(theta), every theta_j at once."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.objective import Objective
from jaxlogreg.solvers.base import Solver, State, frozen


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientDescent(Solver):
    learning_rate: Array | float | None  # None stands for 1/L

    def init(self, objective: Objective, theta: Array, key: Array) -> State:
        alpha, passes = self.learning_rate, jnp.zeros(())
        if alpha is None:
            bound, passes = smoothness(objective, theta)
            alpha = 1 / bound
        return State(objective.evaluate(theta), passes, memory=jnp.asarray(alpha, theta.dtype))

    def step(self, objective: Objective, state: State, count: Array) -> State:
        alpha = state.memory
        update = -alpha * state.here.gradient
        theta = state.here.theta + update
        return state._replace(
            here=objective.evaluate(theta),
            passes=state.passes + 1,
            stuck=frozen(state, theta, update),
        )


def smoothness(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """L, the most curvature that the logistic cost has anywhere, and the passes spent on it.

    Two classes bend most at theta = 0. There k classes bend by 1/k, and nowhere by more than 1/2.
    Power iteration falls a little short of L at worst, and any rate below 2/L is stable.
    """
    zero = jnp.zeros_like(theta)
    _, hessian_times = jax.linearize(jax.grad(objective.cost), zero)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        v, estimate, _, passes = carry
        product = hessian_times(v / jnp.linalg.norm(v))
        return product, jnp.linalg.norm(product), estimate, passes + 1

    def growing(carry: tuple[Array, ...]) -> Array:
        _, estimate, previous, passes = carry
        return (passes < 1) | (passes < 30) & (estimate > previous * (1 + 1e-6))

    start = jax.random.normal(jax.random.key(0), theta.shape, theta.dtype)
    carry: tuple[Array, ...] = (start, zero.sum(), zero.sum(), jnp.zeros(()))
    _, at_zero, _, passes = jax.lax.while_loop(growing, iterate, carry)
    return at_zero * max(1, theta[0].size / 2), passes
