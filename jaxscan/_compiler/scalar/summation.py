"""The order in which a loop's kernels add the terms of a sum of floats.

It depends on the extents of the summed axes alone, so every layout gives the same bits. The longest
axis is iterated last, and the term at index i of it goes to partial sum i % `partial_count`. Then
the upper half of the partial sums is added to the lower half, until one remains.

csrc/cpu/loop/nests.h and csrc/cuda/loop/nests.h implement the same order for arrays in memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from jaxscan._compiler.scalar.complex import Complex

# These tag the additions of a long sum, so that statements can be ordered around it.
TERM, TOTAL = "term", "total"
_MAX_PARTIAL_SUMS = 32  # A warp has this many lanes.

Term = tuple[Any, ...]  # One scalar, or two to be multiplied.


def order_summed_axes(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    """Returns `dims` with the longest axis moved to the end."""
    longest = sorted(dims, key=shape.__getitem__)[-1:]
    return [d for d in dims if d not in longest] + longest


def count_partial_sums(extents: Sequence[int], is_complex: bool = False) -> int:
    """Returns a power of two. Merging that many partial sums adds at most 1/8 to the operations.

    A complex sum has half as many, since each takes two registers.
    """
    term_count = math.prod(extents) // (2 if is_complex else 1)
    count = max(min(term_count // 8, 4) if term_count >= 16 else 1, term_count // 32)
    return 1 << min(count, max(extents, default=1), _MAX_PARTIAL_SUMS).bit_length() - 1


def add_in_order(terms: Sequence[Term], tag: str | None = None) -> Any:
    def add_term(total: Any, term: Term) -> Any:
        if len(term) == 1:
            return total.add_tagged(term[0], tag)
        return term[0].multiply_add(term[1], total, tag=tag)

    first = terms[0][0] if len(terms[0]) == 1 else terms[0][0] * terms[0][1]
    return functools.reduce(add_term, terms[1:], first)


def add_partial_sums(terms: Sequence[Term], extents: Sequence[int]) -> Any:
    """`terms` lie along axes of these `extents`, in row-major order. The longest axis is last."""
    count = count_partial_sums(extents, isinstance(terms[0][0], Complex))
    if len(terms) > 1:  # As in XLA, the sum starts at 0, and so is never -0.
        terms = [(add_in_order([(terms[0][0].like(0),), terms[0]]),), *terms[1:]]
    if count == 1:
        return add_in_order(terms)
    groups: list[list[Term]] = [[] for _ in range(count)]
    for i, term in enumerate(terms):
        groups[i % extents[-1] % count].append(term)
    sums = [add_in_order(group, TERM) for group in groups]
    while half := len(sums) // 2:
        tag = TOTAL if half == 1 else None
        sums = [x.add_tagged(y, tag) for x, y in zip(sums[:half], sums[half:], strict=True)]
    return sums[0]
