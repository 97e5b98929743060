"""Products of gains that neither overflow nor underflow, for plain JAX and for shards.

A gain is a list of arrays. `[significand, exponent]` stands for `significand * 2**exponent`, and
`[value]` is a plain number, as integers and the states of kernels are. The exponent is 0 until the
product of two significands could leave the floating-point range, so ordinary gains round as usual.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._operation import Leaves

_MAX_EXPONENT = 2**25  # The sum of a block's exponents fits in an int32.
_BLOCK_LENGTH = 32  # The product of this many significands near 1 is in range.


def make_gain(value: Array) -> Leaves:
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        return [value]
    return _normalise(value, _make_opaque_zero())


def make_unit_gain(dtype: np.dtype) -> Leaves:
    exponent = [jnp.zeros((), np.int32)] if jnp.issubdtype(dtype, jnp.inexact) else []
    return [jnp.ones((), dtype), *exponent]


def multiply_gains(first: Leaves, second: Leaves) -> Leaves:
    product = first[0] * second[0]
    return [product] if len(first) == 1 else _normalise(product, first[1] + second[1])


def apply_gain(gain: Leaves, state: Array) -> Array:
    """Returns the gain times `state`. Only a gain that is exactly 0 turns infinity into NaN."""
    return evaluate_gain([gain[0] * state, *gain[1:]])


def evaluate_gain(gain: Leaves) -> Array:
    """Returns the gain as a plain number."""
    if len(gain) == 1:
        return gain[0]
    significand, exponent = gain
    limit = -jnp.finfo(significand.dtype).minexp
    first = _clamp(exponent, limit)
    return _scale(_scale(significand, first), _clamp(exponent - first, limit))


def reduce_gains(values: Array, axis: int, length: int, is_unused: Array) -> Leaves:
    """Returns the product of `length` gains along `axis`, along which `values` may broadcast.

    It is 1 for a line that `is_unused`, whose gains may be NaN and must not reach any gradient.
    """
    shared_axes = [d for d, extent in enumerate(values.shape) if extent == 1]
    values = jnp.where(is_unused.all(shared_axes, keepdims=True), 1, values)
    product = _multiply_along(values, axis % values.ndim, length)
    unit = make_unit_gain(values.dtype)
    return [jnp.where(is_unused, *leaves) for leaves in zip(unit, product, strict=True)]


def _multiply_along(values: Array, axis: int, length: int) -> Leaves:
    if values.shape[axis] == 1:
        return _raise_gain(make_gain(values), length)
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return [jnp.prod(values, axis, values.dtype, keepdims=True)]

    def split_blocks(x: Array, identity: int) -> Array:
        block_length = min(x.shape[axis], _BLOCK_LENGTH)
        padding = [(0, -n % block_length if d == axis else 0, 0) for d, n in enumerate(x.shape)]
        padded = lax.pad(x, np.asarray(identity, x.dtype), padding)
        return padded.reshape(*x.shape[:axis], -1, block_length, *x.shape[axis + 1 :])

    exponents = _make_opaque_zero()
    while values.shape[axis] > 1:
        shift = _clamp(_get_exponent(values), -jnp.finfo(values.dtype).minexp)
        values = split_blocks(_scale(values, -shift), 1).prod(axis + 1)
        shift = _clamp(shift + exponents, _MAX_EXPONENT)
        exponents = split_blocks(shift, 0).sum(axis + 1, np.int32)
    return _normalise(values, exponents)


def _make_opaque_zero() -> Array:
    """If exponents were constants, XLA would multiply the factors together, and overflow."""
    return lax.optimization_barrier(jnp.zeros((), np.int32))


def _raise_gain(gain: Leaves, power: int) -> Leaves:
    if power == 1:
        return gain
    even_power = _raise_gain(multiply_gains(gain, gain), power // 2)
    return multiply_gains(even_power, gain) if power % 2 else even_power


def _normalise(significand: Array, exponent: Array) -> Leaves:
    """Moves as much of `exponent` into `significand` as leaves room for one product."""
    info, own_exponent = jnp.finfo(significand.dtype), _get_exponent(significand)
    shift = _clamp(own_exponent + exponent, info.maxexp // 2 - 4) - own_exponent
    # 0 stays unscaled, or its tangent would leave the range.
    shift = jnp.where(significand == 0, 0, _clamp(shift, -info.minexp))
    return [_scale(significand, shift), _clamp(exponent - shift, _MAX_EXPONENT)]


def _get_exponent(x: Array) -> Array:
    """Returns floor(log2) of the larger part of `x`, or 0 if that is 0, infinite or NaN."""
    x, info = lax.stop_gradient(x), jnp.finfo(x.dtype)
    magnitude = jnp.maximum(abs(x.real), abs(x.imag)) if x.dtype.kind == "c" else abs(x)
    bits = lax.bitcast_convert_type(magnitude, np.dtype(f"i{info.bits // 8}"))
    exponent = (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1)
    return jnp.where((magnitude > 0) & (magnitude < np.inf), exponent, 0)


def _scale(x: Array, exponent: Array) -> Array:
    """Returns `x * 2**exponent`. The power of two must be a normal number."""
    info = jnp.finfo(x.dtype)
    bits = (exponent + (info.maxexp - 1)).astype(f"i{info.bits // 8}") << info.nmant
    factor = lax.bitcast_convert_type(bits, info.dtype)
    return lax.complex(x.real * factor, x.imag * factor) if x.dtype.kind == "c" else x * factor


def _clamp(x: Array, limit: int) -> Array:
    return lax.clamp(np.asarray(-limit, x.dtype), x, np.asarray(limit, x.dtype))
