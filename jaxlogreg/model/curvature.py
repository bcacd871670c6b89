"""The Hessian of J in z-scored coordinates, from the loss's second derivative by autodiff."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogreg.model.host import Host
from jaxlogreg.model.matrices import gram, gram_rows
from jaxlogreg.model.objective import Objective

HOST_ROWS = 8_192  # for each call to the host, which takes a millisecond to reach


def row_curvatures(objective: Objective, z: Array) -> Array:
    """weight * d^2 loss / dz^2 for each row: `(m, k, k)`, with k = 1 for two classes."""
    units = jnp.eye(z[0].size, dtype=z.dtype)
    return jax.vmap(lambda unit: _curvature_along(objective, z, unit), out_axes=2)(units)


def row_bends(objective: Objective, z: Array) -> Array:
    """The rough size of each row's curvature, `(m,)`, at the price of one column of it."""
    signs = jnp.resize(jnp.array([1, -1], z.dtype), (z[0].size,))  # A softmax is flat along ones.
    return abs(_curvature_along(objective, z, signs)).mean(axis=1)


def _curvature_along(objective: Objective, z: Array, direction: Array) -> Array:
    """Each row's curvature times `direction`. Rows do not interact, so all can move at once."""
    gradient = jax.grad(lambda z: objective.weighted_loss(z, objective.weights))
    return jax.jvp(gradient, (z,), (jnp.zeros_like(z) + direction,))[1].reshape(len(z), -1)


def hessian(objective: Objective, theta: Array, z: Array, sample: Array | None = None) -> Array:
    """The Hessian at `theta`, whose logits are `z`: `(theta.size, theta.size)`.

    With `sample`, it is an unbiased estimate from about that many rows.
    """
    m, k = len(z), z[0].size
    X, on_host = objective.X, isinstance(objective.X, Host)
    block = min(m, HOST_ROWS if on_host else gram_rows(len(theta), k, objective.on_cpu))
    if sample is None:
        weights, chosen = objective.weights, None
    else:
        weights = _sampled_weights(objective, z, sample)
        chosen = jnp.cumsum(weights > 0, dtype=jnp.int32)
    count = m if chosen is None else chosen[-1]

    def add_block(index: Array, total: Array) -> Array:
        places = index * block + jnp.arange(block, dtype=jnp.int32)
        rows = jnp.minimum(places if chosen is None else chosen.searchsorted(places + 1), m - 1)
        share = jnp.where(places < count, weights[rows], 0)
        curvatures = row_curvatures(objective.subset(rows, share), z[rows])
        if isinstance(X, Host):
            return total + X.gram(rows, curvatures, objective.scaling)
        return total + gram(X.dense(rows), curvatures, objective.scaling)

    # Built from z, so that under a mesh each device's sum has the type of that device's rows.
    zeros = jnp.zeros_like(z, shape=(len(theta), k * theta.size)) + 0 * weights[0]
    total = objective.total(jax.lax.fori_loop(0, -(-count // block), add_block, zeros))
    return total.reshape(theta.size, -1) + jnp.diag(ridge_diagonal(objective, theta))


def ridge_diagonal(objective: Objective, theta: Array) -> Array:
    """The `l2` term's Hessian, which is diagonal: `(theta.size,)`."""
    scale = objective.scaling.like(theta).scale
    return (objective.l2 * objective.penalised(theta) / scale / scale).ravel()


def _sampled_weights(objective: Objective, z: Array, sample: Array) -> Array:
    """Keep each row with a chance that grows with its say in the Hessian, and reweigh it.

    A uniform sample would miss rare classes, rare columns, outliers and heavy weights. Here a row
    that matters enough is always kept.
    """
    bend = row_bends(objective, z)
    claims = (bend * objective.row_norms, bend, (objective.weights > 0).astype(z.dtype))
    share = sum(claim / (objective.total(claim.sum()) + 1e-30) for claim in claims) / len(claims)
    chance = jnp.minimum(1, sample * share).astype(z.dtype)
    # Multiples of the golden ratio spread evenly over [0, 1), whatever order the rows are in.
    draws = (jnp.arange(len(z), dtype=jnp.uint32) * jnp.uint32(0x9E3779B9)).astype(z.dtype) / 2**32
    return jnp.where(draws < chance, objective.weights / chance, 0)
