"""Primitives that have no rule of their own, because a JAX function defines them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.extend.random import threefry_prng_impl as threefry

from jaxscan import _jax_compat
from jaxscan._compiler.scalar.dtypes import HALVES
from jaxscan._compiler.scalar.keys import is_key, wrap

Definition = Callable[..., Sequence[Any]]

_MAX_UNROLLED = 1024  # A loop of up to this many steps is unrolled.

# This maps the name of each of jaxscan's primitives to the same computation in plain JAX, so that
# a combine can call them. It is a rule table like JAX's, filled as each primitive is defined.
PLAIN_FORMS: dict[str, Definition] = {}


def unrolled_steps(eqn: JaxprEqn) -> int:
    """Returns the length of a loop that is short enough to unroll, and 0 for any other equation."""
    length = eqn.params["length"] if eqn.primitive.name == "scan" else 0
    return length if length in range(_MAX_UNROLLED + 1) else 0


def find_decomposition(eqn: JaxprEqn) -> Definition | None:
    """Returns a function of the equation's operands that uses only lower-level primitives."""
    if eqn.primitive.name in PLAIN_FORMS:
        return functools.partial(PLAIN_FORMS[eqn.primitive.name], **eqn.params)
    if unrolled_steps(eqn):
        return functools.partial(_unrolled, eqn)
    if definition := find_key_decomposition(eqn):
        return definition
    if eqn.primitive.name in ("empty", "empty2"):
        return lambda: [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
    return _ldexp if _jax_compat.is_ldexp(eqn) else _jax_compat.high_level_definition(eqn)


def _unrolled(eqn: JaxprEqn, *operands: Array) -> list[Array]:
    body, order = eqn.params["jaxpr"], -1 if eqn.params["reverse"] else 1
    fixed, carried = _jax_compat.scan_arity(eqn)
    whole = fixed + carried
    constants, carry, stacked = operands[:fixed], list(operands[fixed:whole]), []
    for t in range(eqn.params["length"])[::order]:
        slices = [lax.index_in_dim(x, t, keepdims=False) for x in operands[whole:]]
        results = jaxpr_as_fun(body)(*constants, *carry, *slices)
        # A 16-bit carry is rounded at each step.
        carry = [lax.optimization_barrier(x) if x.dtype in HALVES else x for x in results[:carried]]
        stacked.append(results[carried:])
    return [*carry, *map(jnp.stack, zip(*stacked[::order], strict=True))]


def _ldexp(x: Array, exponent: Array) -> list[Array]:
    """Replaces JAX's ldexp, which works on the bits of `x`, and so cannot be transposed.

    Three powers of two, each of which is a normal number, span every exponent that matters.
    """
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    info, bits = jnp.finfo(wide.dtype), jnp.dtype(f"i{wide.dtype.itemsize}")
    limit = info.maxexp - 2
    left = jnp.clip(exponent.astype(jnp.float32), -3 * limit, 3 * limit).astype(bits)
    for _ in range(3):
        part = jnp.clip(left, -limit, limit)
        wide *= lax.bitcast_convert_type((part + (info.maxexp - 1)) << info.nmant, wide.dtype)
        left -= part
    return [wide.astype(x.dtype)]


def find_key_decomposition(eqn: JaxprEqn) -> Callable[..., list[Array]] | None:
    """Returns an equation on keys as JAX's own function of their words, which has the same bits."""
    name, params = eqn.primitive.name, eqn.params
    if name == "iota_2x32_shape" and math.prod(params["shape"]) <= 2**32:
        return lambda: _counters(params["shape"])
    if not any(is_key(getattr(x.aval, "dtype", None)) for x in (*eqn.invars, *eqn.outvars)):
        return None
    functions: dict[str, Callable[..., Array]] = {
        "random_seed": threefry.seed,
        "random_split": lambda key: threefry.split(key, params["shape"]),
        "random_fold_in": threefry.fold_in,
    }
    if params.get("num_streams", 1) == 1 and params.get("order") is None:
        functions["random_bits"] = lambda key: threefry.random_bits(
            key, params["bit_width"], params["shape"]
        )
    if name not in functions:
        return None

    def on_each_key(*operands: Array) -> list[Array]:
        shape, function = jnp.broadcast_shapes(*(x.shape for x in operands)), functions[name]
        spread = [jnp.broadcast_to(x, shape) for x in operands]
        for _ in shape:
            function = jax.vmap(function)
        result = function(*(jax.random.key_data(x) if is_key(x.dtype) else x for x in spread))
        return [result if name == "random_bits" else wrap(result)]

    return on_each_key


def _counters(shape: tuple[int, ...]) -> list[Array]:
    """Returns the high and low words of each element's index in the flattened array."""
    zeros = jnp.zeros(shape, np.uint32)
    strides = [np.uint32(math.prod(shape[d + 1 :])) for d in range(len(shape))]
    terms = (lax.broadcasted_iota(np.uint32, shape, d) * n for d, n in enumerate(strides))
    return [zeros, sum(terms, zeros)]
