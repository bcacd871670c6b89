"""What the loop asks of a solver."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.objective import Evaluation, Objective

FROZEN_STEPS = 20  # This many steps that rounding swallows whole make a stall.


class State(NamedTuple):
    here: Evaluation
    passes: Any = 1.0  # reads of the data so far; a value with its gradient is one
    stuck: Any = 0.0  # 0 after progress; the run has stalled when it reaches 1
    optimal: Any = False  # by the solver's own estimate of J - J*
    ended: Any = False  # set by the loop: nobody wants the next step, so searches can be skipped
    memory: Any = None  # whatever else the solver keeps
    logits: Any = None  # the same, for arrays with an entry for each row


class Solver(ABC):
    """A pytree whose leaves are its rates, so that a new rate or a grid needs no new program."""

    @abstractmethod
    def init(self, objective: Objective, theta: Array, key: Array) -> State:
        """The state at `theta`."""

    @abstractmethod
    def step(self, objective: Objective, state: State, count: Array) -> State:
        """One update. `count` is the number made before it, the same for a whole grid."""

    @property
    def estimates_gap(self) -> bool:
        """Whether it sets `State.optimal`."""
        return False

    @property
    def answers_elsewhere(self) -> bool:
        """Whether `answer` differs from the point where it takes gradients."""
        return False

    def workspace(self, logits: int, coefficients: int) -> int:
        """About how many numbers a run holds at once, to size a batch by."""
        return 5 * logits + 60 * coefficients

    def answer(self, state: State) -> Array:
        return state.here.theta


def frozen(state: State, theta: Array, update: Array) -> Array:
    """`State.stuck` after `update` has led to `theta`. An update of zero is a pause, no stall."""
    swallowed = (theta == state.here.theta).all() & (update != 0).any()
    return jnp.where(swallowed, state.stuck + 1 / FROZEN_STEPS, 0)


def made_progress(here: Evaluation, there: Evaluation, norm: Array, least_norm: Array) -> Array:
    """Whether J fell by more than rounding, or the gradient's `norm` is the smallest yet."""
    rounding = 4 * jnp.finfo(norm.dtype).eps * abs(here.cost)
    return (there.cost < here.cost - rounding) | (norm < least_norm)
