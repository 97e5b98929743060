"""Result types, accumulators, and conversions into them."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxscan._compiler.scalar.dtypes import HALVES
from jaxscan._compiler.scalar.graph import F32
from jaxscan._operators.base import Operator


def result_type(
    function: str, operator: type[Operator], given: np.dtype, requested: Any
) -> np.dtype:
    if requested is None:
        result = operator.default_type(given)
    else:
        result = _requested_type(function, requested)
    if not operator.accepts(result):
        kinds = " or ".join(", ".join(operator.kinds).rsplit(", ", 1))
        raise TypeError(
            f"{function}: cannot compute in {result}. Use a {kinds} type. Floats need 16 bits."
            " Integers need 8."
        )
    return result


def _requested_type(function: str, dtype: DTypeLike) -> np.dtype:
    available = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if available != np.dtype(dtype) and all(dtype is not kind for kind in (int, float, complex)):
        warnings.warn(
            f"{function}: dtype={np.dtype(dtype)} needs x64, so the result is {available}.",
            stacklevel=6,
        )
    return available


def check_not_complex(function: str, name: str, value: Any, result: np.dtype) -> None:
    if jnp.iscomplexobj(value) and not jnp.issubdtype(result, jnp.complexfloating):
        raise TypeError(
            f"{function}: {name} is complex, but the result is {result}. Make that complex, "
            "or take the real part."
        )


def place_integer(function: str, name: str, value: Any, dtype: np.dtype) -> Any:
    """Converts a Python integer now. On its way into jit it would have to fit the default type."""
    if type(value) is not int:
        return value
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if is_integer and not jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max:
        raise ValueError(f"{function}: {name}={value:,} does not fit in {dtype}. Use a wider type.")
    return np.asarray(value, F32 if dtype in HALVES else dtype)


def convert(value: ArrayLike, result: np.dtype, accumulator: np.dtype, *, per_line: bool) -> Array:
    """Converts `value` to the accumulator's type, unless kernels widen it as they load it."""
    value = jnp.asarray(value)
    if result == np.bool_:
        value = value.astype(bool)
    widens = (value.dtype in HALVES and accumulator == F32) or (
        value.dtype == np.bool_ and jnp.issubdtype(accumulator, jnp.integer)
    )
    return value if widens and not per_line else value.astype(accumulator)


def without_nans(value: ArrayLike, result: np.dtype, stand_in: ArrayLike) -> Array:
    """Replaces NaNs that are to be ignored, where converting to `result` would lose them."""
    value = jnp.asarray(value)
    if jnp.issubdtype(result, jnp.inexact) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value
    return jnp.where(jnp.isnan(value), np.asarray(stand_in, result), value.astype(result))


def index_type(function: str, requested: Any, length: Any, offset: Any) -> np.dtype:
    """Chooses int32 or int64. What is symbolic or traced cannot be checked, and is taken to fit."""
    length = length if isinstance(length, int) else 0
    offset = 0 if isinstance(offset, jax.core.Tracer) else int(offset)

    def fits(dtype: np.dtype | type) -> bool:
        return np.iinfo(dtype).min <= offset and offset + length - 1 <= np.iinfo(dtype).max

    x64 = jnp.result_type(int) == np.int64
    if requested is None:
        requested = np.int64 if x64 and not fits(np.int32) else np.int32
    dtype = jnp.result_type(int) if requested is int else np.dtype(requested)
    if dtype not in (np.int32, np.int64):
        raise TypeError(f"{function}: index_dtype must be int32 or int64, not {dtype}.")
    if dtype == np.int64 and not x64:
        raise ValueError(f"{function}: index_dtype=int64 needs x64. Enable it, or use int32.")
    if not fits(dtype):
        start = f" from index_offset={offset:,}" if offset else ""
        raise ValueError(
            f"{function}: index_dtype={dtype} cannot index an axis of {length:,} elements{start}. "
            "Enable x64 and use int64."
        )
    return dtype


def check_indices(function: str, name: str, value: Any, dtype: np.dtype | None = None) -> None:
    """Checks that `value` holds integers and, unless it is traced, that `dtype` can hold them."""
    if not jnp.issubdtype(jnp.result_type(value), jnp.integer):
        raise TypeError(
            f"{function}: {name} must have an integer type, not {jnp.result_type(value)}."
        )
    is_traced = isinstance(value, jax.core.Tracer)
    if dtype is None or is_traced or getattr(value, "dtype", None) == dtype:
        return
    for bound in (np.min(value), np.max(value)) if np.size(value) else ():
        place_integer(function, name, int(bound), dtype)
