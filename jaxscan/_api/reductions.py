"""The public reduction."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxscan._api import arguments, types
from jaxscan._operation import Engine, Shape
from jaxscan._operators import Extremum, Logsumexp, Product, Sum
from jaxscan._operators.base import Operator, float_type, magnitude
from jaxscan._operators.extremum import extreme_values, unsigned
from jaxscan._operators.mean import Mean
from jaxscan._operators.norm import Norm
from jaxscan._reference import builtin as plain_jax
from jaxscan._sharding import explicit
from jaxscan._tuning.schedule import Schedule

Op = Literal["sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2", "logsumexp"]

_OPERATORS: dict[str, type[Operator]] = {
    "sum": Sum,
    "prod": Product,
    **dict.fromkeys(("min", "max", "absmax"), Extremum),
    "mean": Sum,
    "norm1": Sum,
    "norm2": Norm,
    "logsumexp": Logsumexp,
}
_OF_MAGNITUDES = ("absmax", "norm1", "norm2")


class _Finish(NamedTuple):
    """The settings for what is done before and after the kernel."""

    op: str
    ignore_nan: bool
    dtype: np.dtype  # This is the type of the reduction itself,
    blended: np.dtype  # and this is that of alpha * r + beta * y.
    shape: Shape


def reduce(
    x: ArrayLike,
    op: Op,
    axis: int | Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    nan: Literal["propagate", "ignore"] = "propagate",
    return_indices: bool = False,
    ties: Literal["first", "last"] = "first",
    index_dtype: DTypeLike | None = None,
    alpha: ArrayLike = 1,
    beta: ArrayLike = 0,
    y: ArrayLike | None = None,
    schedule: Schedule | None = None,
) -> Any:
    """alpha * r + beta * y, where r is the reduction of `x` over some axes.

    Args:
        x: An array. float16 and bfloat16 accumulate in float32, and are rounded once.
        op: "sum", "prod", "min", "max", "absmax" (the largest magnitude), "mean", "norm1",
            "norm2" or "logsumexp". With no elements, the mean is NaN and an extremum an error.
        axis: The axes to reduce, adjacent or not. None is all of them.
        dtype: The result's type, to which `x` is converted. By default it follows `jnp`.
        keepdims: Keep the reduced axes, with extent 1.
        nan: "ignore" skips NaNs, as `np.nansum` does. An extremum of NaNs alone is NaN.
        return_indices: For an extremum, also return where it is, as a flat row-major index
            within the reduced axes.
        ties: Which of equal elements is the extremum. It alone gets the gradient.
        index_dtype: int32 or int64. By default int32, unless the axes need more.
        alpha: Scales the reduction. Like `beta` and `y`, it broadcasts to the result's shape.
        beta: Scales `y`. If it is 0 and not traced, `y` is not read.
        y: Added to the result.
        schedule: How the work is cut among workers. By default, as tuned or else as planned.

    Returns:
        The values, or `(values, indices)` with `return_indices`.
    """
    x = arguments.array("reduce", "x", x)
    operator = _OPERATORS[arguments.choice("reduce", "op", op, tuple(_OPERATORS))]
    axes = arguments.reduced_axes("reduce", axis, np.shape(x))
    steps = math.prod(np.shape(x)[d] for d in axes)
    if operator is Extremum and steps == 0:
        raise ValueError(
            f"reduce: there is no {op} of no elements, as in shape {np.shape(x)} with "
            f"axis={axis}. Pad the axis first."
        )
    result = _result_type(op, operator, x, dtype)
    accumulator = operator.accumulator_type(result)
    results = {"final": accumulator}
    if arguments.flag("reduce", "return_indices", return_indices):
        if operator is not Extremum:
            raise ValueError(f"reduce: only min, max and absmax have indices, and {op!r} has none.")
        results["final_index"] = types.index_type("reduce", index_dtype, steps, 0)
    ignore_nan = arguments.ignores_nan("reduce", nan)
    kernel_ignores = ignore_nan and jnp.issubdtype(result, jnp.inexact)
    reduction = (Mean if op == "mean" and kernel_ignores else operator)(
        reduces=True,
        axes=axes,
        accumulator=accumulator,
        minimum=op == "min",
        ignore_nan=kernel_ignores,
        ties_first=arguments.first_wins("reduce", ties),
        magnitude=op in ("absmax", "norm1") and accumulator.kind in "fi",
        schedule=arguments.schedule("reduce", schedule),
    ).replace(results)

    shape = reduction.line_shape(np.shape(x))
    if not arguments.flag("reduce", "keepdims", keepdims):
        shape = tuple(n for d, n in enumerate(shape, -len(shape)) if d not in axes)
    blend, blended = _blend(alpha, beta, y, shape, result, dtype is not None)
    x = types.place_integer("reduce", "x", x, result)
    finish = _Finish(op, ignore_nan, result, blended, shape)

    return lambda engine: _execute(engine, reduction, finish, x, blend)


def _result_type(op: str, operator: type[Operator], x: Any, dtype: Any) -> np.dtype:
    given = jnp.result_type(x)
    if op in _OF_MAGNITUDES and jnp.issubdtype(given, jnp.complexfloating):
        given = np.finfo(given).dtype
    elif op in ("sum", "prod") and given.kind in "iu":
        given = jax.dtypes.canonicalize_dtype(np.int64 if given.kind == "i" else np.uint64)
    if op in ("mean", "norm1"):
        given = float_type(given)
    result = types.result_type("reduce", Norm if op == "norm1" else operator, given, dtype)
    if op == "mean" and not jnp.issubdtype(result, jnp.inexact):
        raise TypeError(f"reduce: cannot take a {op} in {result}. Use a float type.")
    if op not in _OF_MAGNITUDES:
        types.check_not_complex("reduce", "x", x, result)
    return result


def _is_zero(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0 and not np.asarray(value)


def _blend(
    alpha: Any, beta: Any, y: Any, shape: Shape, result: np.dtype, is_fixed: bool
) -> tuple[dict[str, Any], np.dtype]:
    """Returns the terms of alpha * r + beta * y that do anything, and its type."""
    terms = {"alpha": alpha, "beta": beta} | ({} if y is None else {"y": y})
    terms = {name: arguments.line_operand("reduce", name, x, shape) for name, x in terms.items()}
    if _is_zero(terms["beta"]):
        terms = {"alpha": terms["alpha"]}
    elif y is None:
        raise ValueError("reduce: beta scales y, which is missing. Pass y, or leave beta at 0.")
    if type(alpha) is int and alpha == 1:
        del terms["alpha"]
    blended = jnp.result_type(result, *terms.values())
    if is_fixed and any(
        jnp.issubdtype(blended, kind) and not jnp.issubdtype(result, kind)
        for kind in (jnp.number, jnp.inexact, jnp.complexfloating)
    ):
        raise TypeError(
            f"reduce: alpha, beta and y make the result {blended}, which dtype={result} cannot "
            "hold. Change one or the other."
        )
    blended = result if is_fixed else blended
    terms = {name: types.place_integer("reduce", name, x, blended) for name, x in terms.items()}
    return terms, blended


def _prepare(x: Any, reduction: Operator, finish: _Finish) -> Any:
    """Does what the kernels cannot do as they load `x`."""
    if finish.op in _OF_MAGNITUDES and jnp.iscomplexobj(x):
        x = x.astype(np.complex128 if finish.dtype == np.float64 else x.dtype)
        is_nan = jnp.isnan(x) & finish.ignore_nan
        x = jnp.where(is_nan, jnp.nan, magnitude(jnp.where(is_nan, 0, x)))
    elif finish.op == "absmax" and finish.dtype.kind == "u":
        x = unsigned(jnp.abs(x))
    if finish.ignore_nan:
        worst = extreme_values(finish.dtype)[reduction.minimum]
        stand_in = {"prod": 1, "min": worst, "max": worst}.get(finish.op, 0)
        x = types.without_nans(x, finish.dtype, stand_in)
    return types.convert(x, finish.dtype, reduction.accumulator, per_line=False)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _execute(engine: Engine, reduction: Operator, finish: _Finish, x: Any, blend: Any) -> Any:
    x = _prepare(jnp.asarray(x), reduction, finish)
    if not reduction.axes:
        x, reduction = x[..., None], reduction.replace(axes=(-1,))
    results = (plain_jax.run if 0 in x.shape else engine)(reduction, {"x": x})
    results = {name: value.reshape(finish.shape) for name, value in results.items()}

    value = results["final"]
    if finish.op == "mean" and not reduction.ignore_nan:
        steps = math.prod(reduction.steps_shape(x.shape))
        value /= jnp.asarray(float(steps) if isinstance(steps, int) else steps, value.dtype)
    if blend:
        value = unsigned(value) if finish.op == "absmax" else value
        wide = Sum.accumulator_type(finish.blended)
        blend = {
            name: explicit.like(jnp.broadcast_to(jnp.asarray(x).astype(wide), finish.shape), value)
            for name, x in blend.items()
        }
        value = (value.astype(bool) if finish.dtype == np.bool_ else value).astype(wide)
        value = blend["alpha"] * value if "alpha" in blend else value
        value = value + blend["beta"] * blend["y"] if "y" in blend else value
    value = value.astype(finish.blended)
    return (value, results["final_index"]) if "final_index" in results else value
