"""From jobs to fits: group runs of one structure into batches, and see each to its end."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from time import perf_counter
from typing import Any, Protocol

import jax
import numpy as np

from jaxlogreg.model.losses import logistic
from jaxlogreg.training.batch import Batch, Course
from jaxlogreg.training.devices import training_scope
from jaxlogreg.training.entrant import Entrant
from jaxlogreg.training.examples import Examples
from jaxlogreg.training.problem import Job, Problem
from jaxlogreg.training.result import Fit
from jaxlogreg.training.settings import Settings, resolve
from jaxlogreg.training.supervision import Supervisor

__all__ = ["Checkpoints", "Job", "reference_settings", "train"]

REPACK_SECONDS = 0.25  # Finished runs may waste about this long before a narrower batch compiles.


class Checkpoints(Protocol):
    """Where unfinished runs are kept, by their index among the jobs."""

    def load(self, index: int) -> dict[str, np.ndarray] | None: ...

    def save(self, index: int, arrays: dict[str, np.ndarray]) -> None: ...


def train(
    examples: Examples,
    jobs: Sequence[Job],
    *,
    checkpoints: Checkpoints | None = None,
    interrupted: bool = False,
) -> Generator[tuple[int, Fit], None, None]:
    """Each job's index and `Fit`, as it ends. After Ctrl-C the rest come at once, `interrupted`."""
    with Supervisor(len(jobs), examples.peers) as supervisor:
        supervisor.interrupted = interrupted
        ended = _Training(examples, jobs, checkpoints, supervisor).fits()
        while True:
            # The scope is left before each yield, so that it never leaks into the caller.
            with training_scope():
                result = next(ended, None)
            if result is None:
                return
            yield result


def reference_settings(settings: Settings) -> Settings | None:
    """The run whose cost is J*, if it converges. Only the logistic loss is known to have one."""
    if settings.loss is not logistic:
        return None
    return resolve(
        {key: getattr(settings, key) for key in ("l2", "l1", "intercept", "device", "shard")}
    )


class _Training:
    def __init__(
        self,
        examples: Examples,
        jobs: Sequence[Job],
        checkpoints: Checkpoints | None,
        supervisor: Supervisor,
    ) -> None:
        self.problem = Problem(examples, self._optimum)
        self.jobs, self.checkpoints, self.supervisor = jobs, checkpoints, supervisor
        self.done = 0

    def fits(self) -> Iterator[tuple[int, Fit]]:
        for job in self.jobs:
            self.problem.check(job)
        groups: dict[Any, list[Entrant]] = defaultdict(list)
        for index, job in enumerate(self.jobs):
            entrant = self.problem.entrant(index, job)
            entrant.saved = self.checkpoints.load(index) if self.checkpoints is not None else None
            step = int(entrant.saved["step"]) if entrant.saved else 0
            groups[self.problem.course(job), jax.tree.structure(entrant.member), step].append(
                entrant
            )
        for (course, *_), entrants in groups.items():
            batches = -(-len(entrants) // self.problem.widest(course, entrants[0]))
            width = -(-len(entrants) // batches)
            for first in range(0, len(entrants), width):
                for entrant, batch in self._race(course, entrants[first : first + width], width):
                    self.done += 1
                    job = self.jobs[entrant.index]
                    yield entrant.index, self.problem.fit(job, entrant, batch)

    def _race(
        self, course: Course, entrants: list[Entrant], width: int
    ) -> Iterator[tuple[Entrant, Batch | None]]:
        """Each entrant as it ends, with the batch that it was in."""
        if self.supervisor.interrupted:
            yield from ((entrant, None) for entrant in entrants)
            return
        batch = Batch(course, entrants, width)
        while True:
            live, ended = batch.live, set(entrants).difference(batch.live)
            yield from ((entrant, batch) for entrant in entrants if entrant in ended)
            if not (entrants := live):
                return
            steps, save = self.supervisor.decide(batch.chunk)
            if save:
                self._save(batch)
            if self.supervisor.interrupted:
                if batch.step > live[0].point.step:  # Minibatch steps since the last record count.
                    batch.advance(1, budget=batch.step + 1)
                yield from ((entrant, batch) for entrant in live)
                return
            batch = self._repacked(batch)
            if batch.width > 1:
                steps = min(steps, (1 << batch.step.bit_length()) - batch.step)
            try:
                batch.advance(steps)
            except KeyboardInterrupt:  # from a signal handler that is not ours
                self.supervisor.interrupt()
            done = self.done + len(live) * batch.step / course.budget
            self.supervisor.show(done, batch.step, min(entrant.point.cost for entrant in live))

    def _repacked(self, batch: Batch) -> Batch:
        """A narrower batch, once finished runs have cost more than making one does.

        This is decided at steps 1, 2, 4, ... and never by the clock, so results are repeatable.
        """
        live = batch.live
        width = 1 << (len(live) - 1).bit_length()
        wasted = batch.step * (batch.width - width) * self.problem.step_seconds(batch.course)
        if batch.step.bit_count() != 1 or 2 * width > batch.width or wasted < REPACK_SECONDS:
            return batch
        saved = batch.checkpoints()
        for entrant in live:
            entrant.saved = saved[entrant.index]
        narrower = Batch(batch.course, live, width)
        narrower.compile_seconds += batch.compile_seconds
        return narrower

    def _save(self, batch: Batch) -> None:
        began = perf_counter()
        if self.checkpoints is not None and batch.live[0].index >= 0:
            for index, arrays in batch.checkpoints().items():
                self.checkpoints.save(index, arrays)
        self.supervisor.saved(perf_counter() - began)

    def _optimum(self, job: Job) -> np.ndarray | None:
        """Where `auto` ends on a job's objective; None if it was interrupted."""
        settings = reference_settings(job.settings)
        assert settings
        job = Job(settings, job.fold)
        entrant = self.problem.entrant(-1, job)
        list(self._race(self.problem.course(job), [entrant], 1))
        return None if self.supervisor.interrupted else entrant.point.theta
