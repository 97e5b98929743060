"""Counts what the CUDA kernels' machine code does, by executing some blocks of each launch."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxscan
from benchmarks.gpu_rows import CombineRow, FusedRow
from benchmarks.report import Table
from benchmarks.rows import Function, ReductionRow, Row
from benchmarks.workloads import WORKLOADS, Workload
from jaxscan._tuning.dispatch import Decision
from jaxscan._tuning.inspection import InspectedFunction
from jaxscan._tuning.report import entry
from tools import sass

_SAMPLES = 4  # This many blocks of each launch run.


class ResetRow(Row):
    """A scan with a reset flag for each element, of which one in a hundred is set."""

    @property
    def label(self) -> str:
        return f"{super().label}, resets"

    def operands(self) -> list[np.ndarray]:
        return [*super().operands(), np.random.default_rng(1).random(self.shape, "f") < 0.01]

    def ours(self) -> Function:
        scan = super().ours()
        return lambda *arrays: scan(*arrays[:-1], resets=arrays[-1])


_SQUARE = (8192, 8192)
_TIMED_ON_H100 = [
    Row("cumsum", (2**26,), 0),
    Row("cumsum", (2**25, 2), 0),
    Row("cumsum", _SQUARE, 0),
    Row("cumsum", (8191, 8193), 0),
    Row("cumsum", _SQUARE, 1),
    Row("cumsum", (2**22, 16), 1),
    Row("cummax", _SQUARE, 1),
    Row("cumlogsumexp", _SQUARE, 1),
    *(
        Row(work, shape, 1)
        for shape in ((8, 4096, 1024), (8192, 4096))
        for work in ("linear_recurrence", "linear_recurrence+vjp")
    ),
    *(ReductionRow("sum", _SQUARE, axis) for axis in (0, 1)),
    ReductionRow("sum", (2**26,), 0),
    ReductionRow("sum", (2**22, 16), 1),
    *(ReductionRow("max+indices", _SQUARE, axis) for axis in (0, 1)),
]
ROWS = [
    *_TIMED_ON_H100,
    *(dataclasses.replace(row, dtype="bfloat16") for row in _TIMED_ON_H100),
    ResetRow("cumsum", _SQUARE, 1),
    ResetRow("linear_recurrence", (8, 4096, 1024), 1),
    Row("linear_recurrence", (8, 4096, 1024), 1, dtype="complex64"),
    FusedRow("fused gate", (8, 4096, 1024), 1),
    CombineRow("2x2 combine", (2**24,), 0),
]


def measure(row: Row) -> tuple[dict[str, Any], dict[str, bool]]:
    """Returns the measures of a row's last kernel, and whether each meets its target."""
    operands = row.operands()
    with sass.executing(_SAMPLES) as launches:
        call = InspectedFunction(row.ours(), operands).calls("cpu")[-1][0]
        results = jax.block_until_ready(jax.jit(row.ours())(*operands))
    assert isinstance(call, Decision)
    launch, counts, plan = launches[-1], launches[-1].counts, call.choice.plan
    moved = (entry(call).bytes_moved or 0) * launch.blocks_run / launch.blocks
    tiles = plan.tiles if plan.schedule.strategy == "serial" else 1
    # A block that has only one line's results to write must still touch a sector for each.
    least = 32 * launch.blocks_run * len(jax.tree.leaves(results))
    written = counts.sectors_written / max(counts.bytes_written, least)
    cells: dict[str, Any] = {
        "family": plan.schedule.family or "general",
        "I": 32 * counts.instructions / (moved / 16),
        "W": (counts.wavefronts + counts.shuffles) / (moved / 512),
        "conflicts": max(counts.wavefronts, 1) / max(counts.least_wavefronts, 1),
        "barriers": counts.barriers / (launch.blocks_run * tiles),
        "sectors": 32 * max(counts.sectors_read / counts.bytes_read, written),
        "registers": launch.registers,
        "spills": counts.spills,
        "blocks": launch.resident_blocks,
    }
    is_wider = row.dtype == "bfloat16" or isinstance(row, ResetRow)
    has_exp = row.work in ("cumlogsumexp", "fused gate")
    limits = {
        "I": 120 if has_exp else 60 if is_wider else 45,
        "W": 20,
        "conflicts": 1.1,
        "barriers": 4,
        "spills": 0,
        "sectors": 1.25 if row.shape[-1] % 2 else 1.03,
    }
    met = {name: cells[name] <= limit for name, limit in limits.items()}
    return cells, met | {"blocks": launch.resident_blocks >= plan.resident_blocks}


def count(rows: list[Row]) -> Table:
    table = Table("CUDA with no GPU: counts from executing the machine code for an H100")
    if lacking := sass.missing():
        print(f"\nCounting instructions needs {lacking}.")
        return table
    for row in (progress := tqdm(rows, leave=False)):
        progress.set_description(row.label)
        cells, met = measure(row)
        table.add({"work": row.label, **cells}, met)
    return table


class LoopRow(NamedTuple):
    """A loop, with the most instructions that a step may take in the threads of one state."""

    label: str
    workload: Workload
    threads: int
    limit: int


LOOPS = [
    LoopRow("mamba, 16 states", WORKLOADS["mamba"].resized(steps=256), 1, 140),
    LoopRow(
        "gated delta, 128x128", WORKLOADS["gated delta"].resized(steps=256, width=128), 128, 100_000
    ),
]


def measure_loop(row: LoopRow) -> tuple[dict[str, Any], dict[str, bool]]:
    """The count includes the staging, and the work before and after the steps."""
    with sass.executing(samples=1) as launches:
        jax.block_until_ready(jax.jit(row.workload.on(jaxscan.scan))(*row.workload.data()))
    (launch,), steps = launches, row.workload.sizes["steps"]
    counts = launch.counts
    cells: dict[str, Any] = {
        "instructions": counts.instructions * row.threads / steps,
        "conflicts": max(counts.wavefronts, 1) / max(counts.least_wavefronts, 1),
        "registers": launch.registers,
        "spills": counts.spills,
        "warps": launch.resident_blocks,
    }
    return cells, {"instructions": cells["instructions"] <= row.limit, "spills": not counts.spills}


def count_loops(rows: list[LoopRow]) -> Table:
    table = Table("CUDA with no GPU: thread instructions for one step of one state, in `scan`")
    for row in rows if not sass.missing() else ():
        cells, met = measure_loop(row)
        table.add({"work": row.label, **cells}, met)
    return table
