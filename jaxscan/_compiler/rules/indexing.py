"""Gathers and scatters, whose indices are known only at run time.

Unrolled, each is a choice among the elements in range. Lowered, it goes by computed offsets.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxscan._compiler.kernel.arrays import Lazy, Shape
from jaxscan._compiler.kernel.windows import Windows, make_windows, update_windows
from jaxscan._compiler.rules.base import (
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    count_elements,
    other_axes,
)
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import BOOL, I32, Node, unsigned
from jaxscan._compiler.tensor.batch_axes import Constraints
from jaxscan._compiler.tensor.ir import Equation, Variable

_MAX_SELECTED = 4  # More constants than this are looked up in memory.


class _WindowGeometry(NamedTuple):
    """How the windows that a gather reads, or a scatter writes, lie in the indexed array."""

    indexed: tuple[int, ...]  # The indices are for these axes of the array.
    batched: dict[int, int]  # This maps an axis of the array to the indices' axis that it follows.
    spanned: dict[int, int]  # This maps an axis of the array to the windows' axis that spans it.
    listed: list[int]  # These axes of the windows follow those of the indices.


def _get_window_geometry(eqn: Equation) -> tuple[_WindowGeometry, Variable]:
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive == "gather":
        windows, spans, dropped = eqn.output, numbers.offset_dims, numbers.collapsed_slice_dims
        indexed, followed = numbers.start_index_map, numbers.start_indices_batching_dims
    else:
        windows, spans = eqn.inputs[2], numbers.update_window_dims
        dropped, indexed = numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims
        followed = numbers.scatter_indices_batching_dims
    batched = dict(zip(numbers.operand_batching_dims, followed, strict=True))
    spanned = dict(zip(other_axes(eqn.inputs[0], [*dropped, *batched]), spans, strict=True))
    return _WindowGeometry(indexed, batched, spanned, other_axes(windows, spans)), windows


def _link_windows(constraints: Constraints, eqn: Equation) -> None:
    array, indices = eqn.inputs[:2]
    geometry, windows = _get_window_geometry(eqn)
    rank = len(indices.shape)
    constraints.couple_axes(indices, [rank - 1])
    constraints.link_axes(indices, range(rank - 1), windows, geometry.listed)
    constraints.link_axes(array, geometry.batched, indices, geometry.batched.values())
    passed = {
        d: window_axis
        for d, window_axis in geometry.spanned.items()
        if d not in geometry.indexed and array.shape[d] == windows.shape[window_axis]
    }
    constraints.link_axes(array, passed, windows, passed.values())
    constraints.couple_axes(array, other_axes(array, [*passed, *geometry.batched]))
    constraints.couple_axes(windows, set(geometry.spanned.values()) - set(passed.values()))
    if eqn.primitive != "gather":
        dims = range(len(array.shape))
        constraints.link_axes(array, dims, eqn.output, dims)


class _IndexRange(NamedTuple):
    """The indices in the array that one scalar of the windows may stand for."""

    ranges: tuple[range, ...]  # There is one for each axis.
    choice: Node  # This picks one of them, once the indices are clamped.
    inside: Node  # This is true if the indices needed no clamping.

    @property
    def indices(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*self.ranges)


def _compute_index_range(
    ctx: RuleContext, corner: Sequence[int], starts: dict[int, Node], max_start: Sequence[int]
) -> _IndexRange:
    """The window's start, which is `starts` along some axes, may be from 0 to `max_start`."""
    choice, inside = ctx.graph.constant(0, I32), ctx.graph.constant(True, BOOL)
    options = [range(position, position + 1) for position in corner]
    for d in sorted(starts):
        clamped = starts[d].maximum(0).minimum(max_start[d])
        inside &= clamped.equals(starts[d])
        if clamped.is_constant:
            options[d] = range(corner[d] + int(clamped.value), corner[d] + int(clamped.value) + 1)
        else:
            options[d] = range(corner[d], corner[d] + max_start[d] + 1)
            choice = choice * len(options[d]) + clamped.convert(I32)
    return _IndexRange(tuple(options), choice, inside)


def _compute_window_ranges(
    ctx: RuleContext, array: np.ndarray, indices: np.ndarray
) -> Iterator[tuple[Any, _IndexRange]]:
    geometry, windows = _get_window_geometry(ctx.eqn)
    shape = ctx.batch_axes.shape(windows)
    max_start = [
        n - (shape[geometry.spanned[d]] if d in geometry.spanned else 1)
        for d, n in enumerate(array.shape)
    ]
    for at in np.ndindex(shape):
        listed = tuple(at[d] for d in geometry.listed)
        corner = [0] * array.ndim
        for d, window_axis in geometry.spanned.items():
            corner[d] = at[window_axis]
        for d, window_axis in geometry.batched.items():
            corner[d] = listed[window_axis]
        starts = dict(zip(geometry.indexed, indices[listed], strict=True))
        yield at, _compute_index_range(ctx, corner, starts, max_start)


def _make_table(options: np.ndarray) -> tuple[int, ...] | None:
    if len(options) <= _MAX_SELECTED or not all(
        isinstance(x, Node) and x.is_constant and x.dtype != BOOL for x in options
    ):
        return None
    return tuple(np.array([x.value for x in options]).view(unsigned(options[0].dtype)).tolist())


def _select_element(ctx: RuleContext, array: np.ndarray, index_range: _IndexRange) -> Any:
    """Reads the chosen scalar, from a table in memory if those in range are constants."""
    options, choice = (
        array[tuple(slice(x.start, x.stop) for x in index_range.ranges)].ravel(),
        index_range.choice,
    )
    key, tables = (ctx.eqn.inputs[0], index_range.ranges), ctx.graph.tables
    if key not in tables:
        tables[key] = _make_table(options)
    if tables[key]:
        dtype = options[0].dtype
        return choice.apply("look_up", dtype=unsigned(dtype), value=tables[key]).bitcast(dtype)
    result = options[0]
    for i, option in enumerate(options[1:], 1):
        result = option.where(choice.equals(i), result)
    return result


def _evaluate_gather(ctx: RuleContext, array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    result = np.empty(ctx.shape, object)
    for at, index_range in _compute_window_ranges(ctx, array, indices):
        result[at] = _select_element(ctx, array, index_range)
        if ctx.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = dtypes.constant(ctx.graph, ctx.params["fill_value"], ctx.dtype)
            result[at] = result[at].where(index_range.inside, fill)
    return result


def _evaluate_scatter(
    ctx: RuleContext, array: np.ndarray, indices: np.ndarray, updates: np.ndarray
) -> np.ndarray:
    result = array.copy()
    clamps = ctx.params["mode"] == lax.GatherScatterMode.CLIP
    for at, index_range in _compute_window_ranges(ctx, array, indices):
        for i, index in enumerate(index_range.indices):
            new = updates[at]
            if ctx.eqn.primitive == "scatter-add":
                new = dtypes.wrap(result[index] + new, ctx.dtype)
            result[index] = new.where(
                index_range.choice.equals(i) & (index_range.inside | clamps), result[index]
            )
    return result


def _link_dynamic(constraints: Constraints, eqn: Equation) -> None:
    array = eqn.inputs[0]
    window = eqn.output if eqn.primitive == "dynamic_slice" else eqn.inputs[1]
    passed = [d for d, n in enumerate(array.shape) if window.shape[d] == n]
    for x in {window, eqn.output, array}:
        constraints.link_axes(array, passed, x, passed)
        constraints.couple_axes(x, other_axes(array, passed))


def _compute_slice_ranges(
    ctx: RuleContext, array: np.ndarray, shape: tuple[int, ...], starts: Sequence[np.ndarray]
) -> Iterator[tuple[Any, _IndexRange]]:
    max_start = [n - size for n, size in zip(array.shape, shape, strict=True)]
    moving = {d: start.item() for d, start in enumerate(starts) if max_start[d]}
    return ((at, _compute_index_range(ctx, at, moving, max_start)) for at in np.ndindex(shape))


def _evaluate_dynamic_slice(ctx: RuleContext, array: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    picked = [
        _select_element(ctx, array, index_range)
        for _, index_range in _compute_slice_ranges(ctx, array, ctx.shape, starts)
    ]
    return np.array(picked).reshape(ctx.shape)


def _evaluate_dynamic_update(
    ctx: RuleContext, array: np.ndarray, update: np.ndarray, *starts: np.ndarray
) -> np.ndarray:
    result = array.copy()
    for at, index_range in _compute_slice_ranges(ctx, array, update.shape, starts):
        for i, index in enumerate(index_range.indices):
            result[index] = update[at].where(index_range.choice.equals(i), result[index])
    return result


def _link_scatter(constraints: Constraints, eqn: Equation) -> None:
    if eqn.primitive == "scatter" and eqn.params["update_jaxpr"] is not None:
        raise NotImplementedError
    _link_windows(constraints, eqn)
    # Unless it follows an axis of the array, a list of windows lands in the same batch element.
    geometry, windows = _get_window_geometry(eqn)
    followed = geometry.batched.values()
    constraints.couple_axes(
        windows, [d for i, d in enumerate(geometry.listed) if i not in followed]
    )


def _make_indexed_windows(ctx: LoweringContext, array: Lazy, indices: Lazy) -> Windows:
    geometry, variable = _get_window_geometry(ctx.eqn)
    shape = ctx.batch_axes.shape(variable)
    axes = geometry.spanned | {d: geometry.listed[e] for d, e in geometry.batched.items()}
    starts = {
        d: indices.take(len(indices.shape) - 1, i).along(geometry.listed, shape)
        for i, d in enumerate(geometry.indexed)
    }
    return make_windows(
        ctx.builder, array.shape, shape, list(map(axes.get, range(len(array.shape)))), starts
    )


def _make_slice_windows(
    ctx: LoweringContext, array: Lazy, shape: Shape, starts: Sequence[Lazy]
) -> Windows:
    moving = {d: x.along([], shape) for d, x in enumerate(starts) if shape[d] < array.shape[d]}
    return make_windows(ctx.builder, array.shape, shape, list(range(len(shape))), moving)


def _lower_gather(ctx: LoweringContext, array: Lazy, indices: Lazy) -> Lazy:
    windows = _make_indexed_windows(ctx, array, indices)
    result = windows.read(ctx.builder.store(array))
    if ctx.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    fill = dtypes.constant(ctx.graph, ctx.params["fill_value"], ctx.dtype)
    return result.holding(result.scalar.where(windows.inside, fill))


def _lower_dynamic_slice(ctx: LoweringContext, array: Lazy, *starts: Lazy) -> Lazy:
    return _make_slice_windows(ctx, array, ctx.shape, starts).read(ctx.builder.store(array))


def _lower_scatter(ctx: LoweringContext, array: Lazy, indices: Lazy, updates: Lazy) -> Lazy:
    geometry, windows = _get_window_geometry(ctx.eqn)[0], _make_indexed_windows(ctx, array, indices)
    serial = [d for d in geometry.listed if d not in windows.axes and windows.shape[d] > 1]
    if serial:  # Windows may then overlap.
        serial += [geometry.spanned[d] for d in geometry.indexed if d in geometry.spanned]
    lands = windows.inside | (ctx.params["mode"] == lax.GatherScatterMode.CLIP)

    def update_element(old: Any) -> Any:
        adds = ctx.eqn.primitive == "scatter-add"
        return (dtypes.wrap(old + updates.scalar, ctx.dtype) if adds else updates.scalar).where(
            lands, old
        )

    return update_windows(ctx.builder, array, windows, serial, update_element)


def _lower_dynamic_update(ctx: LoweringContext, array: Lazy, update: Lazy, *starts: Lazy) -> Lazy:
    windows = _make_slice_windows(ctx, array, update.shape, starts)
    return update_windows(ctx.builder, array, windows, [], lambda _: update.scalar)


def _count_slice_operations(eqn: Equation, output_shape: Shape, *input_shapes: Shape) -> int:
    is_table = eqn.inputs[0].known is not None  # Each element is then one look-up.
    return count_elements(eqn, output_shape, *(() if is_table else input_shapes))


def _count_choices(eqn: Equation, output_shape: Shape, *input_shapes: Shape) -> int:
    """Each index chooses among all the elements of the array."""
    if eqn.primitive == "gather" and eqn.inputs[0].known is not None:
        return math.prod(output_shape)
    return max(math.prod(input_shapes[0] + input_shapes[1]), *map(math.prod, input_shapes))


def _has_fill_value(eqn: Equation) -> bool:
    return (
        eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and eqn.params["fill_value"] != 0
    )


_SCATTER = PrimitiveRule(
    category=Category.INDEXING,
    constrain=_link_scatter,
    evaluate=_evaluate_scatter,
    lower=_lower_scatter,
    count_operations=_count_choices,
    linear_operands=slice(0, 3, 2),
)
RULES = {
    "gather": PrimitiveRule(
        category=Category.INDEXING,
        constrain=_link_windows,
        evaluate=_evaluate_gather,
        lower=_lower_gather,
        count_operations=_count_choices,
        linear_operands=slice(1),
        adds_constant=_has_fill_value,
        is_exact=True,
    ),
    "scatter": dataclasses.replace(_SCATTER, is_exact=True),
    "scatter-add": _SCATTER,
    "dynamic_slice": PrimitiveRule(
        category=Category.INDEXING,
        constrain=_link_dynamic,
        evaluate=_evaluate_dynamic_slice,
        lower=_lower_dynamic_slice,
        count_operations=_count_slice_operations,
        linear_operands=slice(1),
        is_exact=True,
    ),
    "dynamic_update_slice": PrimitiveRule(
        category=Category.INDEXING,
        constrain=_link_dynamic,
        evaluate=_evaluate_dynamic_update,
        lower=_lower_dynamic_update,
        linear_operands=slice(2),
        is_exact=True,
    ),
}
