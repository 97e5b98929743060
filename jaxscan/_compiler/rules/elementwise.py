"""Elementwise primitives, with XLA's results where C's would be undefined."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxscan._compiler.kernel.arrays import Lazy, contracted
from jaxscan._compiler.rules.base import (
    ALL_OPERANDS,
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    count_no_operations,
    link_alike,
    map_scalars,
)
from jaxscan._compiler.scalar import dtypes, special
from jaxscan._compiler.scalar.complex import Complex
from jaxscan._compiler.scalar.cost import CALL_COST
from jaxscan._compiler.scalar.graph import BOOL, F32, Barrier, Node, unsigned
from jaxscan._compiler.tensor.markers import marker_p


def _is_integer(x: Any) -> bool:
    return isinstance(x, Node) and x.dtype.kind in "iu"


def _divide_scalars(x: Any, y: Any) -> Any:
    if not _is_integer(x):
        return x / y
    ones = ~x.like(0)
    flips = y.equals(ones) & (x.dtype.kind == "i")  # The lowest integer over -1 would trap.
    quotient = x / y.like(1).where(y.equals(0) | flips, y)
    return ones.where(y.equals(0), (-x).where(flips, quotient))


def _compute_remainder(x: Any, y: Any) -> Any:
    if not _is_integer(x):
        return x.call("fmod", y)
    return x.apply("rem", y) if y.is_constant and y.value > 0 else x - _divide_scalars(x, y) * y


def _compute_sign(x: Any) -> Any:
    if isinstance(x, Complex):
        size = x.magnitude()
        return x.where(size.equals(0), Complex(x.re / size, x.im / size))
    return x.like(1).where(x > 0, x.like(-1).where(x < 0, x))


def _compute_integer_power(ctx: RuleContext, x: Any) -> Any:
    factors, power = [], abs(ctx.params["y"])
    while power:
        factors += [x] * (power & 1)
        x, power = x * x, power >> 1
    product = functools.reduce(operator.mul, factors) if factors else x.like(1)
    return x.like(1) / product if ctx.params["y"] < 0 else product


def _compute_power(ctx: RuleContext, x: Any, y: Any) -> Any:
    if _is_integer(x):
        raise NotImplementedError
    return x.call("pow", dtypes.convert(y, ctx.dtype) if _is_integer(y) else y)


def _shift_bits(op: str, kind: str, ctx: RuleContext, x: Node, bits: Node) -> Node:
    """Shifts `x` as an integer of that kind. Every bit leaves, if the count is too great."""
    width = 8 * ctx.dtype.itemsize
    seen_as = np.dtype(f"{kind}{ctx.dtype.itemsize}")
    value = dtypes.wrap(x.bitcast(dtypes.held_in(seen_as)), seen_as)
    count = bits.bitcast(unsigned(bits.dtype))
    shifted = value.apply(op, count.minimum(width - 1).bitcast(value.dtype))
    return (shifted if kind == "i" else shifted.where(count < width, 0)).bitcast(x.dtype)


def _select_case(index: Node, *cases: Any) -> Any:
    if index.dtype == BOOL:
        return cases[-1].where(index, cases[0])
    result = cases[-1]
    for i in reversed(range(len(cases) - 1)):
        result = cases[i].where(index < i + 1, result)
    return result


def _reinterpret_bits(ctx: RuleContext, x: Node) -> Node:
    source = ctx.eqn.inputs[0].dtype
    if source.itemsize != ctx.dtype.itemsize or "c" in (source.kind, ctx.dtype.kind):
        raise NotImplementedError
    return dtypes.decode(dtypes.encode(x, source), ctx.dtype)


def _count_set_bits(ctx: RuleContext, x: Node) -> Node:
    """Adds neighbouring fields of 1, 2, 4 ... bits."""
    width = 8 * ctx.dtype.itemsize
    fields = x.bitcast(unsigned(x.dtype))
    for span in (1 << k for k in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**span + 1)
        fields = (fields & mask) + (fields.apply("shift_right", span) & mask)
    return fields.bitcast(x.dtype)


def _find_next_float(ctx: RuleContext, x: Node, y: Node) -> Node:
    if ctx.dtype in dtypes.HALVES:
        raise NotImplementedError
    return x.call("nextafter", y)


def _multiply_scalars(ctx: RuleContext, x: Any, y: Any) -> Any:
    if ctx.eqn.inputs[0].dtype != ctx.dtype or ctx.eqn.inputs[1].dtype != ctx.dtype:
        x, y = (dtypes.convert(factor, ctx.dtype) for factor in (x, y))
    return x * y


def _convert_type(ctx: RuleContext, x: Any) -> Any:
    return x if ctx.eqn.inputs[0].dtype == ctx.dtype else _round_to_type(ctx, x)


def _round_to_type(ctx: RuleContext, x: Any) -> Any:
    return dtypes.convert(x, ctx.dtype if ctx.params.get("rounds", True) else F32)


def _call_library(name: str, x: Any, *rest: Any) -> Any:
    return x.call(name, *rest)


def lower_elementwise(ctx: LoweringContext, *values: Lazy) -> list[Lazy]:
    """Only extends the expressions of its operands, and so needs no loop nest of its own."""
    operands = ctx.builder.operands([x.along(range(len(x.shape)), ctx.shape) for x in values])
    made = ctx.apply_scalar_rule(*(np.array(x.scalar, object) for x in operands))
    results = [
        Lazy(ctx.shape, y.dtype, x.item()) for x, y in zip(made, ctx.eqn.outputs, strict=True)
    ]
    if ctx.eqn.output not in ctx.builder.analysis.cotangents:
        return results
    given = {part for x in operands for part in x.parts}
    return [x.with_parts(contracted(x.parts, given)) for x in results]


def _define_rule(
    function: Callable[..., Any], takes_context: bool = False, **properties: Any
) -> PrimitiveRule:
    """`function` takes one scalar of each operand, after the context if `takes_context`."""
    properties = {"category": Category.ELEMENTWISE} | properties
    is_in_range = properties.pop("is_in_range", False)

    def evaluate_scalars(ctx: RuleContext, *arrays: np.ndarray) -> np.ndarray:
        result = map_scalars(
            functools.partial(function, ctx) if takes_context else function, *arrays
        )
        return result if is_in_range else map_scalars(lambda x: dtypes.wrap(x, ctx.dtype), result)

    return PrimitiveRule(
        constrain=link_alike, evaluate=evaluate_scalars, lower=lower_elementwise, **properties
    )


def _define_identity(function: Callable[[Any], Any]) -> PrimitiveRule:
    return _define_selection(
        function,
        category=Category.IDENTITY,
        count_operations=count_no_operations,
        linear_operands=ALL_OPERANDS,
    )


# The result of a selection is one of its operands, so a narrow integer needs no wrapping.
_define_selection = functools.partial(_define_rule, is_in_range=True, is_exact=True)
_define_linear = functools.partial(_define_rule, linear_operands=ALL_OPERANDS)
_define_costly = functools.partial(_define_rule, operation_cost=CALL_COST)
_define_discontinuous = functools.partial(_define_rule, is_discontinuous=True)
_define_with_context = functools.partial(_define_rule, takes_context=True)

_DIVISION_COST = 6
_LIBRARY_FUNCTIONS = (
    *("exp", "exp_of_product", "exp2", "expm1", "log", "log2", "log1p", "cbrt", "erf", "erfc"),
    *("lgamma", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_IDENTITIES = (
    *("copy", "name", "pvary", "reshard", "sharding_constraint", "mesh_cast", "random_clone"),
)

RULES: dict[str, PrimitiveRule] = {
    **dict.fromkeys(_IDENTITIES, _define_identity(lambda x: x)),
    marker_p.name: _define_identity(lambda x: x.barrier(Barrier.ROUNDED)),
    "stop_gradient": _define_identity(lambda x: x.barrier(Barrier.STOP_GRADIENT)),
    "custom": _define_identity(lambda x: x.barrier(Barrier.CUSTOM_DERIVATIVE)),
    # Arithmetic
    **dict.fromkeys(("add", "add_any"), _define_linear(operator.add)),
    "sub": _define_linear(operator.sub),
    "neg": _define_linear(operator.neg, is_exact=True),
    "mul": _define_with_context(_multiply_scalars, is_bilinear=True),
    "multiply_add": _define_with_context(
        lambda ctx, x, y, z: x.multiply_add(y, z, ctx.params["form"]), is_bilinear=True
    ),
    "fmuladd": _define_rule(lambda x, y, z: x.multiply_add(y, z)),
    "div": _define_rule(_divide_scalars, linear_operands=slice(1), operation_cost=_DIVISION_COST),
    "rem": _define_discontinuous(_compute_remainder),
    "abs": _define_rule(lambda x: x.magnitude(), is_exact=True),
    "sign": _define_discontinuous(_compute_sign),
    "square": _define_rule(lambda x: x.square() if isinstance(x, Complex) else x * x),
    "one_minus_square": _define_rule(lambda x: (x.like(1) - x) * (x + 1)),
    "integer_pow": _define_with_context(_compute_integer_power),
    "polynomial": _define_rule(lambda x, *coefficients: special.horner(x, coefficients)),
    "sqrt": _define_rule(lambda x: x.call("sqrt"), operation_cost=_DIVISION_COST),
    "rsqrt": _define_rule(
        lambda x: x.call("rsqrt") if isinstance(x, Complex) else x.like(1) / x.call("sqrt"),
        operation_cost=2 * _DIVISION_COST,
    ),
    # Comparisons and selections
    "eq": _define_rule(lambda x, y: x.equals(y)),
    "ne": _define_rule(lambda x, y: ~x.equals(y)),
    "lt": _define_rule(operator.lt),
    "gt": _define_rule(lambda x, y: y < x),
    "le": _define_rule(lambda x, y: (x < y) | x.equals(y)),
    "ge": _define_rule(lambda x, y: (y < x) | x.equals(y)),
    "is_finite": _define_rule(lambda x: x.magnitude() < np.inf),
    "max": _define_selection(lambda x, y: x.maximum(y)),
    "min": _define_selection(lambda x, y: x.minimum(y)),
    "clamp": _define_selection(lambda low, x, high: x.maximum(low).minimum(high)),
    "select_n": _define_selection(_select_case, linear_operands=slice(1, None)),
    # Bits
    "and": _define_rule(operator.and_),
    "or": _define_rule(operator.or_),
    "xor": _define_rule(operator.xor),
    "not": _define_rule(operator.invert),
    "shift_left": _define_with_context(functools.partial(_shift_bits, "shift_left", "u")),
    "shift_right_logical": _define_with_context(functools.partial(_shift_bits, "shift_right", "u")),
    "shift_right_arithmetic": _define_with_context(
        functools.partial(_shift_bits, "shift_right", "i")
    ),
    "population_count": _define_with_context(_count_set_bits),
    # Conversions and rounding
    "convert_element_type": _define_selection(
        _convert_type,
        takes_context=True,
        count_operations=count_no_operations,
        linear_operands=ALL_OPERANDS,
    ),
    "round_to_type": _define_linear(_round_to_type, takes_context=True),
    "bitcast_convert_type": _define_with_context(_reinterpret_bits),
    "nextafter": _define_with_context(_find_next_float),
    "floor": _define_discontinuous(lambda x: x.call("floor")),
    "ceil": _define_discontinuous(lambda x: x.call("ceil")),
    "round": _define_discontinuous(
        lambda ctx, x: x.call("rint" if ctx.params["rounding_method"] else "round"),
        takes_context=True,
    ),
    "real": _define_linear(lambda z: z.re),
    "imag": _define_linear(lambda z: z.im),
    "complex": _define_linear(Complex),
    "conj": _define_linear(
        lambda z: z.conjugate() if isinstance(z, Complex) else Complex(z, z.like(0))
    ),
    # Elementary and special functions
    **{name: _define_costly(functools.partial(_call_library, name)) for name in _LIBRARY_FUNCTIONS},
    "pow": _define_costly(_compute_power, takes_context=True),
    "logistic": _define_costly(lambda x: x.like(1) / ((-x).call("exp") + 1)),
    "digamma": _define_costly(special.digamma),
    "polygamma": _define_costly(special.polygamma),
    "erf_inv": _define_costly(special.erf_inv),
    "sinpi": _define_costly(special.sinpi),
    "cospi": _define_costly(special.cospi),
    "tanpi": _define_costly(lambda x: special.sinpi(x) / special.cospi(x)),
    **{
        f"{name}pi": _define_costly(functools.partial(special.in_half_turns, name))
        for name in ("asin", "acos", "atan", "atan2")
    },
}
