"""Runs the loop primitive: on generated kernels, or else as `lax.scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.tensor.step import Loop, Name
from jaxscan._jax_compat import lax_scan
from jaxscan._primitives.base import fall_back, run_compiled
from jaxscan._primitives.loop import kernels
from jaxscan._primitives.loop.core import Arrays, loop_p
from jaxscan._primitives.loop.derivatives import as_forward_loops
from jaxscan._primitives.loop.selection import select
from jaxscan._runtime import notes
from jaxscan._runtime.backends import Backend


def scan(whole: Loop, arrays: Arrays, wanted: Collection[Name]) -> Arrays:
    """Is like `bind`, for a forward loop in plain JAX."""
    if not wanted:
        return {}
    loop, operands, names = select(whole.replace(saved=()), wanted)
    step = loop.step
    parameters, initial, xs = step.split([arrays[name] for name in operands])

    def body(carries: list[Array], x: list[Array]) -> Any:
        results = step(*parameters, *carries, *x)
        return results[: step.carries], (results[step.carries :], [carries[i] for i in loop.kept])

    xs = [jnp.moveaxis(x, d, 0) for x, d in zip(xs, loop.x_axes, strict=True)]
    finals, (ys, histories) = lax_scan(body, initial, xs, loop.length, loop.reverse, loop.unroll)
    results = [
        *(finals[i] for i in loop.finals),
        *(jnp.moveaxis(y, 0, d) for y, d in zip(ys, loop.y_axes, strict=True)),
        *(x[:: -loop.chunk if loop.reverse else loop.chunk] for x in histories),
    ]
    return dict(zip(names, results, strict=True))


def in_plain_jax(*values: Array, loop: Loop) -> list[Array]:
    operands = dict(zip(loop.operands, values, strict=True))
    if loop.is_backward:
        results = as_forward_loops(loop, operands, scan)
    else:
        results = scan(loop, operands, loop.results)
    return [results[name] for name in loop.results]


def _lowered(backend: Backend | str | None, *values: Array, loop: Loop) -> list[Array]:
    plain = functools.partial(in_plain_jax, *values, loop=loop)
    if any(0 in jnp.shape(x) for x in values):  # vmap has added an axis with nothing along it.
        return plain()
    if loop.is_wanted and not loop.is_wanted(backend):  # XLA will drop it, so it needs no kernel.
        return plain()
    if not isinstance(backend, Backend):
        return notes.fall_back(plain, loop.title, backend)
    try:
        return kernels.run(backend, loop, values)
    except Unsupported as error:
        return fall_back(plain, loop.title, error)


@functools.lru_cache(64)
def _jitted(loop: Loop) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(loop_p.bind, loop=loop))


def _eager(*values: Array, loop: Loop) -> list[Array]:
    return run_compiled("scan", lambda: _jitted(loop)(*values))


loop_p.def_evaluation(
    abstract=lambda *_, loop: (loop.result_avals(), loop.step.jaxpr.effects),
    eager=_eager,
    lowered=_lowered,
    plain=in_plain_jax,
)
