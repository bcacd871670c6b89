"""Compiling the loop ahead of time, so that compiling and running are timed apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

import jax

from jaxlogreg.training.loop import Form


@dataclass
class Program:
    call: Callable[..., Any]
    step_seconds: float = float("inf")  # when it last ran

    def timed(self, *arguments: Any) -> tuple[Any, float]:
        began = perf_counter()
        return jax.block_until_ready(self.call(*arguments)), perf_counter() - began


def compiled(function: Callable[..., Any], form: Form, *arguments: Any) -> tuple[Program, float]:
    """The program for arguments of these shapes and devices, and the seconds it took to get."""
    began = perf_counter()
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((x.shape, x.dtype, x.sharding) for x in leaves)
    return _compile(function, form, structure, shapes), perf_counter() - began


@lru_cache(maxsize=128)
def _compile(function: Callable[..., Any], form: Form, structure: Any, shapes: Any) -> Program:
    leaves = [jax.ShapeDtypeStruct(shape, dtype, sharding=place) for shape, dtype, place in shapes]
    return Program(jax.jit(partial(function, form)).lower(*structure.unflatten(leaves)).compile())
