"""Decides how a kernel addresses an array.

A kernel takes each array with its batch axes in one order. The coupled scalars of an element lie
either together at the end, or as *parts* with long contiguous rows between them (see `place`, in
csrc/core/view.h). XLA has to transpose an array that is in neither form.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxscan._compiler.associative.program import Port, Program
from jaxscan._compiler.associative.scalars import STEP
from jaxscan._compiler.tensor.batch_axes import AxisFactor

_MAX_PARTS = 9


class Limits(NamedTuple):
    """What the kernels can take. The native modules give the values."""

    min_row: int  # No CPU vector may span two rows, so a row must be as long as the widest.
    max_slots: int  # CUDA limits the size of a kernel's parameters, and so the number of arrays.


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an array's factors lie in the buffer that the kernel gets."""

    sizes: tuple[int, ...]  # There is one for each factor,
    batch_axes: tuple[Hashable, ...]  # and this is the batch axis of each.
    summed: int  # This many factors, the last, are batch axes that a result is summed over.
    order: tuple[int, ...]  # The buffer has the factors in this order,
    shape: tuple[int, ...]  # and this shape.

    @property
    def parts(self) -> int:
        return math.prod(self.shape[:-1:2])

    def to_buffer(self, x: Array) -> Array:
        return x.reshape(self.sizes).transpose(self.order).reshape(self.shape)

    def from_buffer(self, buffer: Array) -> Array:
        """The result has an axis for each of its factors."""
        return buffer.reshape([self.sizes[d] for d in self.order]).transpose(np.argsort(self.order))

    def total(self, x: Array) -> Array:
        return x.sum(range(x.ndim - self.summed, x.ndim)) if self.summed else x


def factors_of(port: Port, length: int, batch: Sequence[int]) -> list[AxisFactor]:
    """Returns the factors of a whole array. `batch` has the leading axes that vmap gave it."""
    leading = [AxisFactor(n, ("batch", d)) for d, n in enumerate(batch)]
    steps = AxisFactor(1 if port.per_line else length + port.window[1], STEP)
    return leading + [
        steps if factor.batch_axis == STEP else factor for factor in port.factored.factors
    ]


def lay_out(
    program: Program,
    length: int,
    batches: Mapping[Port, Sequence[int]],
    cuts: Mapping[Hashable, int],
    limits: Limits,
) -> tuple[dict[Port, Layout], int]:
    """Returns each port's layout in one shard, and the view's scanned axis, counted from the end.

    `cuts` has the number of shards along each batch axis that has several.
    """
    batch = np.broadcast_shapes(*batches.values())

    def factors(port: Port, extents: Sequence[int]) -> list[AxisFactor]:
        whole = factors_of(port, length, extents)
        return [AxisFactor(max(size // cuts.get(axis, 1), 1), axis) for size, axis in whole]

    def attempt(max_parts: int) -> dict[Port, Layout]:
        layouts = {}
        for port, extents in batches.items():
            given = factors(port, extents)
            full = factors(port._replace(factored=program.domain), batch)
            view = [axis for _, axis in full if axis is not None]
            missing = set(view) - {axis for _, axis in given} if port in program.outputs else ()
            summed = [factor for factor in full if factor.batch_axis in missing]
            layouts[port] = _layout(given + summed, len(summed), view, max_parts, limits.min_row)
        return layouts

    layouts = attempt(_MAX_PARTS)
    if sum(layout.parts for layout in layouts.values()) > limits.max_slots:
        layouts = attempt(1)
    batch_axes = [batch_axis for _, batch_axis in program.domain.factors if batch_axis is not None]
    return layouts, batch_axes.index(STEP) - len(batch_axes)


def _layout(
    factors: list[AxisFactor], summed: int, view: list[Hashable], max_parts: int, min_row: int
) -> Layout:
    sizes, batch_axes = tuple(n for n, _ in factors), tuple(axis for _, axis in factors)
    order = list(range(len(factors)))
    shape = _in_place(factors, view, max_parts, min_row)
    if shape is None:
        order.sort(key=lambda d: [*view, None].index(batch_axes[d]))
        shape = _in_place([factors[d] for d in order], view, 1, min_row)
        assert shape is not None
    return Layout(sizes, batch_axes, summed, tuple(order), shape)


def _in_place(
    factors: list[AxisFactor], view: list[Hashable], max_parts: int, min_row: int
) -> tuple[int, ...] | None:
    """Returns the buffer's shape, if the kernel can take the factors in this order."""
    shape = [1] * (2 * len(view) + 1)
    reached, coupled, row = -1, 1, 1
    for size, batch_axis in factors:
        if batch_axis is None:
            coupled *= size
        elif size > 1:
            if view.index(batch_axis) < reached:
                return None
            reached = view.index(batch_axis)
            shape[2 * reached : 2 * reached + 2] = coupled, size
            # XLA may yet cut the batch axes before the scanned one into shards of any size.
            kept = size if reached >= view.index(STEP) else 1
            coupled, row = 1, kept * (row if coupled == 1 else 1)
    shape[-1] = coupled
    parts = math.prod(shape[:-1:2])
    return tuple(shape) if parts == 1 or (parts <= max_parts and row >= min_row) else None
