"""Asks a back end's planner how it would run a schedule (see csrc/ffi/bindings.h)."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jaxscan._runtime.backends import NativeModule
from jaxscan._runtime.launch import Launch
from jaxscan._runtime.units import Kernel
from jaxscan._tuning.schedule import Schedule


class Dim(NamedTuple):
    """A dimension of a view."""

    extent: int
    along: bool  # The steps go along it.
    strides: list[int]  # There is one for each slot.


@dataclasses.dataclass(frozen=True)
class PlanSummary:
    dims: list[Dim]
    schedule: Schedule  # This is the schedule as it runs, with no field left open.
    line_groups: int  # The lines of a group are scanned together, from first step to last.
    tiles: int  # Each group is cut into this many.
    scratch_bytes: int
    rereads: bool  # The strategy goes over its inputs twice.
    can_transpose: bool  # `lanes` can be changed, by a build that does or does not transpose.
    error: str  # This says why the schedule that was asked for cannot run, or is empty.
    instance: str  # It is as in `Unit`.
    resident_blocks: int  # On CUDA, the plan counts on this many blocks in a multiprocessor.

    @property
    def view(self) -> tuple[tuple[int, str], ...]:
        """The view as `explain` shows it, and as a tuning's key stores it."""
        return tuple((dim.extent, "steps" if dim.along else "lines") for dim in self.dims)


def encode(module: NativeModule, schedule: Schedule) -> list[int]:
    """Returns the fields of a schedule as the module takes them, with 0 for None."""
    strategy, lanes = module.strategies.index(schedule.strategy), module.lanes.index(schedule.lanes)
    # The planner takes the general kernel if any other field is set, but it does not see `unroll`.
    family = module.families.index(schedule.family or ("general" if schedule.unroll else None))
    tile, threads, vector = (x or 0 for x in (schedule.tile, schedule.threads, schedule.vector))
    return [strategy, tile, lanes, threads, vector, family]


def summarise(launch: Launch, kernel: Kernel, schedule: Schedule) -> PlanSummary:
    module = launch.backend.module
    answer = launch.plan(kernel, encode(module, schedule))
    strategy, tile, lanes, threads, vector, family = answer.pop("schedule")
    planned = Schedule(
        strategy=module.strategies[strategy],
        tile=tile,
        lanes=module.lanes[lanes],
        threads=threads,
        vector=vector,
        unroll=schedule.unroll,
        # With the other fields set, None means the general kernel, as it does on the CPU.
        family=module.families[family] if answer["instance"] else None,
    )
    if schedule.unroll and answer["instance"]:
        answer["error"] = "only the general kernel takes unroll, as the others unroll whole runs"
    return PlanSummary([Dim(*dim) for dim in answer.pop("dims")], planned, **answer)
