"""Maps JAX's types to those of the scalar graph, and converts to and from stored words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscan._compiler.errors import ANY_ARRAY, Subject, Unsupported
from jaxscan._compiler.scalar.complex import Complex, Scalar
from jaxscan._compiler.scalar.graph import BOOL, F32, F64, I32, U32, Graph, Node, unsigned
from jaxscan._compiler.scalar.keys import KEY, RandomKey, is_key, to_numpy

HALVES = {np.dtype(jnp.float16): "Float16", np.dtype(jnp.bfloat16): "BFloat16"}
_HELD_IN = {
    **{np.dtype(name): np.dtype(name) for name in ("?", "i4", "u4", "i8", "u8", "f4", "f8")},
    **dict.fromkeys(map(np.dtype, ("i1", "i2")), I32),
    **dict.fromkeys(map(np.dtype, ("u1", "u2")), U32),
    **dict.fromkeys((*HALVES, np.dtype("c8")), F32),
    np.dtype("c16"): F64,
    KEY: U32,
}


def held_in(dtype: Any, subject: Subject = ANY_ARRAY) -> np.dtype:
    """Returns the type of the nodes that hold a value, or each part of a complex one or a key."""
    if dtype not in _HELD_IN:
        remedy = "Convert it to a NumPy type or bfloat16"
        if jnp.issubdtype(dtype, jax.dtypes.prng_key):
            remedy = "Use the default random generator, and outside `scan` make keys from integers"
        raise Unsupported(f"has type {dtype}, which kernels lack", remedy, subject)
    return _HELD_IN[dtype]


def describe_type(dtype: np.dtype) -> str:
    return "key<fry>" if dtype == KEY else str(dtype)


def is_inexact(x: Any) -> bool:
    """Whether an array, an abstract value or a variable holds real or complex floats."""
    return getattr(x, "dtype", None) is not None and jnp.issubdtype(x.dtype, jnp.inexact)


def part_count(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" or dtype == KEY else 1


def constant(graph: Graph, value: Any, dtype: np.dtype) -> Any:
    held = held_in(dtype)
    if dtype == KEY:
        # JAX fills a gather with a key of zeros, or does not say what with.
        words = to_numpy(value).item() if is_key(getattr(value, "dtype", None)) else value
        return RandomKey(*(graph.constant(word, held) for word in words or (0, 0)))
    value = np.asarray(value).astype(dtype)
    if dtype.kind == "c":
        return Complex(graph.constant(value.real, held), graph.constant(value.imag, held))
    return graph.constant(value, held)


def wrap(x: Any, dtype: np.dtype) -> Any:
    """Brings a result back into a narrow integer type's range. Other types have no need."""
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return x
    spare = 32 - 8 * dtype.itemsize
    return x.apply("shift_left", spare).apply("shift_right", spare)


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """Converts as XLA does: integers wrap, and a float saturates an integer type, with NaN as 0."""
    held = held_in(dtype)
    if dtype == BOOL:
        return x if isinstance(x, Node) and x.dtype == BOOL else ~x.equals(0)
    if isinstance(x, Complex):
        if dtype.kind == "c":
            return Complex(x.re.convert(held), x.im.convert(held))
        x = x.re
    if x.dtype == BOOL:
        x = x.graph.constant(1, held).where(x, 0)
    if dtype.kind == "c":
        return Complex(x.convert(held), x.graph.constant(0, held))
    if dtype in HALVES:
        return x.convert(held).apply("round_to", value=HALVES[dtype])
    if x.dtype.kind != "f" or dtype.kind == "f":
        return wrap(x.convert(held), dtype)
    limits = np.iinfo(dtype)
    low, fits = x < float(limits.min), x < float(limits.max + 1)
    whole = x.where(fits & ~low, 0).convert(held)
    whole = whole.like(limits.min).where(low, whole)
    return whole.where(fits | ~x.equals(x), limits.max)


def word_type(dtype: np.dtype) -> np.dtype:
    """Returns the type of the node that holds a stored word."""
    return unsigned(held_in(dtype))


def decode(word: Node, dtype: np.dtype) -> Node:
    if dtype == BOOL:
        return ~word.equals(0)
    if dtype in HALVES:
        return word.apply("widen", dtype=F32, value=HALVES[dtype])
    return wrap(word.bitcast(held_in(dtype)), dtype)


def encode(x: Node, dtype: np.dtype) -> Node:
    if dtype == BOOL:
        return x.graph.constant(1, U32).where(x, 0)
    if dtype in HALVES:
        return x.apply("narrow", dtype=U32, value=HALVES[dtype])
    return x.bitcast(word_type(dtype))


def join_parts(nodes: Sequence[Node], dtype: np.dtype) -> list[Any]:
    """Groups real nodes into scalars, of which a complex one or a key takes two."""
    if part_count(dtype) == 1:
        return list(nodes)
    return list(map(RandomKey if dtype == KEY else Complex, nodes[::2], nodes[1::2]))
