"""Scans in JAX alone, and the VJP that is timed with a scan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.combines import MODELS

CHUNK = 32  # A checkpointed scan's length must be a multiple of this.

unrolled_scan = functools.partial(lax.scan, unroll=4)


def checkpointed_scan(
    step: Callable[..., Any], state: Any, steps: Any, length: int | None = None
) -> Any:
    """A `lax.scan` whose gradient keeps one state for each chunk, and computes the others again."""
    chunks = jax.tree.map(lambda x: x.reshape(-1, CHUNK, *x.shape[1:]), steps)
    one_chunk = jax.checkpoint(functools.partial(lax.scan, step, length=CHUNK))
    state, out = lax.scan(one_chunk, state, chunks, length and length // CHUNK)
    return state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), out)


def loop(
    update: Callable[..., Array], axis: int, *operands: Array, start: float, scan: Any = lax.scan
) -> Array:
    steps = [jnp.moveaxis(x, axis, 0) for x in operands]
    _, out = scan(lambda h, x: (update(h, *x),) * 2, jnp.full_like(steps[0][0], start), steps)
    return jnp.moveaxis(out, 0, axis)


def recurrence_by_tree(a: Array, b: Array, axis: int) -> Array:
    return lax.associative_scan(MODELS["complex diagonal"].combine, (a, b), axis=axis)[1]


def recurrence_by_loop(a: Array, b: Array, axis: int, scan: Any = lax.scan) -> Array:
    return loop(lambda h, a, b: a * h + b, axis, a, b, start=0, scan=scan)


def cumsum_by_matrix(x: Array, axis: int) -> Array:
    """A product with a triangle of ones, which suits short lines."""
    triangle = jnp.triu(jnp.ones((x.shape[axis],) * 2, x.dtype))
    return jnp.moveaxis(jnp.tensordot(x, triangle, (axis, 0), precision="highest"), -1, axis)


def with_vjp(function: Callable[..., Any]) -> Callable[..., Any]:
    """The new function's last operand is the cotangent."""

    def both(*operands: Array) -> Any:
        out, pullback = jax.vjp(function, *operands[:-1])
        return out, pullback(operands[-1])

    return both
