"""One call of a kernel, in the calling convention of csrc/ffi/call.h."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxscan._compiler.associative.emit import GeneratedOperator
from jaxscan._runtime import machine, partitioned
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.partitioned import Shape
from jaxscan._runtime.units import Builtin, Kernel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that a kernel reads at run time. The handler takes each by its name."""

    reverse: bool = False
    exclusive: bool = False
    minimum: bool = False
    is_unsigned: bool = False  # The kernel compares its signed integers as unsigned ones.
    ignore_nan: bool = False
    ties_first: bool = False
    magnitude: bool = False

    @property
    def flags(self) -> dict[str, bool]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}


class PlanningError(ValueError):
    """A back end's planner has no way to run a call."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """All that a call needs but its inputs and its schedule, which _tuning/dispatch.py chooses."""

    title: str
    backend: Backend
    operator: Builtin | GeneratedOperator
    specs: dict[int, tuple[str, Shape]]  # These are the types of the inputs and outputs, by slot.
    axes: Sequence[int]
    outputs: Sequence[ShapeDtypeStruct]
    options: Options
    windows: Sequence[int] = ()
    fused: tuple[str, ...] = ()

    def plan(
        self, kernel: Kernel, schedule: list[int], shard: Callable[[Shape], Shape] = tuple
    ) -> dict[str, Any]:
        """Asks the planner. `shard` maps an array's shape to that which the kernel gets."""
        specs = {slot: (dtype, shard(shape)) for slot, (dtype, shape) in self.specs.items()}
        try:
            return self.backend.module.plan(
                *kernel,
                specs,
                self.axes,
                schedule,
                self.windows,
                machine.cores(),
                self.options.flags,
            )
        except ValueError as error:
            raise PlanningError(*error.args) from None

    def instances(self, kernel: Kernel, schedule: list[int]) -> list[str]:
        """Lists the instances of families that the call may need, however XLA cuts its arrays."""
        if self.backend.platform != "cuda":
            return []
        cuts = partitioned.all_cuts(self._batch_axes(), self.backend.devices)
        plans = (self.plan(kernel, schedule, functools.partial(partitioned.shard, x)) for x in cuts)
        return sorted({plan["instance"] for plan in plans} - {""})

    def call(self, kernel: Kernel, schedule: list[int], inputs: Sequence[Array]) -> Sequence[Array]:
        backend = self.backend
        attributes: dict[str, Any] = self.options.flags | {
            "operator": kernel[0],
            "type": kernel[1],
            "slots": np.array(list(self.specs), np.int32),
            "axes": np.array(self.axes, np.int64),
            "schedule": np.array(schedule, np.int32),
        }
        if self.windows:
            attributes["windows"] = np.array(self.windows, np.int64)

        def scratch_bytes(shard: Callable[[Shape], Shape] = tuple) -> int:
            if backend.module.allocates_scratch:
                return 0
            return self.plan(kernel, schedule, shard)["scratch_bytes"]

        if batch := self._batch_axes():
            return partitioned.call(backend, inputs, self.outputs, attributes, batch, scratch_bytes)
        scratch = ShapeDtypeStruct((scratch_bytes(),), np.uint8)
        whole = jax.ffi.ffi_call(backend.target, [*self.outputs, scratch])
        return backend.fence(whole(*backend.fence(inputs), **attributes)[:-1])

    def _batch_axes(self) -> list[int]:
        """Returns the axes of the arrays along which a call can be split, with no copy."""
        if self.backend.devices == 1:
            return []
        extents = np.max([shape for _, shape in self.specs.values()], 0)
        # Between the axes of a generated kernel's view are those of each array's parts.
        is_generated = isinstance(self.operator, GeneratedOperator)
        view = range(1, len(extents), 2) if is_generated else range(len(extents))
        lines = set(view) - {view[axis] for axis in self.axes}
        long = [d for d, n in enumerate(extents) if n > 1]
        if self.backend.platform == "cpu":  # XLA copies an array to reorder its axes.
            return list(itertools.takewhile(lines.__contains__, long))
        return [d for d in long if d in lines]
