"""What a schedule means for a loop, and how `explain` shows a loop's kernel."""

from __future__ import annotations

import math
from typing import Any

from jaxscan._compiler.kernel.program import Program
from jaxscan._compiler.loop.emit import GeneratedLoop
from jaxscan._compiler.loop.plan import TUNINGS, Plan, Tuning
from jaxscan._compiler.tensor.step import Loop
from jaxscan._tuning.report import Entry, loop_nest
from jaxscan._tuning.schedule import IllegalSchedule, Schedule

_WIDTHS = {"cpu": (1, 8, 16, 32, 64), "cuda": (32,)}
_MAX_CHUNK = 2**16  # The tape has room for every step of a chunk.


def check(schedule: Schedule) -> None:
    """Raises IllegalSchedule for what no platform's loops can do."""
    if schedule.strategy not in (None, "serial") or schedule.lanes == "steps":
        raise _illegal(schedule, "a loop takes its steps in order")
    if schedule.family not in (None, "general"):
        raise _illegal(schedule, "a loop has only one family of kernels")
    if (schedule.tile or 0) > _MAX_CHUNK:
        raise _illegal(schedule, f"a chunk may have up to {_MAX_CHUNK:,} steps")


def apply(loop: Loop, platform: str) -> Tuning:
    """Returns the tuning with the schedule's `vector` fixed. Raises IllegalSchedule."""
    schedule, tuning = loop.schedule or Schedule(), TUNINGS[platform]
    if schedule.vector is None:
        return tuning._replace(is_within=False) if schedule.lanes else tuning
    widths = _WIDTHS[platform]
    if schedule.vector not in widths:
        raise _illegal(schedule, f"vector must be {' or '.join(map(str, widths))}")
    width = schedule.vector
    return tuning._replace(width=width, max_width=width, runs_scalars=width == 1, is_within=False)


def _illegal(schedule: Schedule, reason: str) -> IllegalSchedule:
    return IllegalSchedule(f"scan: {schedule} is illegal here: {reason}.")


def describe(
    loop: Loop, program: Program, plan: Plan, source: GeneratedLoop, platform: str
) -> Entry:
    is_cpu = platform == "cpu"
    threads = (loop.schedule and loop.schedule.threads) if is_cpu else None
    boxes = math.prod(-(-n // plan.boxes[axis]) for axis, n in plan.axes.items())
    workers = "shared among threads" if is_cpu else f"a block of {source['THREADS']} threads each"
    lanes = f"{plan.width} problems side by side" if plan.width > 1 else "one problem, in scalars"
    lanes = "one problem, with the lanes along its arrays" if program.is_within else lanes
    steps = f"    for step in range({plan.chunk})"
    nest = [
        (f"for group in range({plan.groups})", f"{lanes}; {workers}"),
        (
            f"  for chunk in range({-(-loop.length // plan.chunk)})",
            "last first" if loop.is_backward else "in order",
        ),
        *[(steps, "replayed from the chunk's checkpoint")] * program.replays,
        (steps, f"{'backwards, ' * loop.is_backward}staged {plan.tile} at a time"),
    ]
    across: dict[str, Any] = {} if program.is_within else {"lanes": "lines", "vector": plan.width}
    return Entry(
        operation=loop.title,
        kind="generated",
        view=(*((n, "lines") for n in plan.axes.values() if n > 1), (loop.length, "steps")),
        schedule=Schedule("serial", loop.chunk, threads=threads, **across),
        origin="planner" if loop.schedule is None else "given",
        loops=loop_nest(nest),
        bytes_moved=sum(x.bytes for x in plan.buffers),
        scratch_bytes=0 if is_cpu else boxes * source["BLOCK_BYTES"],
        source=source.source(platform),
        state=program.state,
    )
