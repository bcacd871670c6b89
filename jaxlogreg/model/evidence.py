"""Three accounts of one gradient (autodiff, a formula, central differences) at telling points.

The cost is a black box in unknown units, so every step size and tolerance is measured from it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

POINTS = ("theta", "zero", "random", "-random", "saturated", "-saturated")
THETA, ZERO, RANDOM, MIRRORED, SATURATED, MIRRORED_SATURATED = range(len(POINTS))
MAX_REFEREED = 32  # coordinates, since each costs 84 evaluations
STEPS = 20.0 ** -np.arange(2, 9)  # as shares of a coordinate's natural size
EPSILON = np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each array is `(points, coordinates)`, with theta flattened."""

    points: np.ndarray
    autodiff: np.ndarray
    formula: np.ndarray  # autodiff again, where there is no formula
    tolerance: np.ndarray  # between those two
    differences: np.ndarray  # NaN where they were not taken
    doubt: np.ndarray  # how far the true slope may be from `differences`
    kinked: np.ndarray  # there, any slope between the left and the right one is right

    def refuted(self, gradient: np.ndarray) -> np.ndarray:
        beyond = abs(gradient - self.differences) > self.doubt + self.tolerance
        return beyond | ~np.isfinite(gradient)

    @cached_property
    def disputed(self) -> np.ndarray:
        """Where autodiff and the formula disagree."""
        return ~(abs(self.formula - self.autodiff) <= self.tolerance) & ~self.kinked

    @cached_property
    def wrong(self) -> np.ndarray:
        return self.disputed | self.refuted(self.autodiff) | self.refuted(self.formula)

    def errors(self, against_differences: bool) -> np.ndarray:
        """The disagreement over max(1, |autodiff|), and infinity for a gradient that is NaN."""
        apart = np.where(self.kinked, 0, abs(self.formula - self.autodiff))
        off = np.maximum(*(abs(g - self.differences) for g in (self.autodiff, self.formula)))
        counts = np.isfinite(self.differences) & (self.wrong | against_differences & ~self.kinked)
        errors = np.maximum(apart, np.where(counts, off, 0)) / np.maximum(abs(self.autodiff), 1)
        return np.where(np.isnan(errors), np.inf, errors)


def collect(
    evaluate: ValueAndGradient,
    formula: Callable[[np.ndarray], np.ndarray] | None,
    theta: np.ndarray,
) -> Evidence:
    """Both functions take a flat theta."""
    rng = np.random.default_rng(0)
    units = _natural_sizes(evaluate, theta.size, rng)
    ray = units * rng.choice([-1, 1], theta.size) * rng.uniform(0.5, 1.5, theta.size)
    near, far = _near_and_far(evaluate, ray)
    points = np.array([theta, np.zeros_like(theta), near, -near, far, -far])
    autodiff = np.array([evaluate(point)[1] for point in points])
    claimed = autodiff if formula is None else np.array([formula(point) for point in points])

    # A gradient is a sum whose terms cancel at an optimum, so its size is taken from elsewhere.
    size = np.maximum(_finite(autodiff), _finite(autodiff[ZERO:SATURATED]).max(axis=0))
    nudges = 1 + 1e-13 * rng.normal(size=(3, theta.size))
    nudged = np.array([[evaluate(point * nudge)[1] for point in points] for nudge in nudges])
    rounding = _finite(nudged - autodiff).max(axis=0)
    tolerance = np.clip(1e-6, 1e-12 * size, 1e-7 * size) + rounding + 1e-15

    differences, doubt, kinked = np.full((3, *points.shape), np.nan)
    for at, point in enumerate(points):
        excess = np.nan_to_num(abs(claimed[at] - autodiff[at]) / tolerance[at], nan=np.inf)
        for j in _refereed(excess > 1):
            slope = _slope(evaluate, point, j, units[j], spread=abs(point) @ size[at])
            differences[at, j], doubt[at, j], kinked[at, j] = slope
    # Disputes at zero that nobody refereed are kinks too, if all the refereed ones were.
    disputed = (abs(claimed - autodiff) > tolerance) & (points == 0)
    only_kinks = ~(disputed & (kinked == 0)).any(axis=1, keepdims=True)
    kinked = (kinked == 1) | (disputed & only_kinks)
    return Evidence(points, autodiff, claimed, tolerance, differences, doubt, kinked)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), abs(values), 0)


def _natural_sizes(evaluate: ValueAndGradient, count: int, rng: np.random.Generator) -> np.ndarray:
    """How far each coordinate must move to change the cost by about its own size."""
    value, slopes = evaluate(np.zeros(count))
    probes = [evaluate(probe)[1] for probe in rng.normal(size=(8, count))]
    slopes = _finite(np.array([slopes, *probes])).max(axis=0)
    return np.where(slopes > 1e-100, (_finite(np.array(value)) or 1) / slopes, 1)


def _near_and_far(evaluate: ValueAndGradient, ray: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points of `ray` with logits of about 1, and of thousands unless the cost explodes first."""
    start = evaluate(np.zeros_like(ray))[0]

    def change(point: np.ndarray) -> float:
        return max(abs(evaluate(side)[0] - start) for side in (point, -point)) / (abs(start) or 1)

    near = next((t * ray for t in 2.0 ** np.arange(-24, 12) if change(t * ray) > 0.2), ray)
    far = next((t * near for t in 2.0 ** np.arange(1, 12) if 1e9 < change(t * near) < np.inf), None)
    return near, 4096 * near if far is None else far


def _refereed(disputed: np.ndarray) -> np.ndarray:
    """All coordinates if they are few; otherwise an even spread, and some disputed ones."""
    spread = np.linspace(0, len(disputed) - 1, MAX_REFEREED).round().astype(int)
    return np.union1d(spread, np.flatnonzero(disputed)[: MAX_REFEREED // 4])


def _slope(
    evaluate: ValueAndGradient, point: np.ndarray, j: int, unit: float, spread: float
) -> tuple[float, float, bool]:
    """The central difference in coordinate j at its best step, its doubt, and whether J kinks.

    The slope lies between the backward and the forward difference. Their gap shrinks with the
    step until rounding takes over, unless there is a kink. `spread` is sum |theta * gradient|.
    """
    steps = (point[j] + unit * STEPS) - point[j]  # as floats can hold them
    moves = np.outer(steps, np.arange(len(point)) == j)
    middle = evaluate(point)[0]
    forward = np.array([evaluate(point + move)[0] - middle for move in moves]) / steps
    backward = np.array([middle - evaluate(point - move)[0] for move in moves]) / steps
    central, gap = (forward + backward) / 2, abs(forward - backward) / 2
    rounding = 16 * EPSILON * (abs(middle) + spread) / steps
    drift = np.append(abs(np.diff(central)), np.inf)  # which shows what an inflection hides
    doubt = np.nan_to_num(gap + 2 * drift + rounding, nan=np.inf, posinf=np.inf)
    best = doubt.argmin()
    return central[best], doubt[best], gap[best] > 1_000 * rounding[best]
