"""X left where it is, in NumPy or SciPy, and multiplied there on every core.

On a CPU, copying a large X into JAX costs several passes, and SciPy's sparse products are several
times as fast as XLA's. Only the products leave JAX: autodiff still differentiates the loss.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from scipy import sparse

from jaxlogreg.model.matrices import Dense, gram, gram_rows, static
from jaxlogreg.model.scaling import Scaling

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ENTRIES_PER_THREAD = 500_000  # With fewer, waking a thread takes longer than its work.

_handles = itertools.count()
_in_use: WeakValueDictionary[int, "RowBlocks"] = WeakValueDictionary()


class RowBlocks:
    """A NumPy or SciPy matrix, cut into a block of rows for each thread."""

    def __init__(self, X: Any) -> None:
        threads = int(np.clip(X.size // ENTRIES_PER_THREAD, 1, min(CORES, X.shape[0])))
        edges = np.linspace(0, X.shape[0], threads + 1).astype(int)
        self.X, self.spans = X, list(itertools.starmap(slice, itertools.pairwise(edges)))
        self._pool = ThreadPoolExecutor(CORES)
        self.blocks = [X] if threads == 1 else [X[span] for span in self.spans]
        self.handle = next(_handles)
        _in_use[self.handle] = self

    def map(self, work: Callable[[Any, slice], Any]) -> list[Any]:
        """`work(block, its rows)` for each block, the first on this thread."""
        first, *others = zip(self.blocks, self.spans, strict=True)
        futures = [self._pool.submit(work, *other) for other in others]
        return [work(*first), *(future.result() for future in futures)]

    def times(self, v: np.ndarray) -> np.ndarray:
        if not v.any():  # Most runs start from zero.
            return np.zeros((self.X.shape[0], *v.shape[1:]), v.dtype)
        return np.concatenate(self.map(lambda block, _: block @ v))

    def transposed_times(self, r: np.ndarray) -> np.ndarray:
        return sum(self.map(lambda block, span: _transposed_times(block, r[span])))  # type: ignore[return-value]

    def dense(self, rows: np.ndarray) -> np.ndarray:
        return self.X[rows].toarray() if sparse.issparse(self.X) else self.X[rows]

    def gram(self, rows: np.ndarray, curvatures: np.ndarray, scaling: Scaling) -> np.ndarray:
        p, k = len(scaling.center), curvatures.shape[1]
        places, size = np.flatnonzero(curvatures.any(axis=(1, 2))), gram_rows(p, k, on_cpu=True)

        def add_up(share: np.ndarray) -> Any:
            pieces = (share[start : start + size] for start in range(0, len(share), size))
            return sum(gram(self.dense(rows[at]), curvatures[at], scaling) for at in pieces)

        return sum(self._pool.map(add_up, np.array_split(places, CORES)), np.zeros((p, k * p * k)))


def _transposed_times(block: Any, r: np.ndarray) -> np.ndarray:
    # For so small a result `@` keeps the interpreter's lock, and `dot` copies a strided block.
    contiguous = isinstance(block, np.ndarray) and block.flags.c_contiguous
    return np.dot(block.T, r) if contiguous else block.T @ r


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Host:
    """The `RowBlocks` with this `handle`, which is traced, so other data reuses the program."""

    handle: Array
    shape: tuple[int, int] = static()
    dtype: str = static()

    def times(self, v: Array) -> Array:
        return _product.bind(v, self.handle, shape=self.shape, transposed=False)

    def take(self, rows: Array) -> Dense:
        return Dense(self.dense(rows))

    def dense(self, rows: Array) -> Array:
        shape = (len(rows), self.shape[1])
        return _call(RowBlocks.dense, self.handle, [rows], shape, self.dtype)

    def gram(self, rows: Array, curvatures: Array, scaling: Scaling) -> Array:
        """`gram(X[rows], curvatures, scaling)`, without bringing the rows into JAX."""
        p, k = len(scaling.center), curvatures.shape[1]
        arguments = [rows, curvatures, scaling]
        return _call(RowBlocks.gram, self.handle, arguments, (p, k * p * k), self.dtype)


def _call(method: Callable[..., Any], handle: Array, arguments: Any, shape: Any, dtype: Any) -> Any:
    """`method(blocks, *arguments)` from inside a compiled program.

    Values cross as 32-bit words: the callback's thread is outside our float64 scope, where JAX
    would round them to float32.
    """

    def on_host(handle: Any, words: Any) -> np.ndarray:
        values = jax.tree.map(
            lambda w, x: np.asarray(w).view(x.dtype).reshape(x.shape), words, given
        )
        result = np.ascontiguousarray(method(_in_use[int(handle)], *values), dtype)
        return result.view(np.uint32).reshape(returned.shape)

    as_words = partial(jax.lax.bitcast_convert_type, new_dtype=jnp.uint32)
    given, words = jax.tree.map(jax.typeof, arguments), jax.tree.map(as_words, arguments)
    returned = jax.eval_shape(as_words, jax.ShapeDtypeStruct(shape, dtype))
    words = jax.pure_callback(on_host, returned, handle, words, vmap_method="sequential")
    return jax.lax.bitcast_convert_type(words, dtype)


# A linear primitive whose transpose is the other product, so that every derivative exists.
_product = Primitive("host_product")


@_product.def_abstract_eval
def _result(v: Any, handle: Any, *, shape: tuple[int, int], transposed: bool) -> ShapedArray:
    return ShapedArray((shape[transposed], *v.shape[1:]), v.dtype)


def _multiply(v: Array, handle: Array, *, shape: tuple[int, int], transposed: bool) -> Array:
    method = RowBlocks.transposed_times if transposed else RowBlocks.times
    columns = v.reshape(len(v), -1) if v.size > len(v) else v.ravel()
    product = _call(method, handle, [columns], (shape[transposed], *columns.shape[1:]), v.dtype)
    return product.reshape(-1, *v.shape[1:])


def _transpose(r: Array, v: Any, handle: Array, *, shape: Any, transposed: bool) -> list[Any]:
    r = ad.instantiate_zeros(r)
    return [_product.bind(r, handle, shape=shape, transposed=not transposed), None]


def _batch(arguments: Any, axes: Any, **options: Any) -> tuple[Array, int | None]:
    """The members of a grid become more columns of one product."""
    v, handle = arguments
    handle = handle.ravel()[0]  # A branch batches all that it uses, but X is the same for all.
    if axes[0] is None:
        return _product.bind(v, handle, **options), None
    return _product.bind(jnp.moveaxis(v, axes[0], -1), handle, **options), v.ndim - 1


mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.defjvp(_product, lambda dv, _, handle, **options: _product.bind(dv, handle, **options), None)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
