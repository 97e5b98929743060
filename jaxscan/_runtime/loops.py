"""One call of a loop's kernel, in the calling convention of csrc/ffi/loop_call.h."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxscan._compiler.loop.emit import GeneratedLoop
from jaxscan._compiler.loop.layout import Buffer
from jaxscan._compiler.loop.plan import Plan
from jaxscan._runtime import partitioned
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.units import Kernel


def call(
    backend: Backend,
    kernel: Kernel,
    plan: Plan,
    source: GeneratedLoop,
    length: int,
    threads: int,
    inputs: Sequence[Array],
) -> Sequence[Array]:
    """The inputs and the results are the plan's buffers, as they are `stored`."""
    outputs = [x.stored for x in plan.buffers if x.is_result]
    attributes: dict[str, Any] = {
        "operator": kernel[0],
        "type": kernel[1],
        "slots": np.arange(len(plan.buffers), dtype=np.int32),
        "length": np.int64(length),
        "extents": np.array(list(plan.axes.values()), np.int64),
        "boxes": np.array([plan.boxes[axis] for axis in plan.axes], np.int64),
        "sources": np.full(2 * len(plan.axes), -1, np.int64),
        "width": np.int32(plan.width if backend.platform == "cpu" else source["THREADS"]),
    }
    if backend.platform == "cpu":
        splits = plan.lane_axis not in plan.summed_in_boxes
        attributes |= {"cost": np.int64(plan.cost), "threads": np.int32(threads), "splits": splits}
    else:
        attributes["shared_bytes"] = np.int32(source["SHARED_BYTES"])
        attributes["block_bytes"] = np.int64(source["BLOCK_BYTES"])

    def scratch_bytes(cuts: dict[Hashable, int]) -> int:
        boxes = (-(-n // (cuts.get(axis, 1) * plan.boxes[axis])) for axis, n in plan.axes.items())
        return 0 if backend.module.allocates_scratch else math.prod(boxes) * source["BLOCK_BYTES"]

    # A shard may be padded with any values, which must not get into a sum.
    cut = [axis for axis, n in plan.axes.items() if n > 1 and axis not in plan.summed_in_boxes]
    if backend.devices == 1 or not cut:
        scratch = ShapeDtypeStruct((scratch_bytes({}),), np.uint8)
        # A GPU reads operands through a cache that assumes that nothing writes them.
        aliases = plan.overwrites if backend.platform == "cpu" else {}
        whole = jax.ffi.ffi_call(backend.target, [*outputs, scratch], input_output_aliases=aliases)
        return backend.fence(whole(*backend.fence(inputs), **attributes)[:-1])

    # The partitioner follows the first operand, so the largest goes there.
    ranked = sorted(range(len(inputs)), key=lambda i: -inputs[i].size)
    slots = [*ranked, *range(len(inputs), len(plan.buffers))]
    buffers = [plan.buffers[i] for i in slots]
    sources = [
        (next(i for i, x in enumerate(buffers) if axis in x.labels), cut.index(axis))
        if axis in cut
        else (-1, -1)
        for axis in plan.axes
    ]
    attributes |= {
        "slots": np.array(slots, np.int32),
        "sources": np.ravel(sources).astype(np.int64),
    }
    arrays = [
        _with_leading_axes(x, {a: plan.axes[a] for a in cut}, backend.devices) for x in buffers
    ]
    results = partitioned.call_on_arrays(
        backend,
        attributes,
        arrays,
        [inputs[i].reshape(array.shape) for i, array in zip(ranked, arrays, strict=False)],
        [x.dtype for x in outputs],
        [plan.axes[axis] for axis in cut],
        lambda cuts: scratch_bytes({cut[d]: n for d, n in cuts.items()}),
    )
    return [x.reshape(output.shape) for x, output in zip(results, outputs, strict=True)]


def _with_leading_axes(
    buffer: Buffer, axes: dict[Hashable, int], devices: int
) -> partitioned.Reordered:
    """Shows XLA these batch axes first. It gets a copy for each device along those it lacks."""
    lacking = [axis for axis in axes if axis not in buffer.labels]
    shape = (*[1] * len(lacking), *buffer.stored.shape)
    leading = [[*lacking, *buffer.labels].index(axis) for axis in axes]
    order = [*leading, *(d for d in range(len(shape)) if d not in leading)]
    copies = {d: min(devices, axes[axis]) for d, axis in enumerate(lacking)}
    return partitioned.Reordered(shape, order, copies)
