"""The statements of a kernel's functions, and an estimate of their cost on each platform."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxscan._compiler.kernel.arrays import Access, Local, Shape, Stored, accesses_in
from jaxscan._compiler.scalar.cost import cost
from jaxscan._compiler.scalar.graph import Node, ancestry
from jaxscan._compiler.tensor.step import Name

# Rows are padded for, and costs are counted in, the widest vectors. So the source is the same for
# every instruction set.
LANES = 16
WARP = 32
# These are the operations that it takes to start and end a nest, and to merge the lanes of a total.
_NEST_COST = {"cpu": 8, "cuda": 40}
_MERGE_COST = 16
_TYPICAL_THREADS = 128


class Store(NamedTuple):
    target: Access
    value: Node
    offset: Node | None = None  # A scatter adds this to the target's address.


class Fold(NamedTuple):
    """A total for each element, whose parts are the inputs ("total", i) and ("other", i)."""

    dims: tuple[int, ...]  # The terms lie along these axes of the nest.
    identity: list[Node]
    update: list[Node]  # This is the total after one more term.
    merge: list[Node]  # This joins two totals.
    results: list[Store]  # These follow the last term.
    # The terms go to this many totals, in the order of summation.py. None allows any order.
    partial_count: int | None


@dataclasses.dataclass(frozen=True)
class Nest:
    shape: Shape
    stores: list[Store]  # These are made for each element of the shape.
    fold: Fold | None = None
    lanes: int | None = None  # The lanes of a vector go along this axis.

    @property
    def roots(self) -> list[Node]:
        stored = [x for _, *nodes in self.stores for x in nodes if x is not None]
        return stored + (self.fold.update if self.fold else [])

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestry(self.roots)

    @property
    def targets(self) -> list[Access]:
        return [x.target for x in self.stores + (self.fold.results if self.fold else [])]

    @property
    def locals(self) -> list[Local]:
        return [x.local for x in accesses_in(self.nodes) + self.targets]

    @property
    def folded(self) -> tuple[int, ...]:
        return self.fold.dims if self.fold else ()

    @property
    def outputs(self) -> int:
        return math.prod(n for d, n in enumerate(self.shape) if d not in self.folded)

    def stride(self, access: Access) -> int:
        return 0 if self.lanes is None else access.strides[self.lanes]

    def is_uniform(self, node: Node) -> bool:
        """Whether all the lanes have the same value."""
        return not any(map(self.stride, accesses_in(ancestry([node]))))

    def cost(self, platform: str) -> int:
        columns = 1 if self.lanes is None else self.shape[self.lanes]
        size, merges = math.prod(self.shape), self.outputs * (self.lanes in self.folded)
        operations = cost(self.nodes) + len(self.stores)
        partial_count = self.fold.partial_count if self.fold and merges else None
        if platform == "cuda":
            operations += len(accesses_in(self.nodes))
            width = partial_count or WARP
            threads = self.outputs * (width if merges else 1)
            terms = size // self.outputs
            each = terms // columns * -(-columns // width) if merges else terms
            each = each * operations + _MERGE_COST * bool(merges)
            return _NEST_COST[platform] + -(-threads // _TYPICAL_THREADS) * each
        width = min(partial_count or LANES, LANES)
        vectors, slow = size // columns * -(-columns // width), 2 * min(columns, width)
        gathers = [(x.args[0].value, x.args[1]) for x in self.nodes if x.op == "gather"]
        moved = gathers + [(x.target, x.offset) for x in self.stores]
        operations += slow * sum(
            self.stride(x) not in (0, 1) or (offset is not None and not self.is_uniform(offset))
            for x, offset in moved
        )
        results = self.fold.results if self.fold and not merges else []
        finishing = sum(1 if self.stride(x.target) in (0, 1) else slow for x in results)
        vectors_out = self.outputs // columns * -(-columns // LANES)
        return (
            _NEST_COST[platform]
            + vectors * operations
            + vectors_out * finishing
            + merges * _MERGE_COST
        )


class Transposition(NamedTuple):
    """A copy, on the CPU, from words that are adjacent along `rows` to ones along `columns`."""

    shape: Shape
    rows: int
    columns: int
    source: Access
    target: Access

    @property
    def locals(self) -> list[Local]:
        return [self.source.local, self.target.local]

    def cost(self, _: str) -> int:
        return transposition_cost(self.shape, self.rows, self.columns)


def transposition_cost(shape: Shape, *dims: int) -> int:
    sides = [shape[d] for d in dims]
    squares = math.prod(shape) // math.prod(sides) * math.prod(-(-n // LANES) for n in sides)
    return _NEST_COST["cpu"] + squares * 4 * sum(min(n, LANES) for n in sides)


class Call(NamedTuple):
    """A function of csrc/core/linalg.h, on each matrix in some arrays of matrices."""

    function: str
    options: tuple[bool, ...]
    matrices: list[Stored]

    @property
    def locals(self) -> list[Local]:
        return [x.local for matrix in self.matrices for x in matrix.accesses]

    def cost(self, platform: str) -> int:
        *batch, rows, columns = self.matrices[0].shape
        steps = rows if self.function == "triangular_solve" else min(rows, columns)
        if platform == "cuda":
            each = 4 * _NEST_COST[platform] + 8 * (rows + rows * columns // _TYPICAL_THREADS)
        else:
            each = 4 * _NEST_COST[platform] + 3 * rows * -(-columns // LANES)
        return math.prod(batch) * steps * each * len(self.matrices[0].accesses) ** 2


class Transfer(NamedTuple):
    """A copy between a local and a parameter, a carry or a checkpoint in XLA's memory."""

    name: Name
    local: Local

    @property
    def locals(self) -> list[Local]:
        return [self.local]

    def cost(self, _: str) -> int:
        return self.local.rows * -(-self.local.columns // LANES)


Statement = Nest | Transposition | Call | Transfer


def aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit
