"""Python's side of the loop: runs of one structure, trained together in chunks of steps."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.training import loop
from jaxlogreg.training.entrant import Arrays, Entrant, random_key
from jaxlogreg.training.loop import Clock, Code, Deck, Form, Point
from jaxlogreg.training.placement import Placement
from jaxlogreg.training.programs import compiled

CHUNK_SECONDS = 0.8  # about how long Ctrl-C waits
LOG_ENTRIES, LOG_BYTES = 1024, 8_000_000
NEVER = 2**62


class Course(NamedTuple):
    """What all the runs of a batch have in common."""

    placement: Placement
    form: Form
    budget: int
    record_every: int
    deal: tuple[int, int | None] | None  # the seed and the fold that decide the minibatches


class Batch:
    """`entrants`, all at one step, in a program for `width` runs. Spare places hold copies."""

    def __init__(self, course: Course, entrants: Sequence[Entrant], width: int) -> None:
        self.course, self.entrants, self.width = course, list(entrants), width
        self.placement, self.step = course.placement, 0
        theta_bytes = width * entrants[0].theta.nbytes * course.form.record_theta
        capacity = int(np.clip(LOG_BYTES // max(theta_bytes, 1), 1, LOG_ENTRIES))
        self.form = course.form._replace(capacity=capacity)
        self._places = [*entrants, *[entrants[0]] * (width - len(entrants))]
        self._calibrated_steps, self._training_share = 0, 1.0
        self.runs: loop.Run
        self.run_seconds = self._start_seconds = 0.0
        self.members = self.placement.put(_stack([e.member for e in self._places]))
        self.deck = self._deal()
        self._begin()

    @property
    def live(self) -> list[Entrant]:
        running = [entrant for entrant in self.entrants if entrant.code == Code.RUNNING]
        return running if self.step < self.course.budget else []

    @property
    def chunk(self) -> int:
        """How many steps to make next."""
        return max(1, int(CHUNK_SECONDS / self.program.step_seconds))

    def advance(self, steps: int, budget: int | None = None) -> None:
        """Make up to `steps` steps, and record them."""
        budget = self.course.budget if budget is None else budget
        before, first = (self.runs, self.deck), self.step
        clock = Clock(first, min(first + steps, budget), budget, self.course.record_every)
        (self.runs, step, self.deck, log, logged), seconds = self._run(clock, *before)
        self.step, log, logged = self.placement.get((step, log, logged))
        self.step, made = int(self.step), int(self.step) - first
        self.run_seconds += seconds
        self.program.step_seconds = seconds / made
        if self.width == 1 and not loop.records_for_free(self.form, self.members.solver):
            if made > 2 * self._calibrated_steps:
                # The same steps again, unrecorded, show how much of the time is training.
                _, unrecorded = self._run(Clock(first, self.step, NEVER, NEVER), *before)
                self._calibrated_steps, self._training_share = made, min(1, unrecorded / seconds)
            seconds *= self._training_share
        # The gradient at the start is part of the first step.
        seconds += self._start_seconds * (first == 0)
        self._record(jax.tree.map(lambda x: x[:logged], log), seconds)

    def checkpoints(self) -> dict[int, Arrays]:
        """A checkpoint for each live run, by its index."""
        leaves, live = self.placement.get(_without_keys(self.runs)), set(self.live)
        return {
            entrant.index: entrant.checkpoint(self.step, [leaf[place] for leaf in leaves])
            for place, entrant in enumerate(self.entrants)
            if entrant in live
        }

    def _begin(self) -> None:
        fixed = self.placement.rows, self.members
        starts = self.placement.put(_stack([(e.theta, e.key) for e in self._places]))
        start, self.compile_seconds = compiled(loop.start, self.form, *fixed, *starts)
        self.runs, self._start_seconds = start.timed(*fixed, *starts)
        idle = self.placement.put(Clock(*np.zeros(4, np.int64)))
        self.program, seconds = compiled(
            loop.advance, self.form, *fixed, self.runs, idle, self.deck
        )
        self.compile_seconds += seconds
        unused = self.program.step_seconds == np.inf
        if unused and self._start_seconds < 0.01 and self.width == 1 and not self.placement.mesh:
            # A program's first call takes milliseconds longer, which would swamp so short a run.
            _, self._start_seconds = start.timed(*fixed, *starts)
            self.program.timed(*fixed, self.runs, idle, self.deck)
        if self._resume():
            self._observe()
        else:
            self.run_seconds = self._start_seconds
            first = loop.logged(self.form, self.placement.get(self.runs.point))
            self._record(jax.tree.map(lambda x: x[None], first), 0.0)

    def _resume(self) -> bool:
        """Go on from the checkpoints, unless there are none or they are for other shapes."""
        fresh, structure = jax.tree.flatten(self.runs)
        saved = [entrant.saved_leaves() for entrant in self._places]
        wanted = [(leaf.shape[1:], leaf.dtype) for leaf in _without_keys(fresh)]
        if any([(leaf.shape, leaf.dtype) for leaf in leaves] != wanted for leaves in saved):
            return False
        runs = self.placement.put(jax.tree.unflatten(structure, _stack(saved)), loop.RUN_SPEC)
        self.runs = jax.tree.map(
            lambda x, like: jax.random.wrap_key_data(x) if _is_key(like) else x, runs, self.runs
        )
        [self.step] = {entrant.restore() for entrant in self.entrants}
        self.run_seconds = self.entrants[0].seconds
        return True

    def _run(self, clock: Clock, runs: loop.Run, deck: Deck | None) -> tuple[Any, float]:
        clock = self.placement.put(jax.tree.map(np.int64, clock))
        return self.program.timed(self.placement.rows, self.members, runs, clock, deck)

    def _record(self, log: Point, seconds: float) -> None:
        passes = self.placement.get(self.runs.state.passes) * (self.step > 0)
        columns = {name: x for name, x in log._asdict().items() if x is not None}
        for place, entrant in enumerate(self.entrants):
            if entrant.code == Code.RUNNING:
                own = {name: x[:, place].copy() for name, x in columns.items()}
                entrant.record(own, passes[place], seconds if self.width == 1 else np.nan)
        self._observe()

    def _observe(self) -> None:
        points, codes = self.placement.get((self.runs.point, self.runs.code))
        for place, entrant in enumerate(self.entrants):
            if entrant.code == Code.RUNNING:
                entrant.code = Code(codes[place])
                entrant.point = jax.tree.map(itemgetter(place), points)

    def _deal(self) -> Deck | None:
        if self.course.deal is None:
            return None
        seed, fold = self.course.deal
        rows = self.placement.training_rows(fold)
        return self.placement.put(Deck(rows, random_key(seed, "batches"), rows, np.int64(-1)))


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_keys(tree: Any) -> list[Any]:
    """The leaves, with random keys as the plain numbers that NumPy can store."""
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
