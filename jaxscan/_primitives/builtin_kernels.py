"""Calls the kernel of a built-in operator, on arrays of any type and rank."""

from __future__ import annotations

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscan._operation import Arrays, common_shape
from jaxscan._operators.base import Operator
from jaxscan._operators.extremum import extreme_values
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.launch import Launch
from jaxscan._runtime.units import Builtin, Unit
from jaxscan._tuning.dispatch import dispatch


def _kernel_type(operation: Operator) -> np.dtype:
    """Kernels compute in 32 or 64 bits, with indices as wide as the values."""
    indices = [] if operation.index_type is None else [operation.index_type]
    size = max(4, *(dtype.itemsize for dtype in (operation.accumulator, *indices)))
    kind = operation.accumulator.kind if jnp.issubdtype(operation.accumulator, jnp.inexact) else "i"
    return np.dtype(f"{kind}{size}")


def _storage_name(dtype: np.dtype) -> str:
    return dtype.name.replace("uint", "int")


def _merge_dimensions(backend: Backend, operation: Operator, operands: Arrays) -> Arrays:
    """Copies operands that have more dimensions than a kernel takes into [lines, steps] order."""
    shape = common_shape(operands.values())
    axes = [d + len(shape) for d in operation.axes]
    order = [d for d in range(len(shape)) if d not in axes] + axes
    lines = operation.line_shape(shape)

    def merge(x: Array) -> Array:
        full = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, lines))
        return full.transpose(order).reshape(math.prod(lines), -1)

    def split(name: str, x: Array) -> Array:
        extents = operation.result_shape(name, shape)
        return x.reshape([extents[d] for d in order]).transpose(np.argsort(order))

    results = call_kernel(backend, operation.replace(axes=(-1,)), jax.tree.map(merge, operands))
    return {name: split(name, x) for name, x in results.items()}


def call_kernel(backend: Backend, operation: Operator, operands: Arrays) -> Arrays:
    """Calls a kernel. XLA converts whatever types the kernel does not load or store itself."""
    shape = common_shape(operands.values())
    # Neighbouring dimensions count as one where every array treats them alike.
    kinds = [
        (d in operation.axes, *(x.shape[d] == 1 for x in operands.values()))
        for d in range(-len(shape), 0)
        if shape[d] != 1 or d == operation.axes[0]
    ]
    if len(list(itertools.groupby(kinds))) > backend.module.max_rank:
        return _merge_dimensions(backend, operation, operands)
    dtype = _kernel_type(operation)
    kernel = Builtin(operation.kernel_name, dtype.name)
    backend.load([Unit(kernel)])
    slots = {
        name: (slot, types) for slot, (name, types) in enumerate(backend.module.slots(*kernel))
    }
    widened = dtype.kind == "i" and dtype.name != _storage_name(operation.accumulator)
    # The identity of an extremum in a wider type must become this type's, not wrap around.
    stores_identity = not operation.reduces and not operation.is_arithmetic
    clipped = ("out", "final") if widened and stores_identity else ()

    def storage(name: str, wanted: np.dtype) -> np.dtype:
        types = slots[name][1]
        return (
            wanted if _storage_name(wanted) in types and name not in clipped else np.dtype(types[0])
        )

    inputs = {name: x.astype(storage(name, x.dtype)) for name, x in operands.items()}
    outputs = {
        name: jax.ShapeDtypeStruct(operation.result_shape(name, shape), storage(name, wanted))
        for name, wanted in operation.results
    }
    arrays: dict[str, Array | jax.ShapeDtypeStruct] = {**inputs, **outputs}
    specs = {slots[name][0]: (_storage_name(x.dtype), x.shape) for name, x in arrays.items()}
    is_unsigned = (operation.accumulator.kind == "u" and not widened) or (
        dtype.kind == "i" and operation.magnitude
    )
    options = operation.replace(is_unsigned=is_unsigned)
    launch = Launch(
        operation.title, backend, kernel, specs, operation.axes, list(outputs.values()), options
    )
    made = dispatch(launch, operation.schedule, list(inputs.values()))
    results = dict(zip(outputs, made, strict=True))
    for name in results.keys() & clipped:
        low, high = (np.asarray(bound, dtype) for bound in extreme_values(operation.accumulator))
        results[name] = jnp.clip(results[name], low, high)
    return operation.conform(results, shape)
