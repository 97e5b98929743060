"""Times the CUDA families against each other, on each side of the planner's thresholds.

The thresholds are at the top of csrc/cuda/host/family_plan.cc.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import jax

import jaxscan
from benchmarks import gpu
from benchmarks.report import Table, finished
from benchmarks.rows import ReductionRow, Row
from jaxscan import Schedule
from jaxscan._tuning.dispatch import default_request
from jaxscan._tuning.schedule import Request

_MARGIN = 1.05  # The planner's choice should take no more than this times the best one's time.
_CHOICES = {
    "planner": Schedule(),
    "general": Schedule(family="general"),
    "rows": Schedule(family="rows"),
    "row_reductions": Schedule(family="row_reductions"),
    "long_lines": Schedule(family="long_lines"),
    "serial panels": Schedule("serial", family="panels"),
    "chained panels": Schedule("chained", family="panels"),
}
_LINES, _PANELS = ("rows", "long_lines"), ("serial panels", "chained panels")

# Each row is timed with these choices, and with the planner's and the general kernel.
CONTESTS: dict[Row, tuple[str, ...]] = {
    **{Row("cumsum", (lines, 2**26 // lines), 1): _LINES for lines in (512, 1024, 2048, 4096)},
    **{Row("cumsum", (2**26 // width, width), 0): _PANELS for width in (2048, 4096, 8192, 16384)},
    Row("cumsum", (2**23, 8), 0): ("long_lines", "chained panels"),
    **{Row("cumsum", (2**26 // width, width), 0): ("chained panels",) for width in (16, 24)},
    **{
        ReductionRow("sum", (2**26 // length, length), 1): (*_LINES, "row_reductions")
        for length in (256, 512, 2**15, 2**16)
    },
    **{Row("cumsum", (length,), 0): ("long_lines",) for length in (2**18, 2**20, 2**22)},
}


def _schedules(names: tuple[str, ...]) -> dict[str, Schedule]:
    return {name: _CHOICES[name] for name in ("planner", "general", *names)}


def _measure(row: Row, names: tuple[str, ...], blocks: int, table: Table) -> None:
    operands, sides = gpu.operands_of(row), {}
    for name, schedule in _schedules(names).items():
        with default_request(Request(schedule)):
            program = jax.jit(row.ours()).lower(*operands).compile()
        sides[name] = gpu.queued(functools.partial(program, *operands), jax.block_until_ready)
        gpu.check_agreement(row, sides["planner"](), sides[name]())
    times = gpu.time_sides(sides, blocks)
    planned = jaxscan.explain(row.ours(), *operands)[0].schedule
    best = min(list(times)[1:], key=times.__getitem__)
    table.add(
        {
            "work": row.label,
            "planned": f"{planned.strategy} {planned.family or 'general'}",
            "best": best,
        }
        | {f"{name} ms": time for name, time in times.items()},
        {"planner": times["planner"] <= _MARGIN * times[best]},
    )


def row_by_row(
    contests: dict[Row, tuple[str, ...]], blocks: int, platform: str = "cuda"
) -> Iterator[Table]:
    """Yields the table each time that it grows. A row in which anything fails has an `error`."""
    device = jax.local_devices(backend=platform)[0]
    table = Table(f"The families of kernels on {device.device_kind}")
    calls = [(row, x) for row, names in contests.items() for x in _schedules(names).values()]
    gpu.compile_kernels(calls, platform)
    with jax.default_device(device):
        for row, names in contests.items():
            with table.recording_failure(row.label):
                _measure(row, names, blocks, table)
            yield table


def on_gpu(rows: list[Row], blocks: int) -> Table:
    return finished(row_by_row({row: CONTESTS[row] for row in rows}, blocks))
