"""FISTA: a gradient step from an extrapolated point, then soft thresholding.

It works in z-scored coordinates, finds its own step by backtracking, and drops its momentum
whenever that points uphill.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.objective import Objective
from jaxlogreg.solvers.base import Solver, State

MAX_TRIALS = 60
PATIENCE = 500  # steps without a lower J or gradient that make a stall


class Memory(NamedTuple):
    last_step: Array
    streak: Array  # steps since the momentum was dropped
    rate: Array
    least_cost: Array
    least_gradient: Array


class Trial(NamedTuple):
    rate: Array
    theta: Array
    z: Array
    move: Array  # from the extrapolated point, in z-scored coordinates
    too_long: Array
    number: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fista(Solver):
    def workspace(self, logits: int, coefficients: int) -> int:
        return 14 * logits + 30 * coefficients

    def init(self, objective: Objective, theta: Array, key: Array) -> State:
        z, one = objective.logits(theta), jnp.ones((), theta.dtype)
        memory = Memory(0 * theta, 0 * one, 4 * one, one * jnp.inf, one * jnp.inf)
        return State(objective.evaluate(theta, z), 0.0, memory=memory, logits=(z, 0 * z))

    def step(self, objective: Objective, state: State, count: Array) -> State:
        theta, (z, last_step_logits), memory = state.here.theta, state.logits, state.memory
        momentum = memory.streak / (memory.streak + 3)
        ahead, z_ahead = theta + momentum * memory.last_step, z + momentum * last_step_logits
        trial = _proximal_step(objective, ahead, z_ahead, memory.rate * 1.1, state.ended)

        there = objective.evaluate(trial.theta, trial.z)
        step = trial.theta - theta
        # The move opposes the step just made: the momentum has overshot.
        overshot = (trial.move * _standard_step(objective, step)).sum() < 0
        norm = abs(objective.standard_gradient(there)).max()
        progress = (there.cost < memory.least_cost) | (norm < memory.least_gradient)
        return state._replace(
            here=there,
            passes=state.passes + 1 + trial.number / 2,
            stuck=jnp.where(progress, 0, state.stuck + 1 / PATIENCE),
            memory=Memory(
                last_step=step,
                streak=jnp.where(overshot, 0, memory.streak + 1),
                rate=jnp.minimum(trial.rate, 1e12),
                least_cost=jnp.minimum(there.cost, memory.least_cost),
                least_gradient=jnp.minimum(norm, memory.least_gradient),
            ),
            logits=(trial.z, trial.z - z),
        )


def _proximal_step(
    objective: Objective, theta: Array, z: Array, rate: Array, ended: Array
) -> Trial:
    """Halve `rate` until the loss bends by no more than 1 / rate along the step that it gives."""
    loss_and_residuals = jax.value_and_grad(objective.mean_loss)
    loss, residuals = loss_and_residuals(z)
    gradient = objective.scaling.standard_gradient(
        jax.vjp(objective.logits, theta)[1](residuals)[0]
    )
    scale, penalised = objective.scaling.like(theta).scale, objective.penalised(theta)
    rounding = 16 * jnp.finfo(z.dtype).eps * abs(loss)

    def attempt(previous: Trial) -> Trial:
        rate = previous.rate / 2
        rates = rate / scale / scale
        slopes = theta - rate * gradient / scale
        reach = rates * objective.l1 * penalised
        slopes -= jnp.clip(slopes, -reach, reach)
        slopes /= 1 + rates * objective.l2 * penalised
        move = (slopes - theta) * scale
        new = jnp.where(penalised, slopes, theta + objective.scaling.raw_step(move))
        z_new = objective.logits(new)
        new_loss, new_residuals = loss_and_residuals(z_new)
        allowed = (move**2).sum() / rate
        # The test on slopes takes over where the one on values is lost in rounding.
        bend = objective.total(((new_residuals - residuals) * (z_new - z)).sum())
        low_enough = new_loss <= loss + (gradient * move).sum() + allowed / 2 + rounding
        too_long = ~(low_enough & (bend <= allowed + rounding**2))
        return Trial(rate, new, z_new, move, too_long, previous.number + 1)

    start = Trial(2 * rate, theta, z, theta, ~ended, jnp.zeros(()))
    return jax.lax.while_loop(lambda t: t.too_long & (t.number < MAX_TRIALS), attempt, start)


def _standard_step(objective: Objective, step: Array) -> Array:
    """The inverse of `Scaling.raw_step`."""
    center, scale = objective.scaling.like(step)
    return (step * scale).at[0].add((center * step).sum(axis=0))
