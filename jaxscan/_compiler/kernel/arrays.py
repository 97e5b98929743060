"""An array of one problem, as an expression of arrays in memory.

Elementwise operations only extend the expression, and a transposition, slice or broadcast only
changes the strides at which it reads. So these are fused into whichever loop needs their result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.cost import cost
from jaxscan._compiler.scalar.fma import contract, products
from jaxscan._compiler.scalar.graph import BOOL, Barrier, Node, Substitution, ancestry

Shape = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Local:
    """Some of the kernel's own memory. It has rows of `columns` words, which are `pitch` apart."""

    dtype: np.dtype
    rows: int
    columns: int
    pitch: int
    is_fixed: bool  # It is written once, before the first step.

    @property
    def bytes(self) -> int:
        return self.rows * self.pitch * self.dtype.itemsize


class Access(NamedTuple):
    """Says which word of a local goes with each element of an array. It names an input node."""

    local: Local
    offset: int
    strides: Shape
    is_address: bool = False  # The node is not the word, but the place from which a gather counts.

    def addresses(self, shape: Shape) -> np.ndarray:
        grids = np.indices(shape, sparse=True)
        steps = (grid * stride for grid, stride in zip(grids, self.strides, strict=True) if stride)
        return np.broadcast_to(sum(steps, self.offset), shape)

    def fitted(self, addresses: np.ndarray) -> Access | None:
        """Returns the access to these words of the same local, if they are evenly spaced."""
        distinct = addresses[tuple(slice(None if n else 1) for n in addresses.strides)]
        first = int(addresses.flat[0])
        strides = tuple(
            int(distinct[(0,) * d + (1,)].flat[0]) - first if n > 1 else 0
            for d, n in enumerate(distinct.shape)
        )
        access = self._replace(offset=first, strides=strides)
        return access if np.array_equal(access.addresses(distinct.shape), distinct) else None

    def along(self, dims: Sequence[int | None], rank: int) -> Access:
        """Moves each axis to one of `rank` new axes. None keeps only an axis's first element."""
        moved = {d: n for d, n in zip(dims, self.strides, strict=True) if d is not None}
        return self._replace(strides=tuple(moved.get(d, 0) for d in range(rank)))

    def flipped(self, d: int, size: int) -> Access:
        strides = tuple(-n if e == d else n for e, n in enumerate(self.strides))
        return self._replace(offset=self.offset + (size - 1) * self.strides[d], strides=strides)


def accesses_in(nodes: Iterable[Node]) -> list[Access]:
    return [x.value for x in nodes if x.op == "input" and isinstance(x.value, Access)]


def substitute(roots: Sequence[Node], change: Callable[[Access], Access | Node]) -> list[Node]:
    """Copies expressions, with another access or a whole expression in place of each access."""

    def replace(node: Node) -> Node:
        new = change(node.value) if isinstance(node.value, Access) else node
        return node.graph.input(new, node.dtype) if isinstance(new, Access) else new

    return list(map(Substitution(replace, roots[0].graph), roots)) if roots else []


def contracted(roots: Sequence[Node], operands: Collection[Node] = ()) -> list[Node]:
    """Fuses every product that it can into a sum. The `operands` have had that done."""
    nodes = ancestry(roots, lambda x: x not in operands)
    return list(map(contract(nodes, dict(products(nodes))).__getitem__, roots))


@dataclasses.dataclass(frozen=True)
class Lazy:
    shape: Shape
    dtype: np.dtype  # This is JAX's type.
    scalar: Any  # This is one element: a node, a complex number or a key.

    @property
    def parts(self) -> list[Node]:
        return parts(self.scalar)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestry(self.parts)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        found = accesses_in(self.nodes)
        # Broadcasting relies on this.
        assert not any(x.strides[d] for x in found for d, n in enumerate(self.shape) if n == 1)
        return found

    @property
    def cost(self) -> int:
        """The operations for one element, beyond those that it would take to load it."""
        is_load = all(x.op != "gather" for x in self.nodes) and len(self.accesses) == 1
        return max(cost(self.nodes) - 2 * (self.dtype == BOOL and is_load), 0)

    @property
    def is_fixed(self) -> bool:
        return all(x.local.is_fixed for x in self.accesses)

    @property
    def distinct_shape(self) -> Shape:
        """The shape, with 1 for each axis along which the elements are the same."""
        return tuple(
            n if any(x.strides[d] for x in self.accesses) else 1 for d, n in enumerate(self.shape)
        )

    @property
    def distinct_size(self) -> int:
        return math.prod(self.distinct_shape)

    def holding(self, scalar: Any, dtype: np.dtype | None = None) -> Lazy:
        return Lazy(self.shape, self.dtype if dtype is None else dtype, scalar)

    def with_parts(self, nodes: Sequence[Node]) -> Lazy:
        return self.holding(dtypes.join_parts(nodes, self.dtype)[0])

    def rounded(self) -> Lazy:
        """Keeps a product from being fused into a sum, so that all its users see one value."""
        return self.with_parts(
            [x.barrier(Barrier.ROUNDED) if x.op == "mul" else x for x in self.parts]
        )

    def changed(self, shape: Shape, change: Callable[[Access], Access | Node]) -> Lazy:
        (scalar,) = dtypes.join_parts(substitute(self.parts, change), self.dtype)
        return Lazy(shape, self.dtype, scalar)

    def corner(self, shape: Shape) -> Lazy:
        """Returns the first elements along each axis."""
        dims = [d if n > 1 else None for d, n in enumerate(shape)]
        return self.changed(shape, lambda x: x.along(dims, len(shape)))

    def along(self, dims: Sequence[int | None], shape: Shape) -> Lazy:
        """Is like `Access.along`. The new axes, and those of size 1, are broadcast to `shape`."""
        if list(dims) == list(range(len(shape))):
            return self if shape == self.shape else Lazy(shape, self.dtype, self.scalar)
        return self.changed(shape, lambda x: x.along(dims, len(shape)))

    def gathered(
        self, shape: Shape, find: Callable[[Access], tuple[Access, Node, int | None]]
    ) -> Lazy:
        """`find` maps each access to a new one, the offset from that at which to read, and a bound.

        The offset is from 0 up to the bound, unless that is None. The array must be no gather.
        """

        def change(access: Access) -> Node:
            corner, offset, span = find(access)
            address = offset.graph.input(corner._replace(is_address=True), access.local.dtype)
            return offset.graph.make("gather", (address, offset), access.local.dtype, span)

        return self.changed(shape, change)

    def take(self, d: int, index: int) -> Lazy:
        """Returns one slice along an axis."""

        def change(x: Access) -> Access:
            strides = x.strides[:d] + x.strides[d + 1 :]
            return x._replace(offset=x.offset + index * x.strides[d], strides=strides)

        return self.changed(self.shape[:d] + self.shape[d + 1 :], change)

    def flipped(self, d: int) -> Lazy:
        return self.changed(self.shape, lambda x: x.flipped(d, self.shape[d]))

    def converted(self, dtype: np.dtype) -> Lazy:
        return (
            self if dtype == self.dtype else self.holding(dtypes.convert(self.scalar, dtype), dtype)
        )


class Stored(NamedTuple):
    """An array in memory, which can be written. It has an access for each part of its elements."""

    shape: Shape
    dtype: np.dtype
    accesses: list[Access]

    @property
    def fastest(self) -> int | None:
        strides = self.accesses[0].strides
        return strides.index(1) if 1 in strides else None

    def changed(self, shape: Shape, change: Callable[[Access], Access]) -> Stored:
        return Stored(shape, self.dtype, list(map(change, self.accesses)))
