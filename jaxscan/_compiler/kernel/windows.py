"""Reads and updates windows of lazy arrays, at offsets that the kernel computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscan._compiler.kernel.arrays import Access, Lazy, Shape
from jaxscan._compiler.kernel.builder import Builder
from jaxscan._compiler.scalar.graph import BOOL, I32, Node


class Windows(NamedTuple):
    """Some windows of an array, which together have this shape."""

    shape: Shape
    axes: list[int | None]  # Each axis of the array goes along this axis of the windows, if any.
    starts: dict[int, Node]  # The windows start here along some axes of the array,
    max_start: dict[int, int]  # which is at most here.
    inside: Node  # This says whether the starts needed no clamping.

    def corner(self, access: Access) -> Access:
        """Returns the access that the windows would be, if they all started at 0."""
        axes = [d if d is not None and self.shape[d] > 1 else None for d in self.axes]
        return access.along(axes, len(self.shape))

    def offset(self, access: Access) -> Node:
        zero = self.inside.graph.constant(0, I32)
        return sum((x * access.strides[d] for d, x in self.starts.items()), zero)

    def span(self, access: Access) -> int | None:
        distances = [access.strides[d] * max_start for d, max_start in self.max_start.items()]
        return sum(distances) + 1 if min(distances, default=0) >= 0 else None

    def read(self, x: Lazy) -> Lazy:
        return x.gathered(
            self.shape, lambda access: (self.corner(access), self.offset(access), self.span(access))
        )


def make_windows(
    builder: Builder, array: Shape, shape: Shape, axes: list[int | None], starts: dict[int, Lazy]
) -> Windows:
    """Each of the starts must have the windows' shape."""
    clamped, max_start, inside = {}, {}, builder.graph.constant(True, BOOL)
    for d, start in starts.items():
        index = (builder.store(start) if start.distinct_size < np.prod(shape) else start).scalar
        size = 1 if axes[d] is None else shape[axes[d]]  # type: ignore[index]
        max_start[d] = array[d] - size
        within = index.maximum(0).minimum(max_start[d])
        clamped[d], inside = within.convert(I32), inside & within.equals(index)
    return Windows(shape, axes, clamped, max_start, inside)


def update_windows(
    builder: Builder,
    array: Lazy,
    windows: Windows,
    serial: Sequence[int],
    update_element: Callable[[Any], Any],
) -> Lazy:
    """Returns a copy of an array in which `update_element` has mapped each element of the windows.

    Two elements may be at the same place only if they differ along the axes `serial`.
    """
    result = builder.copy(array)
    old = windows.read(builder.read(result))
    target, offset = (
        result.changed(windows.shape, windows.corner),
        windows.offset(result.accesses[0]),
    )
    builder.in_order(target, old.holding(update_element(old.scalar)), serial, offset)
    return builder.read(result)
