"""Chooses the axis for the lanes, and cuts the problems into boxes and the steps into tiles.

csrc/core/loop/shape.h and chunk.h define those terms. A plan depends on the program and the
platform alone. So every host of a job makes the same one, and no thread count changes a sum.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxscan._compiler.errors import TooLarge
from jaxscan._compiler.kernel.program import Program, word_type
from jaxscan._compiler.loop.layout import Buffer, buffers_of, merge_axes
from jaxscan._compiler.scalar.cost import calls_library
from jaxscan._compiler.tensor.step import Loop

_MAX_AXES = 8  # See kMaxLoopAxes in csrc/core/loop/shape.h.
_MAX_ARRAYS = 480  # CUDA limits the size of a kernel's parameters.
VECTOR_BYTES = 64  # Plans are for the widest vectors of any CPU.
_NO_AXIS = "none"  # Where each problem runs alone, the lanes go along this axis of extent 1.
# These are the operations that it takes to copy one row, where it is not a vector in memory.
_TRANSPOSED_COST, _SUMMED_COST, _GATHERED_COST = 4, 4, 16
_LOOK_AHEAD = 96  # A processor holds about this many operations that wait for their operands.
# More vectors would not fit the registers, and copies of a longer step would be slow to compile.
_MAX_INTERLEAVED, _MAX_INTERLEAVED_COST = 4, 800


class Tuning(NamedTuple):
    """What a platform's plans aim at."""

    platform: str
    width: int  # A group has this many problems,
    max_width: int  # or up to this many if its step is short.
    runs_scalars: bool  # A group may have one problem instead.
    stage_bytes: int
    max_tile: int
    box_bytes: int  # A box takes more groups, for as long as their lines fit in this.
    shares_ratio: int  # The boxes' sums may take this fraction of the bytes of the xs and ys.
    # A backward step takes a value from the tape if it would cost over this many operations.
    max_recomputed: int
    is_within: bool | None = None  # If it is set, it decides between the two emitters.


TUNINGS = {
    "cpu": Tuning("cpu", 16, 64, True, 16 << 10, 16, 256 << 10, 8, 8),
    "cuda": Tuning("cuda", 32, 32, False, 12 << 10, 32, 0, 1, 64),
}


@dataclasses.dataclass(frozen=True)
class Plan:
    axes: dict[Hashable, int]  # The lanes go along the last.
    boxes: dict[Hashable, int]  # A box has this extent along each.
    buffers: list[Buffer]
    width: int
    interleaved: int  # A step's statements alternate among this many of a group's vectors.
    tile: int
    chunk: int
    cost: int  # A group takes this many operations for one step, with its copying.
    overwrites: dict[int, int]  # Each of these operands may share its memory with that result.

    @property
    def lane_axis(self) -> Hashable:
        return list(self.axes)[-1]

    @property
    def groups(self) -> int:
        return _groups(self.axes, self.lane_axis, self.width)

    @property
    def summed_in_boxes(self) -> frozenset[Hashable]:
        return frozenset().union(*(x.summed_in_boxes for x in self.buffers))


def make_plan(loop: Loop, program: Program, tuning: Tuning, merges_axes: bool) -> Plan:
    """Raises Unsupported."""
    axes, buffers = program.axes, buffers_of(loop, program)
    if merges_axes:
        axes, buffers = merge_axes(axes, buffers)
    if len(axes) >= _MAX_AXES or len(buffers) > _MAX_ARRAYS:
        raise TooLarge(
            f"the loop has {len(axes)} batch axes and {len(buffers)} arrays",
            "Stack small arrays into one, and reshape each to fewer axes",
            limit=f"{_MAX_AXES - 1} axes and {_MAX_ARRAYS} arrays",
        )
    arithmetic = program.cost

    def cost(axis: Hashable) -> int:
        copying = [(x.is_staged, x.words * _row_cost(x, axis)) for x in buffers]
        rows = sum(n if is_staged else n // loop.length for is_staged, n in copying)
        return arithmetic + rows // (tuning.width if program.is_within else 1)

    widths: dict[Hashable, int] = dict.fromkeys(axes, tuning.width)
    if program.is_within:
        widths = {_NO_AXIS: 1}
    elif tuning.runs_scalars or not axes:
        widths[_NO_AXIS] = 1 if tuning.runs_scalars else tuning.width
    lanes = min(widths, key=lambda axis: _groups(axes, axis, widths[axis]) * cost(axis))
    axes = {axis: n for axis, n in axes.items() if axis != lanes} | {lanes: axes.get(lanes, 1)}
    is_chain = _is_long_chain(program)
    width = _widened(widths[lanes], axes, arithmetic, is_chain, tuning)
    interleaved = 1
    if tuning.platform == "cpu" and width > 1:
        # A single group would leave all threads but one idle, so it shrinks to one vector.
        is_alone = tuning.width < tuning.max_width and _groups(axes, lanes, width) == 1
        one_vector = VECTOR_BYTES // program.lane_bytes
        width = one_vector if is_alone else max(width, one_vector)
        interleaved = min(width // one_vector, _MAX_INTERLEAVED) if is_chain else 1

    boxes = _boxes(axes, buffers, width, tuning.box_bytes // program.line_bytes, tuning)
    buffers = [x.with_extra_axes(axes, boxes) for x in buffers]
    step_bytes = sum(stage_bytes(x, lanes, width) for x in buffers if x.is_staged)
    tile = _power_of_two(min(tuning.stage_bytes // max(step_bytes, 1), tuning.max_tile))
    # With no checkpoints, a chunk is only the steps that a group takes before the next one does.
    has_checkpoints = any(x.name[0] in ("saved", "kept") for x in buffers)
    chunk = loop.chunk if has_checkpoints else tile
    total = cost(lanes) * width // widths[lanes]
    return Plan(
        axes,
        boxes,
        buffers,
        width,
        interleaved,
        min(tile, chunk),
        chunk,
        total,
        _overwrites(loop, axes, buffers),
    )


def stage_bytes(buffer: Buffer, lane_axis: Hashable, row: int) -> int:
    """Returns the size of one step of an array on the stage, where a row has this many words."""
    has_rows = buffer.is_result or lane_axis in buffer.labels
    return buffer.words * word_type(buffer.dtype).itemsize * (row if has_rows else 1)


def _overwrites(loop: Loop, axes: dict[Hashable, int], buffers: Sequence[Buffer]) -> dict[int, int]:
    """Pairs the cotangents of ys, which are seldom needed again, with results that lie alike.

    A tile is staged before its results are stored, so it is enough that no other group reads it.
    """
    results = dict(enumerate(x for x in buffers if x.is_result))
    cotangents = [("x", i) for i in loop.cotangents]
    pairs = {}
    for i, given in enumerate(buffers):
        if given.name in cotangents and all(x in given.labels for x in axes if axes[x] > 1):
            alike = (
                j
                for j, x in results.items()
                if (x.dtype, x.factors) == (given.dtype, given.factors)
            )
            if (j := next(alike, None)) is not None:
                pairs[i] = j
                del results[j]
    return pairs


def _groups(axes: dict[Hashable, int], lane_axis: Hashable, width: int) -> int:
    return math.prod(-(-n // width) if axis == lane_axis else n for axis, n in axes.items())


def _power_of_two(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


def _row_cost(buffer: Buffer, lane_axis: Hashable) -> int:
    if lane_axis in buffer.extra:
        return _SUMMED_COST
    if buffer.lanes(lane_axis) != "kStrided":
        return 1
    is_run = buffer.steps_adjacent or (buffer.words_adjacent and buffer.words >= 16)
    return _TRANSPOSED_COST if is_run else _GATHERED_COST


def _is_long_chain(program: Program) -> bool:
    """Whether over a third of a step's operations form one chain, as with `jax.random`.

    A processor looks far enough ahead to overlap short chains of several vectors, but not such long
    ones, unless their statements alternate. A call of C's library would spill them all.
    """
    return (
        program.critical_path > max(_LOOK_AHEAD, program.cost // 3)
        and program.cost <= _MAX_INTERLEAVED_COST
        and not any(map(calls_library, program.nodes))
    )


def _widened(
    width: int, axes: dict[Hashable, int], cost: int, is_chain: bool, tuning: Tuning
) -> int:
    """A short step or a chain waits for its own results, so several vectors should take turns.

    There must still be groups enough for a few threads.
    """
    lanes = list(axes)[-1]
    while (
        1 < width < min(tuning.max_width, axes[lanes])
        and (is_chain or cost * width <= 256 * tuning.width)
        and _groups(axes, lanes, 2 * width) >= 2 * width // tuning.width
    ):
        width *= 2
    return width


def _boxes(
    axes: dict[Hashable, int], buffers: Sequence[Buffer], width: int, problems: int, tuning: Tuning
) -> dict[Hashable, int]:
    """Along a summed axis, boxes grow until their sums take little memory.

    If the lanes' axis is not summed, a box takes up to `problems` along it.
    """
    lanes, staged = list(axes)[-1], [x for x in buffers if x.is_staged]
    boxes = dict.fromkeys(axes, 1) | {lanes: width}
    summed = [axis for axis in axes if any(axis in x.extra for x in staged)]
    if lanes not in summed:
        boxes[lanes] *= max(min(problems // width, -(-axes[lanes] // width)), 1)
    least = sum(x.bytes for x in staged)
    allowed = least + max(least // tuning.shares_ratio, 1 << 20)
    while sum(x.with_extra_axes(axes, boxes).bytes for x in staged) > allowed:
        boxes[max(summed, key=lambda axis: axes[axis] / boxes[axis])] *= 2
    return boxes
