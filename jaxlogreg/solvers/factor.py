"""Cholesky factors of Hessians that may be singular, or not even positive."""

import jax
import jax.numpy as jnp
from jax import Array


def positive_definite(hessian: Array, ridge: Array) -> tuple[Array, Array]:
    """`hessian`, with as little added to its diagonal as lets it be factored, and that factor.

    `ridge` is the penalty's part of the diagonal.
    """
    # An entry that is 0, as a constant column's is, gets a share of a typical one.
    typical = jnp.minimum(abs(jnp.diag(hessian) - ridge), 1).mean()
    floor = jnp.maximum(typical, jnp.finfo(hessian.dtype).eps ** 2)
    diagonal = jnp.diag(abs(jnp.diag(hessian)) + floor)

    def try_more(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shift = carry[0] * 10
        return shift, jax.lax.linalg.cholesky(hessian + shift * diagonal, symmetrize_input=False)

    start = (5 * jnp.finfo(hessian.dtype).eps * jnp.ones_like(floor), hessian * jnp.nan)
    shift, factor = jax.lax.while_loop(
        lambda carry: jnp.isnan(carry[1][-1, -1]) & (carry[0] < 1e4), try_more, start
    )
    return hessian + shift * diagonal, factor
