"""Compiles a loop's kernels, hands them their arrays, and finishes the sums that they defer."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxscan._compiler.errors import SlowerThanXla
from jaxscan._compiler.loop.choice import Compiled, compile_loop
from jaxscan._compiler.loop.layout import Buffer
from jaxscan._compiler.scalar import keys
from jaxscan._compiler.tensor.analysis import Analysis
from jaxscan._compiler.tensor.batch_axes import Axes, MeshAxis
from jaxscan._compiler.tensor.step import Loop
from jaxscan._primitives.loop.core import Arrays
from jaxscan._runtime import loops, notes
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.units import Unit
from jaxscan._sharding import explicit
from jaxscan._sharding.varying import make_varying, varying_axes
from jaxscan._tuning import loop_schedule


def run(backend: Backend, loop: Loop, values: Sequence[Array]) -> list[Array]:
    """Raises Unsupported, or IllegalSchedule."""
    avals = loop.result_avals()
    mesh = explicit.mesh_of([*values, *avals])
    if mesh is None:
        return _run(backend, loop, *values)
    # The axes that are in the arrays' types go to XLA's partitioner, like any others.
    devices = backend.devices * explicit.count(mesh, mesh.explicit_axes)
    automatic = jax.sharding.auto_axes(
        functools.partial(_run, dataclasses.replace(backend, devices=devices), loop),
        axes=mesh.explicit_axes,
        out_sharding=[explicit.partition(explicit.spec_of(x)) for x in avals],
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return automatic(*values)


def prepare(backend: Backend, loops: Sequence[Loop]) -> None:
    """Builds the kernels of some loops, all at once. Raises Unsupported."""
    backend.load([Unit(x.source) for loop in loops for x in _compile(backend, loop)])


def _compile(backend: Backend, loop: Loop) -> list[Compiled]:
    tuning = loop_schedule.apply(loop, backend.platform)
    return compile_loop(loop.step, loop, tuning, backend.devices > 1)


def _run(backend: Backend, loop: Loop, *values: Array) -> list[Array]:
    compiled = _compile(backend, loop)
    # A patched program must not become slower, so there a possible gather rules the kernel out.
    if notes.site.value and backend.devices > 1 and any(x.plan.summed_in_boxes for x in compiled):
        raise SlowerThanXla("XLA might gather a sharded axis that the kernel sums over")
    kernels = backend.load([Unit(x.source) for x in compiled])
    varying = varying_axes(values)
    operands: Arrays = dict(zip(loop.operands, values, strict=True))
    avals = dict(zip(loop.results, loop.result_avals(), strict=True))
    threads = (loop.schedule and loop.schedule.threads) or 0
    results: Arrays = {}
    for kernel, (analysis, program, plan, source) in zip(kernels, compiled, strict=True):
        given = [x for x in plan.buffers if not x.is_result]
        inputs = [make_varying(_operand(analysis, operands, x), varying) for x in given]
        outputs = loops.call(backend, kernel, plan, source, loop.length, threads, inputs)
        entry = loop_schedule.describe(loop, program, plan, source, backend.platform)
        for buffer, x in zip(plan.buffers[len(given) :], notes.attach(outputs, entry), strict=True):
            summed = program.arrays[buffer.name].summed
            results[buffer.name] = _result(x, buffer, summed, avals[buffer.name])
    return [results[name] for name in loop.results]


def _operand(analysis: Analysis, operands: Arrays, buffer: Buffer) -> Array:
    role, number = buffer.name
    if role == "table":
        table = np.asarray(analysis.arguments[buffer.name].known, buffer.dtype)
        x = jnp.asarray(table[..., None].view("u4") if buffer.dtype == keys.KEY else table)
    elif role == "first":
        x = jnp.arange(math.prod(buffer.shape)) == 0
        for name in _mesh_axes(analysis.masks[number]):
            x &= lax.axis_index(name) == 0
    else:
        x = operands[buffer.name]
        x = jax.random.key_data(x) if buffer.dtype == keys.KEY else jnp.asarray(x)
    return x.reshape(buffer.stored.shape)


def _result(x: Array, buffer: Buffer, summed: Axes, aval: ShapedArray) -> Array:
    if buffer.dtype == keys.KEY:
        return keys.wrap(x.reshape(*aval.shape, 2))
    x = x.sum(range(len(buffer.extra))) if buffer.extra else x
    if names := _mesh_axes(summed):
        x = lax.psum(x, names)
    return x.reshape(aval.shape).astype(aval.dtype)


def _mesh_axes(axes: Axes) -> tuple[str, ...]:
    return tuple(sorted((x.name for x in axes if isinstance(x, MeshAxis)), key=str))  # type: ignore[misc]
