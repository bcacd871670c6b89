"""Newton's method with a line search, in z-scored coordinates.

`newton` computes the whole Hessian at every step. `auto` saves work in two ways: it estimates the
Hessian from a sample of rows, and it keeps one for as many steps as cost the same as a new one,
correcting it by L-BFGS meanwhile. Before the first Hessian, or with none at all, this is plain
L-BFGS. Gradients are always exact, so these savings change the path and not the answer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.curvature import hessian, ridge_diagonal, workspace
from jaxlogreg.model.losses import logistic
from jaxlogreg.model.matrices import static
from jaxlogreg.model.objective import Evaluation, Objective
from jaxlogreg.solvers.base import Solver, State
from jaxlogreg.solvers.factor import positive_definite
from jaxlogreg.solvers.lbfgs import Secants
from jaxlogreg.solvers.line_search import line_search

SECANTS = 10
# A fit that has not ended after this many Hessians is a hard one. It gets exact Hessians from then
# on, and time between them for L-BFGS to learn the curvature that is too slight to factor.
EASY_HESSIANS, HARD_PAUSE = 10, 5


class Memory(NamedTuple):
    whitener: Any  # W, with W.T @ W the inverse of the latest Hessian
    drift: Array  # how far any logit has moved since; curvature changes by exp(drift) at most
    secants: Secants
    flat_curvature: Array  # stands in for the loss's Hessian until there is one
    least_gradient: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Solver):
    first: int | None = static(default=0)  # the step of the first Hessian; None for never
    period: int = static(default=1)  # steps from one Hessian to the next
    sample: int | None = static(default=None)  # rows in each; None for all
    rows: int = static(default=1)  # m, to count a sample's share of a pass
    gap: float = static(default=1e-20)  # the J - J* that is good enough

    @property
    def estimates_gap(self) -> bool:
        return True

    def workspace(self, logits: int, coefficients: int) -> int:
        hessians = 0 if self.first is None else workspace(logits, coefficients)
        return 10 * logits + 100 * coefficients + hessians

    def init(self, objective: Objective, theta: Array, key: Array) -> State:
        if _shift_is_free(objective, theta):
            theta = theta - theta.mean(axis=1, keepdims=True)
        z, one = objective.logits(theta), jnp.ones((), theta.dtype)
        whitener = None if self.first is None else jnp.zeros((theta.size,) * 2, theta.dtype)
        memory = Memory(
            whitener, one * jnp.inf, Secants.empty(SECANTS, theta), one / 8, one * jnp.inf
        )
        return State(objective.evaluate(theta, z), memory=memory, logits=z)

    def step(self, objective: Objective, state: State, count: Array) -> State:
        if self.first is not None:
            state = self._refresh_if_due(objective, state, count - self.first)
        here, z, memory = state.here, state.logits, state.memory
        gradient = _flat_gradient(objective, here)

        direction = -memory.secants.solve(
            count, gradient, lambda v: self._solve(objective, state, count, v)
        ).reshape(here.theta.shape)
        if _shift_is_free(objective, here.theta):
            direction -= direction.mean(axis=1, keepdims=True)
        step = objective.scaling.raw_step(direction)
        step_logits = objective.logits(step)
        slope = (gradient * direction.ravel()).sum()
        t = line_search(objective, here, z, step, step_logits, slope, flatness=0.1)

        z = z + t * step_logits
        there = objective.evaluate(here.theta + t * step, z)
        moved = t * objective.largest(step_logits) * min(2, z[0].size)
        memory = _learn(objective, memory, count, t * direction.ravel(), here, there)
        memory = memory._replace(drift=memory.drift + moved)
        return self._judge(objective, state._replace(memory=memory, logits=z), there)

    def _refresh_if_due(self, objective: Objective, state: State, since_first: Array) -> State:
        number, late = jnp.divmod(since_first, self.period)
        hard = number >= EASY_HESSIANS
        paused = hard & (number % -(-HARD_PAUSE // self.period) > 0)
        sample = None if self.sample is None else jnp.where(hard, 1e30, self.sample)

        def refresh(memory: Memory) -> Memory:
            theta = state.here.theta
            matrix = hessian(objective, theta, state.logits, sample)
            _, factor = positive_definite(matrix, curvature_floor(objective, theta, matrix))
            identity = jnp.eye(theta.size, dtype=theta.dtype)
            whitener = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
            drift, secants = jnp.zeros_like(memory.drift), memory.secants.forget()
            return memory._replace(whitener=whitener, drift=drift, secants=secants)

        due = (since_first >= 0) & (late == 0) & ~paused
        read = 1 if sample is None else jnp.minimum(1, sample / self.rows)
        memory = jax.lax.cond(due, refresh, lambda memory: memory, state.memory)
        return state._replace(memory=memory, passes=state.passes + due * read)

    def _solve(self, objective: Objective, state: State, count: Array, v: Array) -> Array:
        """H^-1 v for the latest Hessian, or for a diagonal one before the first."""
        memory = state.memory

        def diagonal() -> Array:
            return v / (memory.flat_curvature + ridge_diagonal(objective, state.here.theta))

        if self.first is None:
            return diagonal()
        return jax.lax.cond(
            count < self.first, diagonal, lambda: memory.whitener @ v @ memory.whitener
        )

    def _judge(self, objective: Objective, state: State, there: Evaluation) -> State:
        """Move to `there`, and say whether it is optimal and whether it was progress."""
        memory, gradient = state.memory, _flat_gradient(objective, there)
        norm = abs(gradient).max()
        # J is l2-strongly convex, so J - J* <= |gradient|^2 / (2 l2).
        ridge = ridge_diagonal(objective, there.theta)
        slope = objective.penalised(there.theta).ravel()
        gap = (gradient**2 / jnp.where(slope, ridge, memory.flat_curvature / 100)).sum() / 2
        if self.first is None:
            optimal = (gap <= self.gap) | (norm <= 1e-8)
        else:
            # Half the Newton decrement estimates the gap; four times that covers a sample's error.
            decrement = ((memory.whitener @ gradient) ** 2).sum() * jnp.exp(memory.drift)
            rounding = jnp.minimum(objective.scaling.rounding(), 1e-6)
            only_rounding = (abs(gradient).reshape(len(rounding), -1).T <= rounding).all()
            optimal = (jnp.fmin(gap, 2 * decrement) <= self.gap) | only_rounding
        progress = made_progress(state.here, there, norm, memory.least_gradient)
        return state._replace(
            here=there,
            passes=state.passes + 1,
            stuck=jnp.where(progress, 0, state.stuck + 1 / (6 if self.period == 1 else 30)),
            optimal=optimal,
            memory=memory._replace(least_gradient=jnp.minimum(norm, memory.least_gradient)),
        )


def made_progress(here: Evaluation, there: Evaluation, norm: Array, least_norm: Array) -> Array:
    """Whether J fell by more than rounding, or the gradient is the smallest yet."""
    rounding = 4 * jnp.finfo(norm.dtype).eps * abs(here.cost)
    return (there.cost < here.cost - rounding) | (norm < least_norm)


def curvature_floor(objective: Objective, theta: Array, matrix: Array) -> Array:
    """The loss's mean curvature along a z-scored column, kept above 0."""
    floor = abs(jnp.diag(matrix) - ridge_diagonal(objective, theta))
    return jnp.maximum(jnp.minimum(floor, 1).mean(), jnp.finfo(theta.dtype).eps ** 2)


def _learn(
    objective: Objective,
    memory: Memory,
    count: Array,
    step: Array,
    here: Evaluation,
    there: Evaluation,
) -> Memory:
    change = _flat_gradient(objective, there) - _flat_gradient(objective, here)
    ridge = ridge_diagonal(objective, here.theta)
    # Scale the diagonal to the curvature just seen, as L-BFGS does.
    diagonal = memory.flat_curvature + ridge
    flat = memory.flat_curvature * (change**2 / diagonal).sum() / (step * change).sum()
    flat = jnp.where(jnp.isfinite(flat) & (flat > 0), flat, memory.flat_curvature)
    return memory._replace(secants=memory.secants.add(count, step, change), flat_curvature=flat)


def _flat_gradient(objective: Objective, at: Evaluation) -> Array:
    return objective.scaling.standard_gradient(at.gradient).ravel()


def _shift_is_free(objective: Objective, theta: Array) -> bool:
    """Adding the same to every class's logit leaves a softmax alone, so rows are kept centred."""
    return theta.ndim == 2 and objective.loss is logistic
