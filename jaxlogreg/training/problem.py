"""One data set, and what each job on it needs: its start, its stopping rule and its `Fit`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogreg.model.collinearity import Collinear, find_collinear
from jaxlogreg.model.losses import logistic
from jaxlogreg.model.separation import Separation, find_separation
from jaxlogreg.schema import SettingError
from jaxlogreg.solvers.auto import Size
from jaxlogreg.solvers.names import cautions, make_solver, own_name
from jaxlogreg.training import outcome
from jaxlogreg.training.batch import Batch, Course
from jaxlogreg.training.devices import batch_bytes, describe
from jaxlogreg.training.entrant import Entrant, random_key
from jaxlogreg.training.examples import Examples
from jaxlogreg.training.loop import Code, Form, Member
from jaxlogreg.training.placement import Placement
from jaxlogreg.training.result import Fit, History, Status
from jaxlogreg.training.settings import Settings

SMALL = 50_000  # m x coefficients; here a linear program finds separation sooner than a fit does


class Job(NamedTuple):
    settings: Settings
    fold: int | None = None  # holds out the rows where `Examples.folds` equals it


class Problem:
    def __init__(self, examples: Examples, optimum: Callable[[Job], np.ndarray | None]) -> None:
        self.examples, self._optimum = examples, optimum
        self.rows, self.entries = examples.peers.sum(
            np.array([examples.X.shape[0], examples.X.size])
        )
        self._found: dict[Any, Any] = {}

    def check(self, job: Job) -> None:
        """Raise for a job that cannot run on this data, before anything compiles."""
        settings, shape = job.settings, self._shape(job.settings)
        if not shape[0]:
            raise ValueError("X has no columns, and there is no intercept")
        if settings.init is not None and np.shape(settings.init) != shape:
            raise SettingError(
                ("init",), f"should have shape {shape}, not {np.shape(settings.init)}"
            )
        if settings.optimizer == {"name": "gd"} and settings.loss is not logistic:
            problem = (
                "1/L is known only for the logistic loss; write {name: gd, learning_rate: 0.1}"
            )
            raise SettingError(("optimizer",), problem)
        make_solver(settings.optimizer, self._size(settings), l1=settings.l1 > 0)
        self.course(job)

    def course(self, job: Job) -> Course:
        settings = job.settings
        m = self._training_rows(job.fold)
        size = settings.batch_size if (settings.batch_size or m) < m else None
        per_epoch = -(-m // (size or m))
        where = (settings.dtype, settings.device, settings.shard, settings.intercept, bool(size))
        placement = self._once(where, lambda: Placement(self.examples, settings, bool(size)))
        return Course(
            placement=placement,
            form=Form(
                settings.loss, settings.intercept, size, settings.record_theta, 0, placement.mesh
            ),
            budget=settings.max_steps or (settings.epochs or 0) * per_epoch,
            record_every=settings.record_every or per_epoch,
            deal=(settings.seed, job.fold) if size else None,
        )

    def entrant(self, index: int, job: Job) -> Entrant:
        settings, number = job.settings, np.dtype(job.settings.dtype).type
        solver = make_solver(settings.optimizer, self._size(settings), l1=settings.l1 > 0)
        # A named optimizer on separated data runs on, however small its gradient gets.
        endless = settings.tol == 0 or (
            own_name(settings.optimizer) != "auto" and bool(self._separation(job))
        )
        trusted = solver.estimates_gap and settings.tol is None and self._is_exact(settings)
        member = Member(
            solver=solver,
            l2=number(settings.l2),
            l1=number(settings.l1),
            tol=-1.0 if endless or trusted else outcome.tolerance(settings),
            trusts_solver=trusted and not endless,
            may_stall=settings.tol != 0,
            fold=None if job.fold is None else np.int32(job.fold),
            shares=None if job.fold is None else self._shares(job).astype(number),
        )
        start = np.zeros(self._shape(settings)) if settings.init is None else settings.init
        return Entrant(index, member, np.asarray(start, number), random_key(settings.seed, "noise"))

    def widest(self, course: Course, entrant: Entrant) -> int:
        """How many runs like this one fit into the memory that a batch may use."""
        placement, theta = course.placement, entrant.theta
        rows = placement.rows_each * theta[0].size
        gathered = getattr(placement.rows.X, "columns", theta[:0]).size * theta[0].size
        numbers = 2 * gathered + entrant.member.solver.workspace(rows, theta.size)
        return max(1, batch_bytes(placement.devices) // (numbers * theta.itemsize))

    def step_seconds(self, course: Course) -> float:
        """Roughly what one more run adds to a step of a batch."""
        share = (course.form.batch_size or self.rows) / self.rows
        return 1e-9 * len(self.examples.classes) * share * (self.entries / 20 + 5 * self.rows)

    def fit(self, job: Job, entrant: Entrant, batch: Batch | None) -> Fit:
        """The `Fit` of a run that has left `batch`, or was interrupted before it joined one."""
        settings, point = job.settings, entrant.point
        history = (
            entrant.history()
            if batch
            else dict.fromkeys(list(History.__annotations__)[:5], np.zeros(0))
        )
        if batch is None:
            status, message = Status.INTERRUPTED, "Interrupted before this run's turn."
        elif entrant.code == Code.RUNNING and point.step < batch.course.budget:
            status, message = Status.INTERRUPTED, f"Interrupted at step {point.step:,}."
        else:
            status, message = self._verdict(job, entrant, history["cost"][0])
        held_out = batch and point.validation_cost is not None
        return Fit(
            theta=np.array(point.theta if batch else entrant.theta),
            cost=float(point.cost) if batch else np.nan,
            steps=int(point.step) if batch else 0,
            status=status,
            message=message,
            classes=self.examples.classes,
            settings=settings.describe(),
            history=History(**history),
            compile_seconds=batch.compile_seconds if batch else 0.0,
            run_seconds=float(batch.run_seconds) if batch and batch.width == 1 else np.nan,
            device=describe(self.course(job).placement.devices),
            columns=self.examples.columns,
            fold=job.fold if settings.folds else None,
            validation_cost=float(point.validation_cost) if held_out else None,
        )

    def _verdict(self, job: Job, entrant: Entrant, start: float) -> tuple[Status, str]:
        settings, point = job.settings, entrant.point
        status, message = outcome.verdict(entrant.code, point, start, settings)
        notes = cautions(
            settings.optimizer, matrix=point.theta.ndim == 2, batches=bool(settings.batch_size)
        )
        tight = entrant.code == Code.CONVERGED and entrant.member.trusts_solver
        if status != Status.DIVERGED and (
            found := self._separation(job, point.theta if tight else None)
        ):
            status, message = Status.SEPARATED, outcome.about_separation(found, self._names())
        if redundant := self._collinear(job):
            notes.append(outcome.about_collinearity(redundant, self._names()))
        return status, " ".join([message, *notes])

    def _separation(self, job: Job, optimum: np.ndarray | None = None) -> Separation | None:
        settings, examples = job.settings, self.examples
        if settings.l1 or settings.l2 or settings.loss is not logistic:
            return None

        def find() -> Separation | None:
            theta = optimum
            large = self.rows * self._size(settings).coefficients > SMALL
            if theta is None and large and (theta := self._optimum(job)) is None:
                return None
            return find_separation(
                examples.X,
                examples.targets,
                self._weights(job.fold),
                classes=len(examples.classes),
                intercept=settings.intercept,
                optimum=theta,
                peers=examples.peers,
            )

        return self._once(("separation", job.fold, settings.intercept), find)

    def _collinear(self, job: Job) -> Collinear | None:
        settings, X, peers = job.settings, self.examples.X, self.examples.peers
        if settings.l1 or settings.l2:
            return None
        return self._once(
            ("collinear", job.fold, settings.intercept),
            lambda: find_collinear(
                X, self._weights(job.fold), intercept=settings.intercept, peers=peers
            ),
        )

    def _weights(self, fold: int | None) -> np.ndarray | None:
        weights = self.examples.weights
        if fold is None:
            return weights
        return (self.examples.folds != fold) * (1.0 if weights is None else weights)

    def _shares(self, job: Job) -> np.ndarray:
        def find() -> np.ndarray:
            weights, held = self.course(job).placement.weights, self.examples.folds == job.fold
            shares = self.examples.peers.sum(np.array([weights[~held].sum(), weights[held].sum()]))
            if not shares.all():
                raise ValueError("all the training or all the held-out rows have weight zero")
            return shares

        return self._once(("shares", job.fold), find)

    def _training_rows(self, fold: int | None) -> int:
        if fold is None:
            return int(self.rows)
        folds, peers = self.examples.folds, self.examples.peers
        return self._once(("rows", fold), lambda: int(peers.sum(np.sum(folds != fold))))

    def _names(self) -> tuple[str, ...]:
        return self.examples.columns or tuple(f"x{j + 1}" for j in range(self.examples.X.shape[1]))

    def _shape(self, settings: Settings) -> tuple[int, ...]:
        k = len(self.examples.classes)
        return (self.examples.X.shape[1] + settings.intercept, *[k] * (k > 2))

    def _size(self, settings: Settings) -> Size:
        n, k = (*self._shape(settings), 1)[:2]
        return Size(int(self.rows), n * k, k, int(self.entries))

    @staticmethod
    def _is_exact(settings: Settings) -> bool:
        """Whether a solver's estimate of J - J* is sound."""
        return settings.loss is logistic and settings.dtype == "float64"

    def _once(self, key: Any, find: Callable[[], Any]) -> Any:
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]
