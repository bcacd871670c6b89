"""Python's side of the loop: runs of one structure, trained together a chunk of steps at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogreg.training import loop
from jaxlogreg.training.loop import Clock, Code, Deck, Form, Member, Point, Run
from jaxlogreg.training.placement import Placement

CHUNK_SECONDS = 0.25  # about how long Ctrl-C waits
LOG_ENTRIES, LOG_BYTES = 1024, 8_000_000


class Course(NamedTuple):
    """What all the runs of a batch have in common."""

    placement: Placement
    form: Form
    budget: int
    record_every: int
    deal: tuple[int, int | None] | None  # the seed and the fold that decide the minibatches


@dataclass(eq=False)
class Entrant:
    """A run as Python sees it."""

    index: int
    member: Member
    theta: np.ndarray
    key: np.ndarray
    saved: dict[str, np.ndarray] | None = None  # a checkpoint to go on from
    records: list[dict[str, np.ndarray]] = field(default_factory=list)
    point: Any = None
    code: Code = Code.RUNNING
    seconds: float = 0.0  # to reach `point`

    def history(self, final: bool) -> dict[str, np.ndarray]:
        """The records joined up, each step once; the `final` history ends at the latest point."""
        last = {
            k: np.array([v]) for k, v in (self.point._asdict() | {"seconds": self.seconds}).items()
        }
        records = [*self.records, last] if final else self.records
        joined = {name: np.concatenate([r[name] for r in records]) for name in records[0]}
        kept = np.unique(joined["step"], return_index=True)[1]
        return {name: values[kept] for name, values in joined.items()}


class Batch:
    """`entrants`, all at one step, in a program for `width` runs. Spare places are copies."""

    def __init__(self, course: Course, entrants: Sequence[Entrant], width: int) -> None:
        self.course, self.entrants, self.width = course, list(entrants), width
        self.placement, self.step, self.chunk = course.placement, 0, 1
        self.compile_seconds, self.calibrated, self.training_share = 0.0, 0, 1.0
        theta_bytes = width * entrants[0].theta.nbytes * course.form.record_theta
        capacity = int(np.clip(LOG_BYTES // max(theta_bytes, 1), 1, LOG_ENTRIES))
        self.form = course.form._replace(capacity=capacity)
        places = [*entrants, *[entrants[0]] * (width - len(entrants))]
        self.members = self.placement.put(_stack([e.member for e in places]))
        starts = self.placement.put(_stack([(e.theta, e.key) for e in places]))
        self.runs, seconds = self._call(loop.start, *starts)
        self.run_seconds, self.deck = seconds, self._deck()
        self.lead = seconds  # The first gradient is part of the first step.
        if not self._resume(places):
            self._note(jax.tree.map(lambda x: x[None], self.placement.get(self.runs.point)), 0.0)
        self._refresh()

    @property
    def live(self) -> list[Entrant]:
        running = [entrant for entrant in self.entrants if entrant.code == Code.RUNNING]
        return running if self.step < self.course.budget else []

    def advance(self, steps: int, budget: int | None = None) -> None:
        """Make up to `steps` steps, and from the time that they took, size the next chunk."""
        budget = self.course.budget if budget is None else budget
        clock = Clock(self.step, min(self.step + steps, budget), budget, self.course.record_every)
        given = self.runs, self.placement.put(jax.tree.map(np.int64, clock)), self.deck
        (self.runs, step, self.deck, log, logged), seconds = self._call(loop.advance, *given)
        step, log, logged = self.placement.get((step, log, logged))
        made, self.step = int(step) - self.step, int(step)
        self.run_seconds += seconds
        self.chunk = int(np.clip(CHUNK_SECONDS * made / seconds, 1, 64 * made))
        self._note(jax.tree.map(lambda x: x[:logged], log), self._without_records(given, seconds))
        self._refresh()

    def checkpoints(self) -> dict[int, dict[str, np.ndarray]]:
        """All that each live run needs to go on exactly as it would have, by its index."""
        leaves, live = jax.tree.leaves(self.placement.get(self.runs)), self.live
        return {
            entrant.index: {"step": np.int64(self.step), "clock": np.array(self.clocks[place])}
            | {f"leaf_{number}": leaf[place] for number, leaf in enumerate(leaves)}
            | {f"history_{name}": values for name, values in entrant.history(final=False).items()}
            for place, entrant in enumerate(self.entrants)
            if entrant in live
        }

    def _resume(self, places: Sequence[Entrant]) -> bool:
        """Go on from the checkpoints, unless there are none or they are for other shapes."""
        self.clocks = np.zeros((self.width, 2))  # each run's passes and seconds so far
        fresh, structure = jax.tree.flatten(self.runs)
        saved = [entrant.saved or {} for entrant in places]
        names = [f"leaf_{number}" for number in range(len(fresh))]
        if not all(
            name in one and (one[name].shape, one[name].dtype) == (leaf.shape[1:], leaf.dtype)
            for one in saved
            for name, leaf in zip(names, fresh, strict=True)
        ):
            return False
        leaves = [np.stack([one[name] for one in saved]) for name in names]
        self.runs = self.placement.put(structure.unflatten(leaves), loop.RUN_SPEC)
        self.step, self.lead = int(saved[0]["step"]), 0.0
        self.clocks = np.stack([one["clock"] for one in saved])
        self.run_seconds = self.clocks[0, 1]
        for entrant, one in zip(self.entrants, saved, strict=False):
            history = {k.removeprefix("history_"): v for k, v in one.items() if "history_" in k}
            entrant.records, entrant.saved = [history], None
        return True

    def _note(self, log: Point, seconds: float) -> None:
        """Add a chunk's records. Its `seconds` are spread over them in proportion to passes."""
        passes = self.placement.get(self.runs.state.passes)
        if self.step:
            seconds, self.lead = seconds + self.lead, 0.0
        for place, entrant in enumerate(self.entrants):
            if entrant.code != Code.RUNNING:
                continue
            before = self.clocks[place].copy()
            after = (
                passes[place] * (self.step > 0),
                before[1] + seconds if self.width == 1 else np.nan,
            )
            self.clocks[place] = after
            entrant.seconds = after[1]
            record = {k: v[:, place] for k, v in log._asdict().items() if v is not None}
            record["seconds"] = np.interp(record["passes"], *zip(before, after, strict=True))
            if not self.form.record_theta:
                record.pop("theta", None)
            entrant.records.append(record)

    def _refresh(self) -> None:
        points, codes = self.placement.get((self.runs.point, self.runs.code))
        for place, entrant in enumerate(self.entrants):
            entrant.code = Code(codes[place])
            entrant.point = jax.tree.map(lambda x, place=place: x[place], points)

    def _without_records(self, given: tuple[Run, Clock, Deck | None], seconds: float) -> float:
        """A lone run's `seconds`, less the share that its longest chunk so far spent recording."""
        if self.width > 1 or loop.records_for_free(self.form, self.members.solver):
            return seconds
        runs, clock, deck = given
        made = self.step - int(self.placement.get(clock.step))
        if made > 2 * self.calibrated:
            never, pause = self.placement.put((np.int64(2**62), np.int64(self.step)))
            silent = clock._replace(pause=pause, budget=never, record_every=never)
            _, bare = self._call(loop.advance, runs, silent, deck)
            self.calibrated, self.training_share = made, min(1.0, bare / seconds)
        return seconds * self.training_share

    def _deck(self) -> Deck | None:
        if self.course.deal is None:
            return None
        seed, fold = self.course.deal
        rows = self.placement.training_rows(fold)
        return self.placement.put(Deck(rows, random_key(seed, "batches"), rows, np.int64(-1)))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        """The function's result and its running time. Compiling is timed apart."""
        arguments = (self.placement.rows, self.members, *arguments)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((x.shape, x.dtype, x.sharding) for x in leaves)
        began = perf_counter()
        program = _compile(function, self.form, structure, shapes)
        compiled = perf_counter()
        result = jax.block_until_ready(program(*arguments))
        self.compile_seconds += compiled - began
        return result, perf_counter() - compiled


@lru_cache(maxsize=128)
def _compile(function: Callable[..., Any], form: Form, structure: Any, shapes: Any) -> Any:
    leaves = [jax.ShapeDtypeStruct(shape, dtype, sharding=place) for shape, dtype, place in shapes]
    return jax.jit(partial(function, form)).lower(*structure.unflatten(leaves)).compile()


def random_key(seed: int, purpose: str) -> np.ndarray:
    """A JAX key for each use of a seed, made without touching a device."""
    return np.random.SeedSequence([seed, *purpose.encode()]).generate_state(2)


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
