"""Turns a public call into an operation on operands of one rank, and converts its results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscan._api import arguments, types
from jaxscan._operation import LINE_RESULTS, Arrays, Engine, Shape
from jaxscan._operators.base import Operator
from jaxscan._operators.extremum import extreme_values
from jaxscan._reference import builtin as plain_jax
from jaxscan._sharding import explicit
from jaxscan._sharding.builtin import share_final
from jaxscan._sharding.shards import Shards
from jaxscan._sharding.steps import segment_starts


def check_scan(
    function: str, operator: type[Operator], minimum: bool = False, dtype: Any = None, **given: Any
) -> Callable[[Engine], Any]:
    """`given` has the other arguments of the public function, by name."""
    options = SimpleNamespace(**given)
    inputs = {name: arguments.array(function, name, given[name]) for name in operator.operands}
    shape = arguments.broadcast(function, inputs)
    axis = arguments.scan_axis(function, options.axis, shape)
    flatten, whole = axis is None, shape
    if axis is None:
        shape, axis = (math.prod(shape),), -1
    line_shape = shape[:axis] + shape[axis:][1:]

    dtype = types.result_type(function, operator, jnp.result_type(*inputs.values()), dtype)
    results = {"out": dtype}
    if arguments.flag(function, "return_final", options.return_final):
        results["final"] = operator.final_type(dtype)
    scan = operator(
        axes=(axis,),
        accumulator=operator.accumulator_type(dtype),
        results=tuple(results.items()),
        reverse=arguments.flag(function, "reverse", options.reverse),
        exclusive=arguments.flag(function, "exclusive", options.exclusive),
        minimum=minimum,
        shards=arguments.mesh_axes(function, options.axis_name),
        schedule=arguments.schedule(function, options.schedule),
    )

    initial = options.initial
    indices: dict[str, Any] = {}
    if "return_indices" in given:
        scan, initial, indices = _extremum(function, scan, options, initial, shape, line_shape)
    if initial is not None:
        inputs["initial"] = arguments.line_operand(function, "initial", initial, line_shape)
    for name, value in inputs.items():
        types.check_not_complex(function, name, value, dtype)
        inputs[name] = types.place_integer(function, name, value, dtype)
    if segments := arguments.segments(function, options.resets, options.segment_ids):
        name, value = segments
        if flatten and np.ndim(value) == len(whole) > 1:
            arguments.segments_shape(function, name, np.shape(value), whole, len(whole) - 1)
            value = _flat(jnp.asarray(value), whole)
        full = arguments.segments_shape(function, name, np.shape(value), shape, axis + len(shape))
        inputs[name] = value if np.shape(value) == full else value.reshape(full)
    return lambda engine: _execute(engine, scan, flatten, inputs | indices)


def _extremum(
    function: str,
    scan: Operator,
    extremum: SimpleNamespace,
    initial: Any,
    shape: Shape,
    line_shape: Shape,
) -> tuple[Operator, Any, dict[str, Any]]:
    """Returns the scan with the extremum's options, the initial value, and the index operands."""
    scan = scan.replace(
        ignore_nan=arguments.ignores_nan(function, extremum.nan),
        ties_first=arguments.first_wins(function, extremum.ties),
    )
    offset = arguments.array(function, "index_offset", extremum.index_offset)
    if np.shape(offset) != ():
        raise ValueError(
            f"{function}: index_offset must be a scalar, not of shape {np.shape(offset)}."
        )
    types.check_indices(function, "index_offset", offset)
    is_pair = isinstance(initial, tuple) and len(initial) == 2
    if not arguments.flag(function, "return_indices", extremum.return_indices):
        if is_pair:
            raise TypeError(
                f"{function}: initial can be (values, indices) only with return_indices=True."
            )
        return scan, initial, {}

    length = shape[scan.axis] * (Shards.of(scan).count if scan.shards else 1)
    dtype = types.index_type(function, extremum.index_dtype, length, offset)
    indices = {"index_offset": offset}
    if initial is not None:
        initial, index = initial if is_pair else (initial, -1)
        indices["initial_index"] = arguments.line_operand(
            function, "initial's index", index, line_shape
        )
        types.check_indices(function, "initial's index", indices["initial_index"], dtype)
    names = ("index", "final_index") if "final" in scan.dtypes else ("index",)
    indices = {name: types.place_integer(function, name, x, dtype) for name, x in indices.items()}
    return scan.replace(scan.dtypes | dict.fromkeys(names, dtype)), initial, indices


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _execute(engine: Engine, scan: Operator, flatten: bool, given: dict[str, Any]) -> Any:
    dtypes = scan.dtypes
    if scan.ignore_nan:
        worst = extreme_values(dtypes["out"])[scan.minimum]
        given = given | {
            name: types.without_nans(given[name], dtypes["out"], worst)
            for name in ("x", "initial")
            if name in given
        }
    operands: Arrays = {
        name: types.convert(given[name], dtypes["out"], scan.accumulator, per_line=False)
        for name in scan.operands
    }
    shape = jnp.broadcast_shapes(*(x.shape for x in operands.values()))
    if flatten:
        operands = {name: _flat(x, shape) for name, x in operands.items()}
        shape = (math.prod(shape),)
    operands = {name: _with_rank(x, len(shape)) for name, x in operands.items()}

    def per_line(value: Array) -> Array:
        return jnp.expand_dims(_with_rank(value, len(shape) - 1), scan.axis)

    if "initial" in given:
        initial = types.convert(given["initial"], dtypes["out"], scan.accumulator, per_line=True)
        operands["initial"] = per_line(initial)
    for name in ("initial_index", "index_offset"):
        if name in given:
            operands[name] = per_line(jnp.asarray(given[name]).astype(dtypes["index"]))
    if "resets" in given:
        operands["resets"] = jnp.asarray(given["resets"])
    if "segment_ids" in given:
        operands["resets"] = segment_starts(
            scan, jnp.asarray(given["segment_ids"]), shape[scan.axis]
        )

    # An empty axis leaves nothing to differentiate but `initial`, and JAX can do that alone.
    results = share_final(scan.shards, (plain_jax.run if 0 in shape else engine)(scan, operands))
    results |= {name: results[name].squeeze(scan.axis) for name in LINE_RESULTS if name in results}
    out, final = (
        (results.get(value), results.get(index)) if "index" in results else results.get(value)
        for value, index in (("out", "index"), LINE_RESULTS)
    )
    return (out, final) if "final" in results else out


def _flat(x: Array, shape: Shape) -> Array:
    """Only a sharding of the outermost axis is one of the flat array too."""
    x = x if x.size == 1 else jnp.broadcast_to(x, shape)
    return explicit.gather(x, range(1, x.ndim)).ravel()


def _with_rank(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, tuple(range(rank - x.ndim)))
