"""The one compiled loop. It drives any solver, for any number of runs at once, on any devices.

`start` and `advance` are written for one device's rows. Under a mesh each device runs the same
loop, and the objective adds up their sums.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxlogreg.model.losses import Loss
from jaxlogreg.model.matrices import Matrix
from jaxlogreg.model.objective import Objective, Split
from jaxlogreg.model.scaling import Scaling
from jaxlogreg.solvers.base import Solver, State

AXIS = "rows"


class Code(IntEnum):
    RUNNING, CONVERGED, STALLED, NOT_FINITE = range(4)


class Form(NamedTuple):
    """What the program is compiled for, beside shapes and the kind of solver."""

    loss: Loss
    intercept: bool
    batch_size: int | None
    record_theta: bool
    mesh: Mesh | None
    on_cpu: bool
    takes_turns: bool  # see `Objective.in_turn`
    capacity: int = 0  # of the log


class Rows(NamedTuple):
    X: Matrix
    y: Any
    weights: Any
    folds: Any
    row_norms: Any
    scaling: Scaling


class Member(NamedTuple):
    """The numbers in which the runs of a batch may differ."""

    solver: Solver
    l2: Any
    l1: Any
    tol: Any  # negative for a run that the gradient does not end
    trusts_solver: Any  # whether `State.optimal` ends it
    may_stall: Any
    fold: Any  # or None
    shares: Any  # of all weight, in its training and in its held-out rows


class Point(NamedTuple):
    """The latest that is known of a run on all of its rows."""

    step: Any
    theta: Any
    cost: Any
    gradient_norm: Any
    passes: Any
    validation_cost: Any


class Run(NamedTuple):
    state: State
    point: Point
    code: Any


class Clock(NamedTuple):
    step: Any
    pause: Any  # the step at which to return to Python
    budget: Any
    record_every: Any


class Deck(NamedTuple):
    """The training rows, to deal minibatches from."""

    rows: Any
    key: Any
    shuffled: Any
    epoch: Any  # that `shuffled` is for


WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)
ROWS_SPEC = Rows(SPLIT, SPLIT, SPLIT, SPLIT, SPLIT, WHOLE)  # type: ignore[arg-type]
RUN_SPEC = Run(State(*[WHOLE] * 6, logits=PartitionSpec(None, AXIS)), WHOLE, WHOLE)  # type: ignore


def start(form: Form, rows: Rows, members: Member, thetas: Array, keys: Array) -> Run:
    """Every member at step 0."""

    def begin(rows: Rows, member: Member, theta: Array, key: Array) -> Run:
        objective = _objective(form, rows, member)
        state = _typed(member.solver.init(objective, theta, key))
        point = _point(objective, state, jnp.zeros((), int))._replace(passes=jnp.zeros(()))
        return Run(state, point, _judge(member, state, point))

    def program(rows: Rows, *arguments: Any) -> Run:
        return _for_each(partial(begin, rows), *arguments)

    return _on_mesh(form, program, (WHOLE,) * 3, RUN_SPEC)(rows, members, thetas, keys)


def advance(
    form: Form, rows: Rows, members: Member, runs: Run, clock: Clock, deck: Deck | None
) -> tuple[Run, Array, Deck | None, Point, Array]:
    """Train until the pause, a full log or the end of every run.

    Returns the runs, the step, the deck, the log of recorded points, and how many it holds.
    """
    program = partial(_advance, form)
    specs = (WHOLE, RUN_SPEC, WHOLE, WHOLE), (RUN_SPEC, WHOLE, WHOLE, WHOLE, WHOLE)
    return _on_mesh(form, program, *specs)(rows, members, runs, clock, deck)


def records_for_free(form: Form, solver: Solver) -> bool:
    """Whether each step finds J at the answer anyway, so that recording needs no pass."""
    return form.batch_size is None and not solver.answers_elsewhere


def _advance(
    form: Form, rows: Rows, members: Member, runs: Run, clock: Clock, deck: Deck | None
) -> tuple[Any, ...]:
    def unfinished(carry: tuple[Any, ...]) -> Array:
        runs, step, _, _, entries = carry
        return (step < clock.pause) & (entries < form.capacity) & (runs.code == Code.RUNNING).any()

    def stride(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        runs, step, deck, log, entries = carry
        if deck is None:
            states = _for_each(partial(_full_step, form, rows, step), members, runs.state)
            step += 1
        else:
            states, step, deck = _minibatch_steps(
                form, rows, members, runs.state, step, clock, deck
            )
        due = (step % clock.record_every == 0) | (step == clock.budget)

        def observed() -> Run:
            return _for_each(partial(_observe, form, rows, step), members, runs, states)

        if records_for_free(form, members.solver):
            runs = observed()
        else:
            runs = jax.lax.cond(due, observed, lambda: runs._replace(state=states))
        log = jax.tree.map(lambda log, x: log.at[entries].set(x), log, logged(form, runs.point))
        return runs, step, deck, log, entries + due

    entry = logged(form, runs.point)
    log = jax.tree.map(lambda x: jnp.zeros((form.capacity, *x.shape), x.dtype), entry)
    return jax.lax.while_loop(unfinished, stride, (runs, clock.step, deck, log, 0))


def _full_step(form: Form, rows: Rows, step: Array, member: Member, state: State) -> State:
    return _typed(member.solver.step(_objective(form, rows, member), state, step))


def _minibatch_steps(
    form: Form, rows: Rows, members: Member, states: State, step: Array, clock: Clock, deck: Deck
) -> tuple[State, Array, Deck]:
    """Steps up to the next record, pause or end of an epoch."""
    assert form.batch_size
    m, size = len(deck.rows), form.batch_size
    per_epoch = -(-m // size)
    epoch = step // per_epoch
    shuffled = jax.lax.cond(
        epoch == deck.epoch,
        lambda: deck.shuffled,
        lambda: jax.random.permutation(jax.random.fold_in(deck.key, epoch), deck.rows),
    )

    def one_step(step: Array, member: Member, state: State) -> State:
        places = step % per_epoch * size + jnp.arange(size)
        batch = _objective(form, rows, member).batch(shuffled[places % m], places < m, m)
        here = batch.evaluate(state.here.theta)
        new = member.solver.step(batch, state._replace(here=here), step)
        # A step on a share of the rows is that share of a pass, and of the evidence for a stall.
        share = (places < m).sum() / m
        return _typed(
            new._replace(
                here=state.here._replace(theta=new.here.theta),
                passes=state.passes + share * (new.passes - state.passes),
                stuck=jnp.minimum(new.stuck, state.stuck + share * (new.stuck - state.stuck)),
            )
        )

    next_record = (step // clock.record_every + 1) * clock.record_every
    end = jnp.minimum(jnp.minimum(next_record, clock.pause), (epoch + 1) * per_epoch)
    states = jax.lax.fori_loop(
        step, end, lambda step, states: _for_each(partial(one_step, step), members, states), states
    )
    return states, end, deck._replace(shuffled=shuffled, epoch=epoch)


def _observe(form: Form, rows: Rows, step: Array, member: Member, run: Run, state: State) -> Run:
    """Judge a run at `state`. One that has ended keeps its point and its code."""
    objective, seen = _objective(form, rows, member), state
    if not records_for_free(form, member.solver):
        seen = state._replace(here=objective.evaluate(member.solver.answer(state)))
    point = _point(objective, seen, step)
    code = _judge(member, state, point)
    running = run.code == Code.RUNNING
    point = jax.tree.map(partial(jnp.where, running & (code != Code.NOT_FINITE)), point, run.point)
    code = jnp.where(running, code, run.code)
    # A run that has ended goes on being stepped with its batch, and must not hold that up.
    return Run(state._replace(ended=code != Code.RUNNING), point, code)


def _judge(member: Member, state: State, point: Point) -> Array:
    finite = jnp.isfinite(point.cost) & jnp.isfinite(point.theta).all()
    converged = (point.gradient_norm <= member.tol) | (member.trusts_solver & state.optimal)
    stalled = member.may_stall & (state.stuck >= 1 - 1e-9)
    code = jnp.where(converged, Code.CONVERGED, jnp.where(stalled, Code.STALLED, Code.RUNNING))
    return jnp.where(finite, code, Code.NOT_FINITE).astype(jnp.int32)


def _point(objective: Objective, state: State, step: Array) -> Point:
    here = state.here
    norm = abs(objective.standard_gradient(here)).max()
    return Point(step, here.theta, here.cost, norm, state.passes, here.validation_cost)


def _objective(form: Form, rows: Rows, member: Member) -> Objective:
    return Objective(
        X=rows.X,
        y=rows.y,
        all_weights=rows.weights,
        l2=member.l2,
        l1=member.l1,
        loss=form.loss,
        intercept=form.intercept,
        axis=AXIS if form.mesh else None,
        on_cpu=form.on_cpu,
        takes_turns=form.takes_turns,
        split=None if member.fold is None else Split(rows.folds, member.fold, member.shares),
        scaling=rows.scaling,
        row_norms=rows.row_norms,
    )


def logged(form: Form, point: Point) -> Point:
    return point if form.record_theta else point._replace(theta=None)


def _typed(state: State) -> State:
    """Solvers may use Python numbers; a loop's carry must keep one type."""
    numbers = {name: jnp.float64(getattr(state, name)) for name in ("passes", "stuck")}
    return state._replace(**numbers, optimal=jnp.bool(state.optimal), ended=jnp.bool(state.ended))


def _for_each(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap`, except for a batch of one, whose branches and inner loops then stay cheap."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))


def _on_mesh(form: Form, program: Callable[..., Any], given: Any, returned: Any) -> Any:
    if form.mesh is None:
        return program
    return jax.shard_map(program, mesh=form.mesh, in_specs=(ROWS_SPEC, *given), out_specs=returned)
