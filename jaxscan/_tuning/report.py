"""The report that `explain` returns."""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import jax.numpy as jnp

from jaxscan._compiler.associative.emit import GeneratedOperator
from jaxscan._runtime.notes import Fallback, Site
from jaxscan._tuning.dispatch import Decision
from jaxscan._tuning.forms import Form
from jaxscan._tuning.plan import PlanSummary
from jaxscan._tuning.schedule import Schedule

_ORIGINS = {"planner": "from the planner", "given": "as given", "tuned": "as tuned"}


class Report(tuple[Any, ...]):
    """A tuple of entries, which prints them one below another."""

    def __str__(self) -> str:
        numbered = (f"{number}. {entry}" for number, entry in enumerate(self, 1))
        return "\n\n".join(numbered) or "There is no jaxscan call that a result depends on."

    __repr__ = __str__


@dataclasses.dataclass(frozen=True, repr=False)
class Entry:
    """A kernel that runs, or a call that runs as plain JAX.

    Attributes:
        operation: Such as "cumsum", or "linear_recurrence, backward".
        kind: "built-in", "generated" or "fallback".
        reason: Why it falls back, or why part of its schedule is dropped.
        view: The dimensions in memory order, each as (extent, "lines" or "steps").
        schedule: As it runs. `unroll` is None where each loop keeps its own.
        origin: Whether the schedule was "given", "tuned", or left to the "planner".
        loops: The schedule as a loop nest.
        fused: The primitives that `fuse` has put in the kernel.
        bytes_moved: Of the operands and results, each time that the strategy goes over them.
        scratch_bytes: What the kernel needs beside those.
        source: The C++ that is compiled at run time, if any is.
        state: For `scan`, the scalars that one line carries from step to step.
        called_at: Under `patch`, the file and line that called JAX's function.
        benefit: Under `patch`, why the call has a kernel.
    """

    operation: str
    kind: Literal["built-in", "generated", "fallback"]
    reason: str | None = None
    view: tuple[tuple[int, str], ...] = ()
    schedule: Schedule | None = None
    origin: str | None = None
    loops: str = ""
    fused: tuple[str, ...] = ()
    bytes_moved: int | None = None
    scratch_bytes: int | None = None
    source: str | None = None
    state: int | None = None
    called_at: str | None = None
    benefit: str | None = None

    def __repr__(self) -> str:
        title = self.operation + (f" at {self.called_at}" if self.called_at else "")
        if self.kind == "fallback":
            return f"{title}: fallback to plain JAX, because {self.reason}"
        lines = {
            "because": self.benefit,
            "view": describe_view(self.view),
            "state": self.state and f"{self.state:,} coupled scalar{'s' * (self.state > 1)}",
            "schedule": f"{self.schedule}, {_ORIGINS[self.origin or 'planner']}",
            "but": self.reason,
            "loops": self.loops,
            "fused": ", ".join(self.fused),
            "moves": f"{_size(self.bytes_moved)}, with {_size(self.scratch_bytes)} of scratch",
            "source": self.source and f"{len(self.source.splitlines())} lines, in `.source`",
        }
        return f"{title}: {self.kind} kernel\n{tabulate(lines)}"


def tabulate(lines: dict[str, Any]) -> str:
    """Aligns labelled lines, and leaves out those that are empty."""
    return "\n".join(
        f"   {name:<10}{textwrap.indent(text, ' ' * 13).lstrip()}"
        for name, text in lines.items()
        if text
    )


def describe_view(view: Sequence[tuple[int, str]]) -> str:
    return " x ".join(f"{extent:,} {kind}" for extent, kind in view)


def _size(count: Any) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


Note = Decision | Fallback | Entry | Form


def of_notes(notes: Iterable[tuple[Note, Site | None]]) -> Report:
    """A layer that runs on kernels has only their entries."""
    return Report(_at(site, entry(x)) for x, site in notes if not isinstance(x, Form) or x.cause)


def _at(site: Site | None, made: Entry) -> Entry:
    if site is None:
        return made
    benefit = None if made.kind == "fallback" else site.benefit
    return dataclasses.replace(made, called_at=site.place, benefit=benefit)


def entry(note: Note) -> Entry:
    if isinstance(note, Form):
        return Entry(note.forms.title, "fallback", note.cause)
    if isinstance(note, Entry):
        return note
    if isinstance(note, Fallback):
        return Entry(note.title, "fallback", note.cause)
    launch, plan = note.launch, note.choice.plan
    platform = launch.backend.platform
    sizes = [
        math.prod(shape) * (1 if dtype == "bytes" else jnp.dtype(dtype).itemsize)
        for dtype, shape in launch.specs.values()
    ]
    unit = note.choice.unit._replace(instance=plan.instance)
    read = sum(sizes[: -len(launch.outputs)])
    return Entry(
        operation=launch.title,
        kind="generated" if isinstance(launch.operator, GeneratedOperator) else "built-in",
        reason=note.remark,
        view=plan.view,
        schedule=plan.schedule,
        origin=note.origin,
        loops=_loops(plan, platform),
        fused=launch.fused,
        bytes_moved=sum(sizes) + read * plan.rereads,
        scratch_bytes=plan.scratch_bytes,
        source=None if unit.builtin else unit.source(platform),
    )


def _loops(plan: PlanSummary, platform: str) -> str:
    schedule = plan.schedule
    if platform == "cpu":
        tasks = plan.line_groups * (1 if schedule.strategy == "serial" else plan.tiles)
        threads = min(schedule.threads or 1, tasks)
        workers = f"shared among {threads} threads" if threads > 1 else "on one thread"
        inner = f"{schedule.vector} lanes on {schedule.lanes}"
    else:
        workers = f"a block of {schedule.threads} threads each"
        if schedule.family in ("rows", "row_reductions"):
            workers += ", whose warps take different lines"
        inner = f"lanes on {schedule.lanes}, {schedule.vector} to an access"
    groups, tiles = f"for group in range({plan.line_groups})", f"for tile in range({plan.tiles})"
    inner += f", unrolled by {schedule.unroll}" if schedule.unroll else ""
    steps = (f"    for step in range({schedule.tile})", inner)
    if schedule.strategy == "serial":
        nest = [(groups, workers), (f"  {tiles}", "in order, with a carry"), steps]
    else:
        joined = "each hands its prefix on" if schedule.strategy == "chained" else "totals first"
        nest = [(groups, "of lines"), (f"  {tiles}", f"{workers}; {joined}"), steps]
    return loop_nest(nest)


def loop_nest(nest: Sequence[tuple[str, str]]) -> str:
    """Writes the header of each loop, with its comment beside it."""
    width = max(len(loop) for loop, _ in nest) + 1
    return "\n".join(f"{loop + ':':<{width}}  # {comment}" for loop, comment in nest)
