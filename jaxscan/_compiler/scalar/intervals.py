"""Bounds the values of integer expressions, so that a test with a known outcome can be dropped.

JAX wraps a negative index and then clamps it. Neither is needed for an index such as `i % n`,
`i & 255`, or an entry of a constant table.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np


class Interval(NamedTuple):
    low: int
    high: int  # This value is included.

    def hull(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)


class Expression(Protocol):
    """The parts of a graph's node that its interval depends on."""

    op: str
    dtype: np.dtype
    value: Any
    interval: Interval | None

    @property
    def args(self) -> tuple[Expression, ...]: ...


@functools.cache
def _of_type(dtype: np.dtype) -> Interval:
    return Interval(np.iinfo(dtype).min, np.iinfo(dtype).max)


def interval_of(node: Expression) -> Interval | None:
    """Returns None unless the node is an integer. Its arguments must have their intervals."""
    if node.dtype.kind not in "iu":
        return None
    whole, found = _of_type(node.dtype), _unwrapped(node)
    return found if found and whole.hull(found) == whole else whole


def _unwrapped(node: Expression) -> Interval | None:
    """Bounds the result that a type of unlimited width would have."""
    match node.op, [x.interval for x in node.args]:
        case "constant", _:
            return Interval(int(node.value), int(node.value))
        case "look_up", _:
            return Interval(min(node.value), max(node.value))
        case "bitcast" | "convert", [given]:
            return given
        case "add", [Interval() as a, Interval() as b]:
            return a.plus(b)
        case "mul", [Interval() as a, Interval() as b]:
            corners = [x * y for x in a for y in b]
            return Interval(min(corners), max(corners))
        case "max" | "min", [Interval() as a, Interval() as b]:
            return Interval(*map(max if node.op == "max" else min, a, b))
        case "and", [Interval() as a, Interval() as b] if max(a.low, b.low) >= 0:
            return Interval(0, min(x.high for x in (a, b) if x.low >= 0))
        case "shift_right", [Interval() as a, Interval(bits, most)] if bits == most:
            return Interval(a.low >> bits, a.high >> bits)
        case "rem", [Interval() as a, Interval() as b]:  # The divisor is a positive constant.
            return Interval(0 if a.low >= 0 else 1 - b.high, b.high - 1)
        case "select", [_, Interval() as yes, Interval() as no]:
            return _of_wrapped_index(*node.args) or yes.hull(no)
    return None


def _of_wrapped_index(mask: Expression, yes: Expression, no: Expression) -> Interval | None:
    """Bounds `i + n if i < 0 else i`, which ends both a remainder and an index in JAX."""
    if mask.op != "lt" or mask.args[0] is not no or mask.args[1].interval != (0, 0):
        return None
    if yes.op != "add" or no not in yes.args:
        return None
    index, size = no.interval, yes.args[yes.args[0] is no].interval
    assert index is not None
    assert size is not None
    return Interval(index.low, -1).plus(size).hull(Interval(0, index.high))


def decide[T: Expression](op: str, a: T, b: T) -> T | bool | None:
    """Returns the result of a comparison or an extremum, if the intervals leave no doubt of it."""
    if a.interval is None or b.interval is None:
        return None
    if op == "lt" and (a.interval.high < b.interval.low or b.interval.high <= a.interval.low):
        return a.interval.high < b.interval.low
    if op in ("max", "min"):
        for smaller, larger in ((a, b), (b, a)):
            if smaller.interval.high <= larger.interval.low:  # type: ignore[union-attr]
                return larger if op == "max" else smaller
    return None
