"""Telling whether the user's functions still compute what they did when the loop was compiled.

JAX knows a function by its identity, but a global or an attribute that it reads may have changed
since. So each call traces them afresh, and a program is reused only for the same trace.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogreg.model.losses import LOSSES, Loss
from jaxlogreg.solvers.base import Solver
from jaxlogreg.solvers.optax_solver import Optax, trial_step
from jaxlogreg.solvers.recipes import is_ready_made


@dataclass(frozen=True)
class _StampedLoss:
    function: Loss = field(compare=False)  # which need not be hashable
    identity: int
    trace: str

    def __call__(self, z: Array, y: Array) -> Array:
        return self.function(z, y)


def stamped_loss(loss: Loss, rows: int, classes: int, dtype: str) -> Loss:
    """`loss`, equal to an earlier one only while its value and its derivative are traced alike."""
    if loss in LOSSES.values():
        return loss
    z = jax.ShapeDtypeStruct((rows, classes) if classes > 2 else (rows,), dtype)
    y = jax.ShapeDtypeStruct((rows,), "int32" if classes > 2 else dtype)

    def with_derivative(z: Array, y: Array) -> Any:
        losses, pull_back = jax.vjp(lambda z: jnp.asarray(loss(z, y), dtype), z)
        return losses, pull_back(losses)

    return _StampedLoss(loss, id(loss), _trace(with_derivative, z, y))


def stamped_solver(solver: Solver, once: Callable[[Any, Callable[[], str]], str]) -> Solver:
    """The same for an optimizer with the user's parts. `once` shares a trace within a grid."""
    if isinstance(solver, Optax) and any(callable(x) or is_ready_made(x) for x in solver.leaves):
        trace = once(jax.tree.structure(solver), lambda: _trace(trial_step, solver))
        return replace(solver, trace=trace)
    return solver


def _trace(function: Callable[..., Any], *arguments: Any) -> str:
    """A digest of the operations and constants in `function`."""
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)  # new, so never cached
    digest = hashlib.sha256(str(traced).encode())
    for constant in traced.consts:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()
