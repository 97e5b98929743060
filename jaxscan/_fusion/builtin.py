"""Writes a built-in scan or reduction as generated programs, which can then absorb more work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray

from jaxscan._compiler.associative.program import Group, Name, Port, Program
from jaxscan._compiler.associative.scalars import STEP, FactoredShape
from jaxscan._compiler.rules import pointwise
from jaxscan._compiler.rules.pointwise import Typed
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.graph import BOOL, Graph, Node
from jaxscan._compiler.tensor.batch_axes import AxisFactor
from jaxscan._operation import LINE_RESULTS, Arrays, Leaves, Shape, common_shape
from jaxscan._operators.base import Operator
from jaxscan._primitives.generated import Job, Pass
from jaxscan._sharding.shards import segmented
from jaxscan._tuning.schedule import hint


def make_job(avals: Sequence[ShapedArray], operation: Operator, names: Sequence[str]) -> Job:
    """A generated kernel goes along one axis. A second takes its totals along any others."""
    shape, operands = common_shape(avals), dict(zip(names, avals, strict=True))
    axes = [d + len(shape) for d in operation.axes]
    axis = max(axes, key=shape.__getitem__)
    load = operation.kernel_load
    if all(shape[d] == 1 for d in axes if d != axis):
        passes = [_make_pass(operation, operands, axis, load)]
    else:
        indices = _flat_index(operation, shape, axis) if operation.index_type is not None else {}
        first = _make_pass(operation, operands | indices, axis, load, keeps_state=True)
        order = sorted(range(len(shape)), key=lambda d: axis if d in axes else d)
        merged = list(operation.line_shape(shape))
        merged[axis] = math.prod(shape[d] for d in axes if d != axis)
        partial = (*shape[:axis], 1, *shape[axis + 1 :])

        def regroup(totals: Group) -> Group:
            return {
                n: x.reshape(partial).transpose(order).reshape(merged) for n, x in totals.items()
            }

        states = {
            x.name[0]: ShapedArray(merged, x.factored.dtype) for x in first.programs[0].outputs
        }
        second = operation.replace(schedule=hint(operation.schedule))
        passes = [
            first._replace(constants={(n, 0): x for n, x in indices.items()}, regroup=regroup),
            _make_pass(second, states, axis, lambda step: [step[name] for name in states]),
        ]
    positions = {(name, 0): i for i, name in enumerate(names)}
    results = [(name, 0) for name in operation.dtypes]
    return Job(operation.title, positions, passes, results, (), avals[0].mat.varying)


def _flat_index(operation: Operator, shape: Shape, axis: int) -> Arrays:
    """Returns operands that turn a position along one axis into a flat index within them all."""
    steps, dtype = operation.steps_shape(shape), operation.dtypes["final_index"]
    stride, others = math.prod(steps[axis + 1 :]), (*steps[:axis], 1, *steps[axis + 1 :])
    before, after = jnp.divmod(operation.positions(others, dtype), stride)
    return {
        "index_stride": jnp.full((1,) * len(shape), stride, dtype),
        "index_offset": before * (steps[axis] * stride) + after,
    }


def _factored(dtype: np.dtype, shape: Shape, axis: int) -> FactoredShape:
    factors = (AxisFactor(1, STEP) if d == axis else AxisFactor(n, d) for d, n in enumerate(shape))
    return FactoredShape(dtype, tuple(x for x in factors if x.size > 1 or x.batch_axis == STEP))


def _make_pass(
    operation: Operator,
    operands: Mapping[str, Array | ShapedArray],
    axis: int,
    load: Callable[[Arrays], Leaves],
    keeps_state: bool = False,
) -> Pass:
    """With `keeps_state`, it stores each line's final state in place of the results."""
    shape, graph = common_shape(operands.values()), Graph()
    lift, index_type = functools.partial(pointwise.lift, graph), operation.index_type
    has_resets = "resets" in operands
    stores_before = operation.exclusive or operation.always_exclusive
    combine = operation.kernel_combine

    def flagged(state: Leaves, reset: Array | bool = False) -> Leaves:
        return [*state, jnp.asarray(reset)] if has_resets else state

    def start(value: Array, *index: Array) -> Leaves:
        state = operation.kernel_state(value.astype(operation.accumulator))
        return state if index_type is None else [*state, index[0]]

    def initial(step: Arrays) -> Leaves:
        return flagged(start(*(step[n] for n in ("initial", "initial_index") if n in step)))

    def identity() -> Leaves:
        return start(*operation.identity())

    def store(step: Arrays, state: Leaves) -> dict[Name, Array]:
        if keeps_state:
            return {(f"state{i}", 0): x for i, x in enumerate(state)}
        results = operation.kernel_store(step, state[: -1 if has_resets else None], identity)
        return {(name, 0): results[name].astype(dtype) for name, dtype in operation.results}

    def read(name: str, how: str = "load") -> Typed:
        x = operands[name]
        per_line = x.shape[axis] == 1 and (shape[axis] > 1 or "initial" in name)
        port = Port((name, 0), _factored(x.dtype, x.shape, axis), per_line)
        how, word = "load" if per_line else how, dtypes.word_type(x.dtype)
        words = [graph.input((how, port, i), word) for i in range(port.factored.count)]
        (scalar,) = pointwise.decode(words, x.dtype)
        return Typed(scalar, x.dtype)

    step = {name: read(name) for name in operands}
    step["last"] = Typed(graph.input(("last",), BOOL), BOOL)
    if index_type is not None:
        step["position"] = Typed(graph.input(("position",), index_type), index_type)
    if "h" in operands:
        step["next_h"] = read("h", "next")
    loaded = lift(lambda step: flagged(load(step), step.get("resets", False)), step)

    def state(side: str) -> list[Typed]:
        return [
            Typed(pointwise.inputs(graph, x.dtype, side, i), x.dtype) for i, x in enumerate(loaded)
        ]

    def by_key(leaves: list[Typed]) -> dict[Any, Node]:
        return {
            (i, j): x for i, leaf in enumerate(leaves) for j, x in enumerate(parts(leaf.scalar))
        }

    outputs = {
        Port(name, _factored(dtype, shape, axis), keeps_state or name[0] in LINE_RESULTS): [
            dtypes.encode(part, dtype) for part in parts(scalar)
        ]
        for name, (scalar, dtype) in lift(store, step, state("state")).items()
    }
    affine_keys = None
    if (
        operation.gain_leaf is not None
        and not operation.reduces
        and operation.accumulator.kind in "fc"
    ):
        gain, value = (
            [key for key in by_key(loaded) if key[0] == i] for i in (operation.gain_leaf, 0)
        )
        affine_keys = gain, value
    program = Program(
        domain=_factored(BOOL, shape, axis),
        inputs=[],
        outputs=outputs,
        load=by_key(loaded),
        initial=by_key(lift(initial, step)) if "initial" in operands else None,
        combine=by_key(
            lift(segmented(combine) if has_resets else combine, state("earlier"), state("later"))
        ),
        stores_before=stores_before,
        identity=by_key(lift(lambda: flagged(identity()))) if stores_before else None,
        affine_keys=affine_keys,
    ).with_inputs()
    return Pass([program], shape[axis], axis, operation.reverse, operation.schedule, {})
