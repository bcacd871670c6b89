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
from jax.custom_batching import sequential_vmap

from jaxlogreg.model.curvature import hessian, ridge_diagonal, row_bends
from jaxlogreg.model.losses import logistic
from jaxlogreg.model.matrices import static
from jaxlogreg.model.objective import Evaluation, Objective
from jaxlogreg.solvers.base import Solver, State, made_progress
from jaxlogreg.solvers.factor import positive_definite
from jaxlogreg.solvers.lbfgs import Secants
from jaxlogreg.solvers.line_search import line_search

PROMISED_GAP = 5e-10
SECANTS = 10
FLATNESS = 0.1  # A nearly exact line search reads no data, and saves steps that do.
# A fit that has not ended after this many Hessians is a hard one. It gets exact Hessians from then
# on, and time between them for L-BFGS to learn the curvature that is too slight to factor.
EASY_HESSIANS, HARD_PAUSE = 10, 5
STALE_DRIFT = 0.5  # Until a logit has moved this far, a new sample is no better than the old.


class Memory(NamedTuple):
    whitener: Any  # W, with W @ W.T the latest Hessian's inverse; flat, so XLA never transposes it
    drift: Array  # how far any logit has moved since; curvature changes by exp(drift) at most
    secants: Secants
    least_gradient: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Newton(Solver):
    first: int | None = static(default=0)  # the step of the first Hessian; None for never
    period: int = static(default=1)  # steps from one Hessian to the next
    sample: int | None = static(default=None)  # rows in each; None for all
    rows: int = static(default=1)  # m, to count a sample's share of a pass
    gap: float = static(default=1e-20)  # the J - J* to reach, while steps still make progress
    sparsity: Array | float = 1.0  # cells of X for each one stored

    @property
    def estimates_gap(self) -> bool:
        return True

    def workspace(self, logits: int, coefficients: int) -> int:
        hessians = 0 if self.first is None else 4 * coefficients**2
        return 10 * logits + 100 * coefficients + hessians

    def init(self, objective: Objective, theta: Array, key: Array) -> State:
        theta = _centred(objective, theta)
        z, infinity = objective.logits(theta), jnp.array(jnp.inf, theta.dtype)
        whitener = None if self.first is None else jnp.zeros(theta.size**2, theta.dtype)
        memory = Memory(whitener, infinity, Secants.empty(SECANTS, theta), infinity)
        return State(objective.evaluate(theta, z), memory=memory, logits=z)

    def step(self, objective: Objective, state: State, count: Array) -> State:
        if self.first is not None:
            state = self._refresh_if_due(objective, state, count - self.first)
        here, z, memory = state.here, state.logits, state.memory
        gradient = _flat_gradient(objective, here)

        newton = memory.secants.solve(count, gradient, self._inverse(objective, state, count))
        direction = _centred(objective, -newton.reshape(here.theta.shape))
        step = objective.scaling.raw_step(direction)
        slope = jnp.where(state.ended, 0, gradient @ direction.ravel())
        step_logits = objective.logits(step)
        line = here, z, step, step_logits, slope
        t, score, speed = objective.in_turn(line_search, *line, FLATNESS)
        z = z + t * step_logits
        there = objective.complete(here.theta + t * step, score)

        following = _flat_gradient(objective, there)
        norm = abs(following).max()
        memory = memory._replace(
            drift=memory.drift + t * speed * min(2, z[0].size),
            secants=memory.secants.add(count, t * direction.ravel(), following - gradient),
            least_gradient=jnp.minimum(norm, memory.least_gradient),
        )
        progress = made_progress(here, there, norm, state.memory.least_gradient)
        stuck = jnp.where(progress, 0, state.stuck + 1 / (6 if self.period == 1 else 30))
        state = State(there, state.passes + 1, stuck, memory=memory, logits=z)
        return state._replace(optimal=self._is_optimal(objective, state, following, speed))

    def _refresh_if_due(self, objective: Objective, state: State, since_first: Array) -> State:
        number, late = jnp.divmod(since_first, self.period)
        hard = number >= EASY_HESSIANS
        paused = hard & (number % -(-HARD_PAUSE // self.period) > 0)
        sample = None if self.sample is None else jnp.where(hard, 1e30, self.sample)

        scheduled, memory = (since_first >= 0) & (late == 0) & ~paused, state.memory
        stale = (self.sample is None) | hard | (memory.drift > STALE_DRIFT)
        due = scheduled & stale & ~state.ended

        @sequential_vmap  # In a grid, one run at a time, which bounds the memory.
        def refresh(due: Array, old: Array, *arguments: Any) -> Array:
            return jax.lax.cond(due, lambda: _whitener(*arguments), lambda: old)

        arguments = due, memory.whitener, objective, state.here.theta, state.logits, sample
        memory = memory._replace(
            whitener=jax.lax.cond(scheduled, lambda: refresh(*arguments), lambda: memory.whitener),
            drift=jnp.where(due, 0, memory.drift),
            secants=memory.secants.forget_if(due),
        )
        read = 1 if sample is None else jnp.minimum(1, sample / self.rows)
        return state._replace(memory=memory, passes=state.passes + due * read)

    def _inverse(self, objective: Objective, state: State, count: Array) -> Any:
        """v -> H^-1 v, for the latest Hessian or, before the first, for a diagonal one."""
        memory, theta = state.memory, state.here.theta

        def factored(v: Array) -> Array:
            whitener = memory.whitener.reshape(len(v), -1)
            return whitener @ (v @ whitener)

        def diagonal(v: Array) -> Array:
            # A rare column's variance says little about the curvature in its few rows, so the
            # sparser X is, the more the diagonal leans on the penalty's.
            ridge = jnp.asarray(self.sparsity, v.dtype) * ridge_diagonal(objective, theta)
            return memory.secants.solve_diagonal(count, v, _bend(objective, state) + ridge)

        if not self.first:
            return diagonal if self.first is None else factored
        return lambda v: jax.lax.cond(count < self.first, diagonal, factored, v)

    def _is_optimal(
        self, objective: Objective, state: State, gradient: Array, speed: Array
    ) -> Array:
        """`speed` is the most that the last step, at full length, would have moved a logit."""
        memory, theta = state.memory, state.here.theta
        if self.first is None:
            optimal = abs(gradient).max() <= 1e-8
        else:
            # Half the Newton decrement estimates the gap; four times that covers a sample's error.
            decrement = jax.lax.cond(
                jnp.isfinite(memory.drift),  # so there has been a Hessian
                lambda: ((gradient @ memory.whitener.reshape(len(gradient), -1)) ** 2).sum(),
                lambda: memory.drift,
            ) * jnp.exp(memory.drift)
            close = 2 * decrement <= jnp.where(state.stuck > 0, PROMISED_GAP, self.gap)
            rounding = jnp.minimum(objective.scaling.rounding(), 1e-6)
            only_rounding = (rounding >= abs(gradient).reshape(len(theta), -1).T).all()
            # While a logit still moves far, its row's vanishing curvature hides the others' gap.
            optimal = close & (speed < 0.25) | only_rounding
        if self.first != 0:
            # J - J* <= |gradient|^2 / (2 l2). The intercept has only the loss to bend it.
            is_slope, ridge = objective.penalised(theta).ravel(), ridge_diagonal(objective, theta)
            least = jnp.where(is_slope, ridge, _bend(objective, state) / 100)
            optimal |= (gradient**2 / least).sum() / 2 <= self.gap
        return optimal


def _whitener(objective: Objective, theta: Array, z: Array, sample: Array | None) -> Array:
    matrix = hessian(objective, theta, z, sample)
    _, factor = positive_definite(matrix, ridge_diagonal(objective, theta))
    identity = jnp.eye(theta.size, dtype=theta.dtype)
    return jax.scipy.linalg.solve_triangular(factor, identity, lower=True).T.ravel()


def _bend(objective: Objective, state: State) -> Array:
    """The loss's mean curvature, which is also that along a typical z-scored column."""
    bend = objective.total(row_bends(objective, state.logits).sum())
    return jnp.maximum(bend, jnp.finfo(bend.dtype).eps)


def _flat_gradient(objective: Objective, at: Evaluation) -> Array:
    return objective.scaling.standard_gradient(at.gradient).ravel()


def _centred(objective: Objective, theta: Array) -> Array:
    """Adding the same to every class's logit leaves a softmax alone, so rows keep a sum of 0."""
    is_softmax = theta.ndim == 2 and objective.loss is logistic
    return theta - theta.mean(axis=1, keepdims=True) if is_softmax else theta
