"""Primitives that move elements to indices that are known at compile time.

To lower one, its rule for scalars is run on arrays of addresses, to find where each element goes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscan._compiler.kernel.arrays import Access, Lazy, Stored
from jaxscan._compiler.rules.base import (
    ALL_OPERANDS,
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    count_no_operations,
    link_alike,
    other_axes,
)
from jaxscan._compiler.scalar.graph import I32
from jaxscan._compiler.tensor.batch_axes import Constraints, axis, whole
from jaxscan._compiler.tensor.ir import Equation


def _link_reshape(constraints: Constraints, eqn: Equation) -> None:
    constraints.link(whole(eqn.inputs[0]), whole(eqn.output))


def _link_broadcast(constraints: Constraints, eqn: Equation) -> None:
    (x,) = eqn.inputs
    constraints.link_axes(x, range(len(x.shape)), eqn.output, eqn.params["broadcast_dimensions"])


def _evaluate_broadcast(ctx: RuleContext, x: np.ndarray) -> np.ndarray:
    new = other_axes(ctx.eqn.output, ctx.params["broadcast_dimensions"])
    order = np.argsort(ctx.params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x.transpose(order), tuple(new)), ctx.shape)


def _link_transpose(constraints: Constraints, eqn: Equation) -> None:
    order = eqn.params["permutation"]
    constraints.link_axes(eqn.inputs[0], order, eqn.output, range(len(order)))


def _get_strides(eqn: Equation) -> tuple[int, ...]:
    return eqn.params["strides"] or (1,) * len(eqn.output.shape)


def _link_slice(constraints: Constraints, eqn: Equation) -> None:
    starts = eqn.params["start_indices"]
    for d, (start, stride) in enumerate(zip(starts, _get_strides(eqn), strict=True)):
        source, target = axis(eqn.inputs[0], d), axis(eqn.output, d)
        if stride == 1:
            constraints.link_blocks([source, target], start)
        elif stride * target.size == source.size:  # It takes one of several interleaved arrays.
            constraints.link(source.above(stride), target)
            constraints.couple(source.below(stride))
        else:
            constraints.couple(source)
            constraints.couple(target)


def _evaluate_slice(ctx: RuleContext, x: np.ndarray) -> np.ndarray:
    starts = ctx.params["start_indices"]
    for d, (start, stride) in enumerate(zip(starts, _get_strides(ctx.eqn), strict=True)):
        indices = start + stride * ctx.batch_axes.positions(ctx.eqn.output, d)
        x = x.take(ctx.batch_axes.positions(ctx.eqn.inputs[0], d).searchsorted(indices), d)
    return x


def _link_pad(constraints: Constraints, eqn: Equation) -> None:
    for d, (low, _, interior) in enumerate(eqn.params["padding_config"]):
        spans = [axis(eqn.inputs[0], d), axis(eqn.output, d)]
        constraints.link_blocks(spans, 1 if interior else low)


def _evaluate_pad(ctx: RuleContext, x: np.ndarray, padding: np.ndarray) -> np.ndarray:
    for d, (low, _, interior) in enumerate(ctx.params["padding_config"]):
        moved = low + (interior + 1) * ctx.batch_axes.positions(ctx.eqn.inputs[0], d)
        sources = {position: i for i, position in enumerate(moved)}
        taken = [
            sources.get(position, -1) for position in ctx.batch_axes.positions(ctx.eqn.output, d)
        ]
        x = np.concatenate([x, np.broadcast_to(padding, x.take([0], d).shape)], d).take(taken, d)
    return x


def _link_joined(constraints: Constraints, eqn: Equation) -> None:
    d = eqn.params["dimension" if eqn.primitive == "concatenate" else "axis"]
    link_alike(constraints, eqn, but=[d])
    constraints.link_blocks([axis(x, d) for x in eqn.inputs + eqn.outputs])


def _evaluate_split(ctx: RuleContext, x: np.ndarray) -> list[np.ndarray]:
    d = ctx.params["axis"]
    return np.split(x, np.cumsum([ctx.batch_axes.shape(y)[d] for y in ctx.eqn.outputs[:-1]]), d)


def _link_stacked(constraints: Constraints, eqn: Equation) -> None:
    joins = eqn.primitive == "stack"
    (stack,), layers = (eqn.outputs, eqn.inputs) if joins else (eqn.inputs, eqn.outputs)
    constraints.couple_axes(stack, [eqn.params["axis"]])
    for x in layers:
        constraints.link_axes(
            x, range(len(x.shape)), stack, other_axes(stack, [eqn.params["axis"]])
        )


def _evaluate_unstack(ctx: RuleContext, x: np.ndarray) -> list[np.ndarray]:
    d = ctx.params["axis"]
    return [layer.squeeze(d) for layer in np.split(x, x.shape[d], d)]


def _link_tile(constraints: Constraints, eqn: Equation) -> None:
    for d in range(len(eqn.output.shape)):
        constraints.link_blocks([axis(eqn.inputs[0], d), axis(eqn.output, d)])


def _link_reverse(constraints: Constraints, eqn: Equation) -> None:
    link_alike(constraints, eqn)
    constraints.couple_axes(eqn.output, eqn.params["dimensions"])


def _make_views(ctx: LoweringContext, x: Lazy) -> list[Lazy] | None:
    """Only changes the accesses. Returns None unless their words are then still evenly spaced."""
    moved: list[dict[Access, Access]] = [{} for _ in ctx.shapes]
    for access in x.accesses:
        made = ctx.apply_scalar_rule(access.addresses(x.shape))
        for changes, addresses in zip(moved, made, strict=True):
            if (view := access.fitted(addresses)) is None:
                return None
            changes[access] = view
    return [x.changed(shape, y.__getitem__) for shape, y in zip(ctx.shapes, moved, strict=True)]


def _lower_movement(ctx: LoweringContext, x: Lazy) -> list[Lazy]:
    builder, last = ctx.builder, len(x.shape) - 1
    return (
        _make_views(ctx, x)
        or _make_views(ctx, builder.read(builder.copy(x, last, is_dense=True)))
        or _lower_to_look_up(ctx, x)
    )


def _number_elements(values: Sequence[Lazy]) -> list[np.ndarray]:
    """Gives each element of some arrays a number, in order."""
    ends = np.cumsum([math.prod(x.shape) for x in values])
    return [
        np.arange(end - math.prod(x.shape), end).reshape(x.shape)
        for x, end in zip(values, ends, strict=True)
    ]


def _find_strided_part(whole: Stored, addresses: np.ndarray) -> Stored | None:
    """Returns the elements at some addresses of a new array, if they are evenly spaced."""
    access = whole.accesses[0].fitted(addresses) if addresses.min() >= 0 else None
    return access and whole.changed(addresses.shape, lambda x: access._replace(local=x.local))


def _lower_to_look_up(ctx: LoweringContext, *values: Lazy) -> list[Lazy]:
    """Makes any movement, by a table that says where each element comes from."""
    builder, numbers = ctx.builder, _number_elements(values)
    size = sum(x.size for x in numbers)
    joined = builder.new((size,), ctx.dtype)
    for x, addresses in zip(values, numbers, strict=True):
        piece = _find_strided_part(joined, addresses)
        assert piece is not None
        builder.write(piece, x)

    def read(sources: np.ndarray) -> Lazy:
        offset = builder.constant(sources, I32).scalar
        return builder.read(joined).gathered(
            sources.shape, lambda x: (x.along([None], sources.ndim), offset, size)
        )

    return list(map(read, ctx.apply_scalar_rule(*numbers)))


def _lower_join(ctx: LoweringContext, *values: Lazy) -> list[Lazy]:
    """Writes each operand to its access in the result. Padding first fills all of that."""
    builder, numbers, pads = ctx.builder, _number_elements(values), ctx.eqn.primitive == "pad"
    (sources,) = ctx.apply_scalar_rule(*numbers)
    result = builder.new(ctx.shape, ctx.dtype)
    addresses = np.full(sum(x.size for x in numbers), -1)  # An element that is dropped has none.
    addresses[sources] = result.accesses[0].addresses(ctx.shape)
    pieces = [_find_strided_part(result, addresses[x]) for x in (numbers[:1] if pads else numbers)]
    if not all(pieces):
        return _lower_to_look_up(ctx, *values)
    if pads:
        builder.write(result, values[1].along([], ctx.shape))
    for piece, x in zip(filter(None, pieces), values, strict=False):
        builder.write(piece, x)
    return [builder.read(result)]


def _define_rule(
    constrain: Callable[[Constraints, Equation], None],
    evaluate: Callable[..., Any],
    lower: Callable[..., Any] = _lower_movement,
) -> PrimitiveRule:
    return PrimitiveRule(
        category=Category.MOVEMENT,
        constrain=constrain,
        evaluate=evaluate,
        lower=lower,
        count_operations=count_no_operations,
        linear_operands=ALL_OPERANDS,
        is_exact=True,
    )


RULES = {
    **dict.fromkeys(
        ("reshape", "squeeze"), _define_rule(_link_reshape, lambda ctx, x: x.reshape(ctx.shape))
    ),
    "broadcast_in_dim": _define_rule(_link_broadcast, _evaluate_broadcast),
    "transpose": _define_rule(
        _link_transpose, lambda ctx, x: x.transpose(ctx.params["permutation"])
    ),
    "slice": _define_rule(_link_slice, _evaluate_slice),
    "pad": _define_rule(_link_pad, _evaluate_pad, _lower_join),
    "concatenate": _define_rule(
        _link_joined, lambda ctx, *xs: np.concatenate(xs, ctx.params["dimension"]), _lower_join
    ),
    "split": _define_rule(_link_joined, _evaluate_split),
    "stack": _define_rule(
        _link_stacked, lambda ctx, *xs: np.stack(xs, ctx.params["axis"]), _lower_join
    ),
    "unstack": _define_rule(_link_stacked, _evaluate_unstack),
    "tile": _define_rule(_link_tile, lambda ctx, x: np.tile(x, ctx.params["reps"])),
    "rev": _define_rule(_link_reverse, lambda ctx, x: np.flip(x, ctx.params["dimensions"])),
}
