"""Instructions on integers, bits and predicates.

NVIDIA documents the opcodes but not their operands. A destination comes first, and any predicates
right after it receive carries. Predicates at the end are carries in.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import numpy as np

from tools.sass.threads import WARP, Threads, apply_prefix, instruction, is_predicate, parse_source

Modifiers = tuple[str, ...]

COMPARISONS = {x: getattr(operator, x.lower()) for x in ("EQ", "NE", "LT", "LE", "GT", "GE")}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def _with_carries(t: Threads, operands: Modifiers) -> tuple[list[str], list[str], Any]:
    """Returns the predicates that receive carries, the sources, and the sum of the carries in."""
    outgoing = list(itertools.takewhile(is_predicate, operands))
    rest = operands[len(outgoing) :]
    incoming = sum(t.predicate(x).astype(np.uint64) for x in rest if is_predicate(x))
    return outgoing, [x for x in rest if not is_predicate(x)], incoming


def _set_sum(t: Threads, target: str, carries: list[str], total: np.ndarray) -> None:
    t.set(target, total)
    for count, name in enumerate(carries):
        t.set_predicate(name, total >> 32 > count)


def set_comparison(t: Threads, m: Modifiers, p: str, q: str, holds: Any, other: str) -> None:
    """Joins the outcome with another predicate into `p`, and its negation into `q`."""
    join, given = next(_LOGIC[x] for x in m if x in _LOGIC), t.predicate(other)
    t.set_predicate(p, join(holds, given))
    t.set_predicate(q, join(~holds, given))


def _look_up(table: str, *inputs: np.ndarray) -> np.ndarray:
    """Applies a truth table of three inputs, bit by bit. The first input picks the table's half."""
    result = np.zeros_like(inputs[0])
    for row, bits in enumerate(itertools.product((False, True), repeat=3)):
        if int(table, 0) >> row & 1:
            terms = (x if bit else ~x for x, bit in zip(inputs, bits, strict=True))
            result |= functools.reduce(operator.and_, terms)
    return result


@instruction("MOV UMOV R2UR")
def _move(t: Threads, m: Modifiers, d: str, a: str) -> None:
    t.set(d, t.unsigned(a))


@instruction("S2R S2UR")
def _special_register(t: Threads, m: Modifiers, d: str, name: str) -> None:
    # The last is the block's place in its cluster, and there are no clusters.
    of_thread = {"SR_TID.X": t.index, "SR_LANEID": t.index % WARP}
    t.set(d, {**of_thread, "SR_CTAID.X": t.block, "SR_CgaCtaId": 0}[name])


@instruction("CS2R")
def _clear_pair(t: Threads, m: Modifiers, d: str, name: str) -> None:
    t.set_pair(d, t.pair({"SRZ": "RZ"}[name]))


@instruction("SEL USEL")
def _select(t: Threads, m: Modifiers, d: str, a: str, b: str, p: str) -> None:
    t.set(d, np.where(t.predicate(p), t.unsigned(a), t.unsigned(b)))


@instruction("IADD3 UIADD3 VIADD", "X")
def _add(t: Threads, m: Modifiers, d: str, *operands: str) -> None:
    carries, terms, incoming = _with_carries(t, operands)
    _set_sum(t, d, carries, sum(map(t.unsigned, terms)) + incoming)


# MOV, IADD and SHL only remark that the operands make it a move, a sum or a shift.
@instruction("IMAD UIMAD", "WIDE HI X U32 MOV IADD SHL")
def _multiply_add(t: Threads, m: Modifiers, d: str, *operands: str) -> None:
    carries, (a, b, c), incoming = _with_carries(t, operands)
    product = (t.integer(a, m) * t.integer(b, m)).view(np.uint64)
    if "WIDE" not in m and "HI" not in m:
        return _set_sum(t, d, carries, (product & 0xFFFFFFFF) + t.unsigned(c) + incoming)
    partial = product + t.wide(c)
    total = partial + incoming
    for name in carries:
        t.set_predicate(name, (partial < product) | (total < partial))
    return t.set_pair(d, total) if "WIDE" in m else t.set(d, total >> 32)


@instruction("LEA ULEA", "HI X SX32")
def _shift_add(t: Threads, m: Modifiers, d: str, *operands: str) -> None:
    """Shifts a 64-bit value left, and adds its low or its high word to another operand.

    A prefix of the first source applies to the shifted word, so `-low` carries if that word is 0.
    """
    carries, (low, addend, *high, shift), incoming = _with_carries(t, operands)
    prefix, low = parse_source(low)
    value = t.unsigned(low)
    if "SX32" in m:
        value = t.integer(low, ()).view(np.uint64)
    elif high:
        value |= t.unsigned(high[0]) << 32
    word = (value << int(shift, 0)) >> (32 * ("HI" in m)) & 0xFFFFFFFF
    _set_sum(t, d, carries, apply_prefix(prefix, word) + t.unsigned(addend) + incoming)


@instruction("SHF USHF", "L R W HI U32 S32 U64 S64")
def _funnel_shift(t: Threads, m: Modifiers, d: str, low: str, count: str, high: str) -> None:
    width = 64 if "U64" in m or "S64" in m else 32
    bits = t.unsigned(count) % width if "W" in m else np.minimum(t.unsigned(count), width)
    value = t.unsigned(low) | t.unsigned(high) << 32
    if "S32" in m or "S64" in m:
        value, bits = value.view(np.int64), bits.view(np.int64)
    t.set(d, (value << bits if "L" in m else value >> bits) >> (32 * ("HI" in m)))


@instruction("FLO UFLO", "U32 SH")
def _find_leading_one(t: Threads, m: Modifiers, d: str, a: str) -> None:
    """Gives the place of the highest bit that is set, or -1. With SH it counts from the top."""
    place = np.frexp(t.integer(a, m))[1] - 1
    t.set(d, np.where(place < 0, -1, 31 - place if "SH" in m else place))


@instruction("IABS")
def _absolute(t: Threads, m: Modifiers, d: str, a: str) -> None:
    t.set(d, np.abs(t.integer(a, m)))


@instruction("VIMNMX VIMNMX3", "U32 RELU")
def _extremum(t: Threads, m: Modifiers, d: str, *operands: str) -> None:
    values = [t.integer(x, m) for x in operands[:-1]]
    best = np.where(t.predicate(operands[-1]), np.min(values, 0), np.max(values, 0))
    t.set(d, np.maximum(best, 0) if "RELU" in m else best)


@instruction("VIADDMNMX", "U32 RELU")
def _add_extremum(t: Threads, m: Modifiers, d: str, a: str, b: str, *rest: str) -> None:
    t.set("R_sum", t.unsigned(a) + t.unsigned(b))
    _extremum(t, m, d, "R_sum", *rest)


@instruction("ISETP UISETP", "EQ NE LT LE GT GE U32 AND OR XOR EX")
def _compare(t: Threads, m: Modifiers, p: str, q: str, a: str, b: str, *rest: str) -> None:
    x, y = t.integer(a, m), t.integer(b, m)
    holds = COMPARISONS[m[0]](x, y)
    if "EX" in m:  # These are high words. Where they are equal, the low words have decided.
        holds = np.where(x == y, t.predicate(rest[1]), holds)
    set_comparison(t, m, p, q, holds, rest[0])


@instruction("LOP3 ULOP3", "LUT")
def _logic(t: Threads, m: Modifiers, *operands: str) -> None:
    *nonzero, d, a, b, c, table, other = operands
    result = _look_up(table, *map(t.unsigned, (a, b, c))) & 0xFFFFFFFF
    t.set(d, result)
    for name in nonzero:
        t.set_predicate(name, (result != 0) | t.predicate(other))


@instruction("PLOP3 UPLOP3", "LUT")
def _predicate_logic(t: Threads, m: Modifiers, p: str, q: str, *operands: str) -> None:
    inputs = list(map(t.predicate, operands[:3]))
    for name, table in zip((p, q), operands[3:], strict=True):
        t.set_predicate(name, _look_up(table, *inputs))


@instruction("PRMT UPRMT")
def _permute(t: Threads, m: Modifiers, d: str, a: str, selector: str, b: str) -> None:
    """Each nibble of the selector picks a byte, and its top bit spreads that byte's sign."""
    places = np.arange(4, dtype=np.uint64)[:, None]
    nibbles = t.unsigned(selector) >> 4 * places
    picked = (t.unsigned(a) | t.unsigned(b) << 32) >> 8 * (nibbles & 7) & 0xFF
    t.set(d, (np.where(nibbles & 8, (picked >> 7) * 0xFF, picked) << 8 * places).sum(0))


@instruction("P2R")
def _save_predicates(t: Threads, m: Modifiers, d: str, _: str, a: str, mask: str) -> None:
    bits = sum(t.predicate(f"P{i}").astype(np.uint64) << i for i in range(7))
    t.set(d, bits & t.unsigned(mask) | t.unsigned(a) & ~t.unsigned(mask))
