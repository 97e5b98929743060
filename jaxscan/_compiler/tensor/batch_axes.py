"""Infers which axes of a combine's arrays are batch axes, whose elements never interact.

In `a @ b` on arrays of shape (N, 2, 2), the first axis is a batch axis, and the others are
*coupled*. The combine can then be compiled for one 2x2 problem, and the kernel spreads the N
problems over its SIMD lanes or threads.

An axis may be only partly a batch axis. An axis of 4 P that is sliced into four blocks has a
coupled *factor* of 4 and a batch factor of P. So the analysis works on factors, each of which is a
range of strides in the flattened array. Each equation *links* the factors that it carries through
unchanged, and *couples* those that it mixes. A set of linked factors is a batch axis unless one of
them is coupled, or two are in the same array.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.ir import Variable


class Span(NamedTuple):
    """The factors of a variable from stride `low` up to `low * size`."""

    variable: Variable
    low: int
    size: int

    @property
    def high(self) -> int:
        return self.low * self.size

    def below(self, size: int) -> Span:
        return Span(self.variable, self.low, size)

    def above(self, size: int) -> Span:
        return Span(self.variable, self.low * size, self.size // size)


class AxisFactor(NamedTuple):
    size: int
    batch_axis: Hashable  # This labels the batch axis that it belongs to. None means coupled.


class MeshAxis(NamedTuple):
    """Inside `shard_map`, this labels a batch axis whose elements are on different devices."""

    name: Hashable


def axis(variable: Variable, d: int) -> Span:
    return Span(variable, math.prod(variable.shape[d + 1 :]), variable.shape[d])


def whole(variable: Variable) -> Span:
    return Span(variable, 1, math.prod(variable.shape))


class Constraints:
    def __init__(self, is_loop: bool = False) -> None:
        """In the step of a loop, an axis that floats are summed over may remain a batch axis."""
        self.is_loop = is_loop
        self.links: list[tuple[Span, Span]] = []
        self.coupled: list[Span] = []

    def link(self, first: Span, second: Span) -> None:
        """Links two spans, unless their sizes differ, in which case one of them broadcasts."""
        if first.size == second.size > 1:
            self.links.append((first, second))

    def link_axes(self, a: Variable, of_a: Iterable[int], b: Variable, of_b: Iterable[int]) -> None:
        for d, e in zip(of_a, of_b, strict=True):
            self.link(axis(a, d), axis(b, e))

    def link_blocks(self, spans: list[Span], *offsets: int) -> None:
        """Links spans whose indices differ by offsets, within the blocks that those keep whole."""
        block = math.gcd(*offsets, *(span.size for span in spans))
        for span in spans:
            self.link(spans[0].below(block), span.below(block))
            self.couple(span.above(block))

    def couple(self, span: Span) -> None:
        if span.size > 1:
            self.coupled.append(span)

    def couple_axes(self, variable: Variable, dims: Iterable[int]) -> None:
        for d in dims:
            self.couple(axis(variable, d))

    def sum_over(self, result: Variable, *terms: tuple[Variable, Sequence[int]]) -> None:
        """Each of `terms` is an array, and those of its axes that the sum runs over."""
        for variable, dims in terms:
            if self.is_loop and is_inexact(result):
                self.link_axes(*terms[0], variable, dims)
            else:
                self.couple_axes(variable, dims)


class BatchAxes:
    def __init__(self, variables: Iterable[Variable], constraints: Constraints) -> None:
        self._factors = {x: _split(x, cuts) for x, cuts in _cuts(variables, constraints).items()}
        self._parents: dict[Span, Span] = {}
        coupled = [x for factors in self._factors.values() for x in factors if not factors[x]]
        for span in constraints.coupled:
            coupled += self._within(span)
        for pair in constraints.links:
            first, second = map(self._within, pair)
            places = [
                [(factor.low / span.low, factor.size) for factor in factors]
                for span, factors in zip(pair, (first, second), strict=True)
            ]
            if places[0] != places[1] or math.prod(factor.size for factor in first) != pair[0].size:
                coupled += first + second
                continue
            for a, b in zip(first, second, strict=True):
                self._parents[self._root(a)] = self._root(b)

        self._coupled = set(map(self._root, coupled))
        for factors in self._factors.values():
            counts = collections.Counter(map(self._root, factors))
            self._coupled.update(root for root, count in counts.items() if count > 1)
        self._numbers: dict[Span, int] = {}
        self._shapes: dict[Variable, tuple[int, ...]] = {}

    def factors(self, variable: Variable, d: int) -> list[AxisFactor]:
        """Returns the factors of one axis, from the outermost."""
        span = axis(variable, d)
        return [
            AxisFactor(
                min(factor.high, span.high) // max(factor.low, span.low), self._batch_axis(factor)
            )
            for factor in reversed(self._within(span) if span.size > 1 else [])
        ]

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """Returns the shape of one batch element."""
        if variable not in self._shapes:
            self._shapes[variable] = tuple(
                math.prod(
                    size for size, batch_axis in self.factors(variable, d) if batch_axis is None
                )
                for d in range(len(variable.shape))
            )
        return self._shapes[variable]

    def positions(self, variable: Variable, d: int) -> np.ndarray:
        """Returns the indices along an axis that belong to the first batch element."""
        found = np.zeros(1, int)
        for size, batch_axis in self.factors(variable, d):
            found = (found[:, None] * size + np.arange(size if batch_axis is None else 1)).ravel()
        return found

    def alias(self, new: Variable, old: Variable) -> None:
        """Gives a new variable the batch axes of another."""
        self._factors[new] = self._factors[old]

    def span(self, batch_axis: Hashable) -> Span:
        """Returns one of the factors that make up a batch axis. Coupling it couples them all."""
        return next(root for root, number in self._numbers.items() if number == batch_axis)

    def _batch_axis(self, factor: Span) -> int | None:
        root = self._root(factor)
        return None if root in self._coupled else self._numbers.setdefault(root, len(self._numbers))

    def _within(self, span: Span) -> list[Span]:
        factors = self._factors[span.variable]
        return [factor for factor in factors if factor.low < span.high and span.low < factor.high]

    def _root(self, factor: Span) -> Span:
        root = factor
        while self._parents.get(root, root) != root:
            root = self._parents[root]
        while factor != root:
            self._parents[factor], factor = root, self._parents[factor]
        return root


def _cuts(variables: Iterable[Variable], constraints: Constraints) -> dict[Variable, set[int]]:
    """Finds the strides of each variable at which a span that it is linked to starts or ends."""
    cuts: dict[Variable, set[int]] = {x: {1} for x in variables}
    partners = collections.defaultdict(list)
    spans = [axis(x, d) for x in cuts for d in range(len(x.shape))] + constraints.coupled
    for pair in constraints.links:
        for linked, other in (pair, pair[::-1]):
            partners[linked.variable].append((linked, other))
            spans.append(linked)
    pending = [(span.variable, cut) for span in spans for cut in (span.low, span.high)]
    while pending:
        variable, cut = pending.pop()
        if cut in cuts[variable]:
            continue
        cuts[variable].add(cut)
        for linked, other in partners[variable]:
            if cut % linked.low == 0 and linked.high % cut == 0:
                pending.append((other.variable, cut // linked.low * other.low))
    return cuts


def _split(variable: Variable, cuts: set[int]) -> dict[Span, bool]:
    """Maps each factor, from the innermost, to whether all the cuts inside it nest."""
    nested = sorted(a for a in cuts if all(a % b == 0 or b % a == 0 for b in cuts))
    return {
        Span(variable, low, high // low): not any(low < cut < high for cut in cuts)
        for low, high in itertools.pairwise(nested)
    }


Axes = frozenset[Hashable]
NONE: Axes = frozenset()
