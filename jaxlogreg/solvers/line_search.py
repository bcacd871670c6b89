"""A line search on the logits. Along a line they move linearly, so no trial reads X."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.objective import Evaluation, Objective, Score

MAX_TRIALS = 30
LONGEST_STEP = 100.0


class Trial(NamedTuple):
    length: Array
    slope: Array


class Search(NamedTuple):
    length: Array  # the next to try; in the end, the one accepted
    short: Trial  # the longest trial so far that lowered J and still went down
    long: Trial  # the shortest that overshot
    trials: Array
    accepted: Array
    score: Score  # at the latest trial


def line_search(
    objective: Objective,
    here: Evaluation,
    z: Array,
    step: Array,
    step_logits: Array,
    slope: Array,
    flatness: float,
) -> tuple[Array, Score, Array]:
    """A length t at which J(theta + t * step) is lower, and has `flatness` of its `slope` or less.

    Returns t, which is 0 if no lower J is found, the score there, and the most that `step` moves a
    logit. Trials are placed by slopes, which still tell the way when J changes by less than its
    rounding error.
    """
    rounding = 16 * jnp.finfo(z.dtype).eps * abs(here.cost)

    def attempt(search: Search) -> Search:
        given_up = (search.trials == MAX_TRIALS) | ~(slope < 0)
        t = jnp.where(given_up, search.short.length, search.length)
        score = objective.score(z + t * step_logits)
        penalty, rise = jax.jvp(objective.penalty, (here.theta + t * step,), (step,))
        slope_there = objective.total(jnp.vdot(score.by_logits, step_logits)) + rise

        lower = score.loss + penalty <= here.cost + 1e-4 * t * slope + rounding
        flat = (abs(slope_there) <= flatness * abs(slope)) | (t >= LONGEST_STEP) & (slope_there < 0)
        is_short, trial = lower & (slope_there < 0), Trial(t, slope_there)
        short = Trial(*jnp.where(is_short, jnp.array(trial), jnp.array(search.short)))
        long = Trial(*jnp.where(is_short, jnp.array(search.long), jnp.array(trial)))
        accepted = lower & flat | given_up
        length = jnp.where(accepted, t, _next_length(search.short, short, long))
        return Search(length, short, long, search.trials + 1, accepted, score)

    # Where the loss is all but straight, Newton's step is absurdly long.
    speed = objective.largest(step_logits)
    first = jnp.minimum(1, 10 * (3 + objective.largest(z)) / speed)
    zero, infinity = jnp.zeros_like(slope), jnp.full_like(slope, jnp.inf)
    blank = Score(here.cost, z, here.validation_cost)  # Only its shapes count.
    search = jax.lax.while_loop(
        lambda search: ~search.accepted,
        attempt,
        Search(first, Trial(zero, slope), Trial(infinity, zero), zero, jnp.array(False), blank),
    )
    return search.length, search.score, speed


def _next_length(earlier: Trial, short: Trial, long: Trial) -> Array:
    """Where the secant of the slope crosses 0: inside the bracket, or else beyond `short`."""
    width = long.length - short.length
    inside = short.slope / (short.slope - long.slope)
    inside = short.length + width * jnp.clip(jnp.nan_to_num(inside), 0.05, 0.9)
    beyond = short.slope * (short.length - earlier.length) / (earlier.slope - short.slope)
    beyond = jnp.where(beyond > 0, beyond, jnp.inf)
    beyond = jnp.minimum(short.length + jnp.minimum(beyond, 4 * short.length), LONGEST_STEP)
    return jnp.where(jnp.isfinite(width), inside, beyond)
