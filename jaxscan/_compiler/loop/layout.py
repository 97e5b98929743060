"""Says how a loop's arrays lie in memory. A kernel reads and writes each in place."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from jaxscan._compiler.kernel.program import RESULT_ROLES, Program
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.keys import KEY
from jaxscan._compiler.tensor.batch_axes import Axes, AxisFactor, MeshAxis
from jaxscan._compiler.tensor.step import Loop, Name

# Among the batch axes, these label the axis of the steps, and that of the checkpoints.
STEPS, CHUNKS = "steps", "chunks"


class Boxes(NamedTuple):
    """This labels an axis that has an element for each box along a batch axis."""

    axis: Hashable


@dataclasses.dataclass(frozen=True)
class Buffer:
    name: Name
    dtype: np.dtype
    factors: tuple[AxisFactor, ...]  # The outermost comes first.
    # The buffer has these batch axes besides, before the factors, in any order. A result is then
    # summed over them. At each step of a y the problems of a box have one sum, and otherwise each
    # problem has an element.
    extra: Axes

    @property
    def is_result(self) -> bool:
        return self.name[0] in RESULT_ROLES

    @property
    def is_staged(self) -> bool:
        return self.name[0] in ("x", "y")

    @property
    def labels(self) -> list[Hashable]:
        return [x.batch_axis for x in self.factors]

    @property
    def summed_in_boxes(self) -> Axes:
        return frozenset(x.axis for x in self.labels if isinstance(x, Boxes))

    @property
    def words(self) -> int:
        coupled = math.prod(x.size for x in self.factors if x.batch_axis is None)
        return coupled * dtypes.part_count(self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(x.size for x in self.factors)

    @property
    def stored(self) -> ShapeDtypeStruct:
        """The array that XLA has, in which a key is its two words."""
        if self.dtype == KEY:
            return ShapeDtypeStruct((*self.shape, 2), np.uint32)
        return ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def lanes(self, axis: Hashable) -> str:
        """Returns the `LaneLayout` (csrc/core/loop/shape.h), if the lanes go along this axis."""
        if axis not in self.labels:
            return "kShared"
        is_last = self.labels[-1] == axis and dtypes.part_count(self.dtype) == 1
        return "kAdjacent" if is_last else "kStrided"

    @property
    def words_adjacent(self) -> bool:
        return None not in self._before_words

    @property
    def steps_adjacent(self) -> bool:
        return self.words_adjacent and self._before_words[-1:] == [STEPS]

    @property
    def _before_words(self) -> list[Hashable]:
        return list(itertools.dropwhile(lambda x: x is None, self.labels[::-1]))[::-1]

    def with_extra_axes(self, axes: dict[Hashable, int], boxes: dict[Hashable, int]) -> Buffer:
        """Returns it with `extra` among its factors, in the order of `axes`."""
        outer = [
            AxisFactor(-(-n // boxes[axis]), Boxes(axis)) if self.is_staged else AxisFactor(n, axis)
            for axis, n in axes.items()
            if axis in self.extra
        ]
        return dataclasses.replace(self, factors=(*outer, *self.factors))


def buffers_of(loop: Loop, program: Program) -> list[Buffer]:
    """Lists the operands, and then the results."""
    buffers = []
    for (role, i), given in program.arrays.items():
        axes, extra = list(given.axes), given.summed
        if role in ("x", "y"):
            position = (loop.x_axes if role == "x" else loop.y_axes)[i]
            axes.insert(position, (AxisFactor(loop.length, STEPS),))
        elif role in ("saved", "kept"):
            axes.insert(0, (AxisFactor(loop.chunks, CHUNKS),))
        elif role == "first":  # Only its first element is true, whatever the order of its axes.
            axes, extra = [], given.batch_axes
        local = frozenset(x for x in extra if not isinstance(x, MeshAxis))
        buffers.append(Buffer((role, i), given.dtype, tuple(itertools.chain(*axes)), local))
    return sorted(buffers, key=lambda x: x.is_result)


def merge_axes(
    axes: dict[Hashable, int], buffers: Sequence[Buffer]
) -> tuple[dict[Hashable, int], list[Buffer]]:
    """Joins batch axes that are neighbours in every array, so that short ones fill the lanes."""
    for outer, inner in itertools.permutations(axes, 2):
        if all(_can_merge(x, outer, inner) for x in buffers):
            merged = {axis: n for axis, n in axes.items() if axis != outer}
            merged[inner] *= axes[outer]
            return merge_axes(merged, [_merged(x, outer, merged) for x in buffers])
    return axes, list(buffers)


def _can_merge(buffer: Buffer, outer: Hashable, inner: Hashable) -> bool:
    if (outer in buffer.extra) != (inner in buffer.extra):
        return False
    labels = buffer.labels
    return (outer, inner) in itertools.pairwise(labels) or not {outer, inner}.intersection(labels)


def _merged(buffer: Buffer, removed: Hashable, extents: dict[Hashable, int]) -> Buffer:
    kept = [AxisFactor(extents.get(axis, n), axis) for n, axis in buffer.factors if axis != removed]
    return dataclasses.replace(buffer, factors=tuple(kept), extra=buffer.extra - {removed})
