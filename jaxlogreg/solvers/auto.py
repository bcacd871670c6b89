"""`auto`: the fastest reliable solver for a problem of this size."""

from typing import NamedTuple

from jaxlogreg.solvers.base import Solver
from jaxlogreg.solvers.fista import Fista
from jaxlogreg.solvers.newton import PROMISED_GAP, Newton
from jaxlogreg.solvers.proximal_newton import ProximalNewton

MAX_HESSIAN = 2_500  # coefficients; a Hessian of this size takes 50 MB
MAX_L1_HESSIAN = 700  # The active-set method factors its Hessian many times a step.
# Rows in a sample, for each coefficient. A rough sample improves less by being drawn again than by
# L-BFGS's corrections, so it is kept for some steps.
LEAST_SAMPLE, ROUGH_SAMPLE, ROUGH_PERIOD = 45, 100, 4
LARGE = 2_000_000  # m x coefficients; below it, steps are too cheap to be worth saving


class Size(NamedTuple):
    rows: int
    coefficients: int  # theta.size
    logits: int  # for each row: 1, or k
    entries: int  # stored in X

    def sparsity(self) -> float:
        """Cells of X for each one stored, up to a thousand."""
        cells = self.rows * self.coefficients / self.logits
        return min(max(cells / (self.entries + self.rows), 1), 1_000)

    def pass_time(self) -> float:
        """Rough nanoseconds on a CPU. Only ratios of these times are used."""
        return 2e5 + self.entries * (1 + self.logits / 8) + 30 * self.rows * self.logits

    def hessian_time(self, rows: int) -> float:
        p = self.coefficients
        return rows * (p * p / 15 + 3 * p) + p**3 / 30


def choose(size: Size, *, l1: bool, exact: bool = False) -> Solver:
    """An `exact` solver goes on past the promised gap, however large the problem."""
    if l1:
        return ProximalNewton() if size.coefficients <= MAX_L1_HESSIAN else Fista()
    gap = PROMISED_GAP if size.rows * size.coefficients > LARGE and not exact else Newton.gap
    if size.coefficients > MAX_HESSIAN:
        return Newton(first=None, period=0, gap=gap, sparsity=size.sparsity())
    affordable = int(size.rows * size.pass_time() / 2 / size.hessian_time(size.rows))
    sample = max(affordable, LEAST_SAMPLE * size.coefficients)
    sampled = 2 * sample < size.rows
    period = max(1, int(size.hessian_time(sample if sampled else size.rows) / size.pass_time()))
    if sampled and sample < ROUGH_SAMPLE * size.coefficients:
        period = max(period, ROUGH_PERIOD)
    return Newton(
        # A dear Hessian waits until L-BFGS has had as long, and is often never needed.
        first=0 if period < 10 else period,
        period=period,
        sample=sample if sampled else None,
        rows=size.rows,
        gap=gap,
        sparsity=size.sparsity(),
    )
