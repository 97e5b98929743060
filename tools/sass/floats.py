"""Instructions on floats.

Arithmetic is done in a wider type and then rounded. That is exact for single operations on float32,
and otherwise can differ from a GPU in the last bit. So can MUFU, which a GPU only approximates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tools.sass.cubin import ExecutionError
from tools.sass.integers import COMPARISONS, Modifiers, set_comparison
from tools.sass.threads import Threads, instruction

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "MUL": np.multiply,
    "FMA": lambda a, b, c: a * b + c,
}
_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "EX2": np.exp2,
    "LG2": np.log2,
}
# A comparison that ends in U is also true if either side is NaN.
_TESTS = " ".join([*COMPARISONS, *(f"{name}U" for name in COMPARISONS), "NAN NUM"])


def _flushed(x: np.ndarray, m: Modifiers) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x) if "FTZ" in m else x


def _rounded(exact: np.ndarray, dtype: Any, m: Modifiers) -> np.ndarray:
    """Rounds to nearest, or with RM down, with RP up, and with RZ towards zero."""
    result = exact.astype(dtype)
    for mode, limit in (("RM", -np.inf), ("RP", np.inf), ("RZ", 0)):
        if mode in m:
            is_past = np.where(exact < limit, result < exact, result > exact)
            result = np.where(is_past, np.nextafter(result, dtype(limit)), result)
    return _flushed(np.nan_to_num(result.clip(0, 1)) if "SAT" in m else result, m)


def _holds(m: Modifiers, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    test, unordered = next(x for x in m if x != "BF"), np.isnan(x) | np.isnan(y)
    if test in ("NAN", "NUM"):
        return unordered == (test == "NAN")
    return np.where(unordered, test.endswith("U"), COMPARISONS[test[:2]](x, y))


def _define(letter: str, dtype: Any) -> None:
    """Registers the instructions that exist for both float32 (F) and float64 (D)."""
    for name, function in _ARITHMETIC.items():

        @instruction(letter + name, "FTZ SAT RM RP RZ")
        def _arithmetic(t: Threads, m: Modifiers, d: str, *xs: str, f: Any = function) -> None:
            values = (_flushed(t.real(x, dtype), m).astype(np.longdouble) for x in xs)
            t.set(d, _rounded(f(*values), dtype, m))

    @instruction(f"{letter}SETP", f"{_TESTS} MIN MAX FTZ AND OR")
    def _compare(t: Threads, m: Modifiers, p: str, q: str, a: str, b: str, other: str) -> None:
        x, y = (_flushed(t.real(operand, dtype), m) for operand in (a, b))
        if m[0] in ("MIN", "MAX"):
            # These start a double's fmin or fmax. `p` chooses x, and `q` says that both are NaN.
            if (m[1:], other) != (("AND",), "PT"):
                raise ExecutionError("only its use for fmin and fmax is known")
            t.set_predicate(p, x == (np.fmin if "MIN" in m else np.fmax)(x, y))
            t.set_predicate(q, np.isnan(x) & np.isnan(y))
        else:
            set_comparison(t, m, p, q, _holds(m, x, y), other)


_define("F", np.float32)
_define("D", np.float64)


@instruction("FSET", f"{_TESTS} BF AND")
def _compare_to_float(t: Threads, m: Modifiers, d: str, a: str, b: str, other: str) -> None:
    t.set(d, (_holds(m, t.real(a), t.real(b)) & t.predicate(other)).astype(np.float32))


@instruction("FSEL")
def _select(t: Threads, m: Modifiers, d: str, a: str, b: str, p: str) -> None:
    t.set(d, np.where(t.predicate(p), t.real(a), t.real(b)))


@instruction("FMNMX", "NAN")
def _extremum(t: Threads, m: Modifiers, d: str, a: str, b: str, p: str) -> None:
    x, y = t.real(a), t.real(b)
    smaller = np.minimum(x, y) if "NAN" in m else np.fmin(x, y)
    larger = np.maximum(x, y) if "NAN" in m else np.fmax(x, y)
    t.set(d, np.where(t.predicate(p), smaller, larger))


@instruction("FCHK")
def _check_division(t: Threads, m: Modifiers, p: str, a: str, b: str) -> None:
    """Sends a division to its slow path, if the fast one could overflow or underflow."""
    x, y = np.abs(t.real(a)), np.abs(t.real(b))
    is_safe = [(size > 2.0**-100) & (size < 2.0**100) for size in (x, y, x / y)]
    t.set_predicate(p, ~np.all(is_safe, 0))


@instruction("MUFU", " ".join([*_FUNCTIONS, "RCP64H RSQ64H"]))
def _special_function(t: Threads, m: Modifiers, d: str, a: str) -> None:
    function = _FUNCTIONS[m[0][:3]]
    if m[0].endswith("64H"):  # It takes and gives the high word of a double.
        return t.set(d, function((t.unsigned(a) << 32).view(np.float64)).view(np.uint64) >> 32)
    t.set(d, _rounded(function(_flushed(t.real(a), ("FTZ",)).astype(float)), np.float32, ("FTZ",)))


@instruction("I2F I2FP", "F32 U32 S32 RP")
def _from_integer(t: Threads, m: Modifiers, d: str, a: str) -> None:
    t.set(d, _rounded(t.integer(a, m).astype(float), np.float32, m))


@instruction("F2I", "FTZ U32 TRUNC NTZ")
def _to_integer(t: Threads, m: Modifiers, d: str, a: str) -> None:
    limits = np.iinfo(np.uint32 if "U32" in m else np.int32)
    whole = (np.trunc if "TRUNC" in m else np.rint)(np.nan_to_num(t.real(a).astype(float)))
    t.set(d, whole.clip(limits.min, limits.max).astype(np.int64))


@instruction("F2FP", "BF16 F16 F32 PACK_AB")
def _pack_halves(t: Threads, m: Modifiers, d: str, a: str, b: str) -> None:
    dtype = jnp.bfloat16 if "BF16" in m else np.float16
    high, low = (t.real(x).astype(dtype).view(np.uint16).astype(np.uint32) for x in (a, b))
    t.set(d, high << 16 | low)


@instruction("HADD2", "F32")
def _widen_half(t: Threads, m: Modifiers, d: str, a: str, b: str) -> None:
    name, _, half = b.partition(".")
    if not m or a != "-RZ":
        raise ExecutionError("only its use to widen a float16 is known")
    bits = t.unsigned(name) >> {"H0_H0": 0, "H1_H1": 16}[half]
    t.set(d, bits.astype(np.uint16).view(np.float16).astype(np.float32))


@instruction("HFMA2", "MMA")
def _load_immediate(t: Threads, m: Modifiers, d: str, a: str, b: str, bits: str, _: str) -> None:
    if (a, b) != ("-RZ", "RZ"):
        raise ExecutionError("only its use to load a constant is known")
    t.set(d, t.unsigned(bits))
