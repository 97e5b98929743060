"""Matrix products, and reductions and cumulative operations along axes of an element."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscan._compiler.errors import make_operation_count_error
from jaxscan._compiler.kernel.arrays import Lazy, Shape
from jaxscan._compiler.kernel.builder import MAX_STORED, Builder
from jaxscan._compiler.kernel.ir import LANES
from jaxscan._compiler.rules.base import (
    ALL_OPERANDS,
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    link_alike,
    map_scalars,
    other_axes,
)
from jaxscan._compiler.rules.elementwise import lower_elementwise
from jaxscan._compiler.scalar import dtypes, summation
from jaxscan._compiler.scalar.complex import Complex
from jaxscan._compiler.scalar.cost import CALL_COST
from jaxscan._compiler.scalar.graph import BOOL, Node
from jaxscan._compiler.tensor.batch_axes import Constraints
from jaxscan._compiler.tensor.ir import Equation

_MAX_PRODUCTS = 32_768
# A sum with fewer outputs leaves most lanes idle. Terms that cost more are then computed first.
_MIN_OUTPUT_COUNT, _MAX_NARROW_COST = 4, 2


def _add_in_log_space(x: Any, y: Any) -> Any:
    """Where both are the same infinity, their difference is NaN and their sum is right."""
    if isinstance(x, Complex):
        raise NotImplementedError
    gap = (x - y).magnitude()
    return (x.maximum(y) + (-gap).call("exp").call("log1p")).where(gap.equals(gap), x + y)


_COMBINES: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": lambda x, y: x.maximum(y),
    "min": lambda x, y: x.minimum(y),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "logsumexp": _add_in_log_space,
}


def _link_dot(constraints: Constraints, eqn: Equation) -> None:
    summed, shared = eqn.params["dimension_numbers"]
    constraints.sum_over(eqn.output, *zip(eqn.inputs, summed, strict=True))
    taken = len(shared[0])
    for x, contracting, batch in zip(eqn.inputs, summed, shared, strict=True):
        free = other_axes(x, [*contracting, *batch])
        constraints.link_axes(x, batch, eqn.output, range(len(batch)))
        constraints.link_axes(x, free, eqn.output, range(taken, taken + len(free)))
        taken += len(free)


def _evaluate_dot(ctx: RuleContext, *factors: np.ndarray) -> np.ndarray:
    summed, shared = ctx.params["dimension_numbers"]
    extents = [factors[0].shape[d] for d in summed[0]]
    order = summation.order_summed_axes(extents, range(len(extents)))
    rows = []  # Each factor is reshaped to [batch, free, contracting].
    for x, given, contracting, batch in zip(factors, ctx.eqn.inputs, summed, shared, strict=True):
        if given.dtype != ctx.dtype:
            x = map_scalars(lambda scalar: dtypes.convert(scalar, ctx.dtype), x)
        groups = (batch, other_axes(x, [*contracting, *batch]), [contracting[i] for i in order])
        sizes = [math.prod(x.shape[d] for d in group) for group in groups]
        rows.append(x.transpose([*itertools.chain(*groups)]).reshape(sizes))
    if rows[0].size * rows[1].shape[1] > _MAX_PRODUCTS:
        raise make_operation_count_error(f"over {_MAX_PRODUCTS:,}")
    sums = [
        _add_terms(ctx, list(zip(first, second, strict=True)), [extents[i] for i in order])
        for matrices in zip(*rows, strict=True)
        for first, second in itertools.product(*matrices)
    ]
    return np.array([dtypes.wrap(x, ctx.dtype) for x in sums]).reshape(ctx.shape)


def _add_terms(ctx: RuleContext, terms: Sequence[summation.Term], extents: Sequence[int]) -> Any:
    """A combine's sums are short, and its lanes hide their latency, so it adds in order."""
    if ctx.graph.has_fused_operations and dtypes.is_inexact(ctx.eqn.output):
        return summation.add_partial_sums(terms, extents)
    return summation.add_in_order(terms)


def _fold_axes(
    ctx: RuleContext, x: np.ndarray, dims: Sequence[int], fold: Callable[[Any], Any]
) -> np.ndarray:
    lines = x.transpose([*other_axes(x, dims), *dims]).reshape(math.prod(ctx.shape), -1)
    return np.array([dtypes.wrap(fold(line), ctx.dtype) for line in lines]).reshape(ctx.shape)


def _link_reduction(constraints: Constraints, eqn: Equation) -> None:
    (x,) = eqn.inputs
    if eqn.primitive == "reduce_sum":
        constraints.sum_over(eqn.output, (x, eqn.params["axes"]))
    else:
        constraints.couple_axes(x, eqn.params["axes"])
    kept = other_axes(x, eqn.params["axes"])
    constraints.link_axes(x, kept, eqn.output, range(len(kept)))


def _evaluate_reduction(ctx: RuleContext, x: np.ndarray) -> np.ndarray:
    combine = _COMBINES[ctx.eqn.primitive.removeprefix("reduce_")]
    return _fold_axes(
        ctx, x, sorted(ctx.params["axes"]), functools.partial(functools.reduce, combine)
    )


def _evaluate_sum(ctx: RuleContext, x: np.ndarray) -> np.ndarray:
    dims = summation.order_summed_axes(x.shape, sorted(ctx.params["axes"]))
    extents = [x.shape[d] for d in dims]
    return _fold_axes(ctx, x, dims, lambda line: _add_terms(ctx, list(zip(line)), extents))


def _link_mesh_sum(constraints: Constraints, eqn: Equation) -> None:
    """A sum over the shards of a mesh can only be deferred until after the kernel."""
    if not (constraints.is_loop and dtypes.is_inexact(eqn.output) and len(eqn.outputs) == 1):
        raise NotImplementedError
    link_alike(constraints, eqn)


def _evaluate_arg_extremum(ctx: RuleContext, x: np.ndarray) -> np.ndarray:
    def find_first_extremum(line: Sequence[Node]) -> Node:
        best, index = line[0], ctx.graph.constant(0, dtypes.held_in(ctx.dtype))
        for i, value in enumerate(line[1:], 1):
            beats = best < value if ctx.eqn.primitive == "argmax" else value < best
            beats |= best.equals(best) & ~value.equals(value)
            best, index = value.where(beats, best), index.like(i).where(beats, index)
        return index

    return _fold_axes(ctx, x, ctx.params["axes"], find_first_extremum)


def _link_cumulative(constraints: Constraints, eqn: Equation) -> None:
    link_alike(constraints, eqn)
    constraints.couple_axes(eqn.output, [eqn.params["axis"]])


def _evaluate_cumulative(ctx: RuleContext, x: np.ndarray) -> np.ndarray:
    combine = _COMBINES[ctx.eqn.primitive.removeprefix("cum")]
    order = slice(None, None, -1 if ctx.params["reverse"] else 1)
    lines = np.moveaxis(x, ctx.params["axis"], -1).copy()
    for index in np.ndindex(lines.shape[:-1]):
        totals = itertools.accumulate(lines[index][order], combine)
        lines[index][order] = [dtypes.wrap(total, ctx.dtype) for total in totals]
    return np.moveaxis(lines, -1, ctx.params["axis"])


def _make_identity(builder: Builder, name: str, dtype: np.dtype) -> Lazy:
    value: Any = {"prod": 1, "and": -1, "logsumexp": -np.inf}.get(name, 0)
    if name in ("max", "min") and dtype == BOOL:
        value = name == "min"
    elif name in ("max", "min") and dtype.kind in "iu":
        value = np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max
    elif name in ("max", "min"):
        value = -np.inf if name == "max" else np.inf
        value = complex(value, value) if dtype.kind == "c" else value
    return Lazy((), dtype, dtypes.constant(builder.graph, value, dtype))


def reduce_axes(
    builder: Builder, name: str, x: Lazy, dims: Sequence[int], lanes: int | None = None
) -> Lazy:
    if all(x.shape[d] == 1 for d in dims):
        kept = [d for d in range(len(x.shape)) if d not in dims]
        positions = [kept.index(d) if d in kept else None for d in range(len(x.shape))]
        return x.along(positions, tuple(x.shape[d] for d in kept))
    return _fold_terms(builder, name, [x], sorted(dims), lanes)


def _fold_terms(
    builder: Builder, name: str, factors: Sequence[Lazy], dims: Sequence[int], lanes: int | None
) -> Lazy:
    """Folds one array, or the product of two, in the order of the rules for scalars."""
    shape, dtype, combine = factors[0].shape, factors[0].dtype, _COMBINES[name]
    partial_count = None
    if dtypes.is_inexact(factors[0]) and name == "prod":
        partial_count = 1
    elif dtypes.is_inexact(factors[0]) and name == "sum":
        dims = summation.order_summed_axes(shape, dims)
        partial_count = summation.count_partial_sums([shape[d] for d in dims], dtype.kind == "c")
    output_count = math.prod(n for d, n in enumerate(shape) if d not in dims)
    if partial_count and partial_count < LANES and output_count < _MIN_OUTPUT_COUNT:
        factors = [
            builder.store(x) if x.cost > _MAX_NARROW_COST and x.distinct_size <= MAX_STORED else x
            for x in factors
        ]

    def add_term(total: Any) -> Any:
        if len(factors) == 1:
            return combine(total, factors[0].scalar)
        return factors[0].scalar.multiply_add(factors[1].scalar, total)

    identity = _make_identity(builder, name, dtype)
    return builder.fold(shape, dims, identity, add_term, combine, lanes, partial_count)


def _lower_reduction(ctx: LoweringContext, x: Lazy) -> Lazy:
    return reduce_axes(
        ctx.builder, ctx.eqn.primitive.removeprefix("reduce_"), x, ctx.params["axes"], ctx.lanes
    )


def _lower_dot(ctx: LoweringContext, *factors: Lazy) -> Lazy:
    """The nest has the result's axes, and then those that are summed over."""
    summed, shared = ctx.params["dimension_numbers"]
    shape = (*ctx.shape, *(factors[0].shape[d] for d in summed[0]))
    terms, taken, spread = range(len(ctx.shape), len(shape)), len(shared[0]), []
    for x, contracting, batch in zip(factors, summed, shared, strict=True):
        free = [d for d in range(len(x.shape)) if d not in (*contracting, *batch)]
        positions = [*range(len(batch)), *range(taken, taken + len(free)), *terms]
        axes = dict(zip([*batch, *free, *contracting], positions, strict=True))
        spread.append(x.converted(ctx.dtype).along([axes[d] for d in sorted(axes)], shape))
        taken += len(free)
    a, b = ctx.builder.operands(spread)
    if all(shape[d] == 1 for d in terms):
        product = a.holding(dtypes.wrap(a.scalar * b.scalar, ctx.dtype))
        return reduce_axes(ctx.builder, "sum", product, terms)
    return _fold_terms(ctx.builder, "sum", [a, b], terms, ctx.lanes)


def _lower_arg_extremum(ctx: LoweringContext, x: Lazy) -> Lazy:
    """Finds the best value, and then the first element that has it. NaN is best of all."""
    builder, (d,) = ctx.builder, ctx.params["axes"]
    best = reduce_axes(builder, ctx.eqn.primitive.removeprefix("arg"), x, [d])
    best = best.along([e for e in range(len(x.shape)) if e != d], x.shape)
    is_best = x.scalar.equals(best.scalar) | ~x.scalar.equals(x.scalar)
    index = builder.indices(x.shape, d)
    first = reduce_axes(builder, "min", index.holding(index.scalar.where(is_best, x.shape[d])), [d])
    return first.converted(ctx.dtype)


def _lower_cumulative(ctx: LoweringContext, x: Lazy) -> Lazy:
    builder, d, name = ctx.builder, ctx.params["axis"], ctx.eqn.primitive.removeprefix("cum")
    x = x.flipped(d) if ctx.params["reverse"] else x
    others = [e for e, n in enumerate(x.shape) if e != d and n > 1]
    result = builder.new(
        x.shape, x.dtype, max(reversed(others), key=x.shape.__getitem__, default=d)
    )
    identity = _make_identity(builder, name, x.dtype)
    if name == "sum":  # Unlike 0, -0 leaves the sign of a first term that is zero.
        identity = identity.holding(-identity.scalar)
    total = dtypes.wrap(_COMBINES[name](builder.total("total", x.dtype), x.scalar), x.dtype)
    target = (
        result.changed(x.shape, lambda a: a.flipped(d, x.shape[d]))
        if ctx.params["reverse"]
        else result
    )
    builder.in_order(target, x.holding(total), [d], identity=identity)
    return builder.read(result)


def _count_products(eqn: Equation, output_shape: Shape, *input_shapes: Shape) -> int:
    term_count = math.prod(input_shapes[0][d] for d in eqn.params["dimension_numbers"][0][0])
    return math.prod(output_shape) * term_count


def _define_rule(
    constrain: Callable[[Constraints, Equation], None],
    evaluate: Callable[..., Any],
    lower: Callable[..., Any],
    **properties: Any,
) -> PrimitiveRule:
    return PrimitiveRule(
        category=Category.REDUCTION,
        constrain=constrain,
        evaluate=evaluate,
        lower=lower,
        **properties,
    )


_define_reduction = functools.partial(
    _define_rule, _link_reduction, _evaluate_reduction, _lower_reduction
)
_define_cumulative = functools.partial(
    _define_rule, _link_cumulative, _evaluate_cumulative, _lower_cumulative
)

RULES = {
    "dot_general": _define_rule(
        _link_dot, _evaluate_dot, _lower_dot, count_operations=_count_products, is_bilinear=True
    ),
    "reduce_sum": _define_rule(
        _link_reduction, _evaluate_sum, _lower_reduction, linear_operands=ALL_OPERANDS
    ),
    **dict.fromkeys(("reduce_prod", "reduce_and", "reduce_or", "reduce_xor"), _define_reduction()),
    **dict.fromkeys(("reduce_max", "reduce_min"), _define_reduction(is_exact=True)),
    **dict.fromkeys(
        ("argmax", "argmin"),
        _define_rule(_link_reduction, _evaluate_arg_extremum, _lower_arg_extremum),
    ),
    "cumsum": _define_cumulative(linear_operands=ALL_OPERANDS),
    "cumprod": _define_cumulative(),
    "cumlogsumexp": _define_cumulative(operation_cost=2 * CALL_COST),
    **dict.fromkeys(("cummax", "cummin"), _define_cumulative(is_exact=True)),
    "psum_invariant": PrimitiveRule(
        category=Category.ELEMENTWISE,
        constrain=_link_mesh_sum,
        evaluate=lambda _, partial_sum: partial_sum,
        lower=lower_elementwise,
        linear_operands=ALL_OPERANDS,
    ),
}
