"""`scan` beside the best loop in stock JAX: speed, memory and growth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm import tqdm

import jaxscan
from benchmarks.report import Table, finished
from benchmarks.rows import Function
from benchmarks.stock import checkpointed_scan, unrolled_scan
from benchmarks.timing import Side, medians
from benchmarks.workloads import WORKLOADS, Workload, gradient

ROWS = list(WORKLOADS.values())
# On a GPU, `lax.scan` launches kernels at every step, so longer loops would take too long to time.
GPU_ROWS = [x.resized(steps=min(x.sizes["steps"], 2048)) for x in ROWS[::-1]]
GPU_GAIN = 20  # This is the target over a plain `lax.scan`. No other form may be faster than ours.

# A GPU's loops wait for their launches, and checkpoints would only add more of those.
_GPU_SCANS: dict[str, Function] = {"scan": lax.scan, "unrolled scan": unrolled_scan}
STOCK_SCANS = _GPU_SCANS | {"checkpointed scan": checkpointed_scan}
_SPARE_BYTES = 16 << 20
_GROWTH, _MAX_SLOWDOWN = 10, 12


def compiled(function: Function, data: Any) -> tuple[Any, Side]:
    program = jax.jit(function).lower(*data).compile()
    return program, lambda: jax.block_until_ready(program(*data))


def check(label: str, ours: Any, theirs: Any) -> None:
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        error, size = (float(jnp.abs(x).max()) for x in (mine - other, other))
        tolerance = 1e-3 if mine.dtype.itemsize >= 4 else 3e-2
        if not error < tolerance * size:  # A NaN on either side fails too.
            raise AssertionError(f"{label}: the results differ by {error}, at a size of {size}.")


def temporaries(program: Any, output: Any) -> tuple[float, bool]:
    """Returns the MiB of a gradient's temporaries, and whether that meets the target."""
    memory = program.memory_analysis()
    moved = memory.argument_size_in_bytes + memory.output_size_in_bytes
    moved += output.size * output.dtype.itemsize
    return memory.temp_size_in_bytes / 2**20, memory.temp_size_in_bytes <= 2 * moved + _SPARE_BYTES


def measure(
    workload: Workload, has_gradient: bool, blocks: int, is_gpu: bool = False
) -> tuple[dict[str, Any], dict[str, bool]]:
    """Returns a row's cells, and says which of its targets it meets."""
    data = jax.device_put(workload.data())
    forms = {"": workload} | workload.rewrites()
    scans = _GPU_SCANS if is_gpu else STOCK_SCANS
    stock = {(form, name): x.on(scans[name]) for form, x in forms.items() for name in scans}
    functions = {("", "jaxscan"): workload.on(jaxscan.scan), **stock}
    programs, sides = {}, {}
    for name, function in functions.items():
        programs[name], sides[name] = compiled(
            gradient(function, data) if has_gradient else function, data
        )
        check(f"{workload.label}: {name}", sides["", "jaxscan"](), sides[name]())
    times = dict(
        zip(sides, medians({str(k): x for k, x in sides.items()}, blocks).values(), strict=True)
    )

    ours, met = times["", "jaxscan"], {}
    cells: dict[str, Any] = {}
    for form, rewritten in forms.items():
        best = min(scans, key=lambda name: times[form, name])
        prefix, ratio = "rewritten " * bool(form), times[form, best] / ours
        cells |= {f"{prefix}stock ms": times[form, best], f"{prefix}gain": ratio}
        cells[f"{prefix}form"] = f"{form}, {best}" if form else best
        met[f"{prefix}gain"] = ratio >= (1 if is_gpu else rewritten.gains[has_gradient])
    if is_gpu:
        cells["gain over lax.scan"] = times["", "scan"] / ours
        met["gain over lax.scan"] = cells["gain over lax.scan"] >= GPU_GAIN
    if has_gradient:
        cells["temporary MiB"], met["memory"] = temporaries(
            programs["", "jaxscan"], jax.eval_shape(functions["", "jaxscan"], *data)
        )
        cells["lax.scan's"] = programs["", "scan"].memory_analysis().temp_size_in_bytes / 2**20
    label = f"{workload.label}{', gradient' * has_gradient}"
    return {"work": label, "jaxscan ms": ours} | cells, met


def speed(rows: list[Workload], blocks: int) -> Table:
    table = Table("Loops; stock is the fastest `lax.scan` of the same model, or of a rewritten one")
    for workload in (progress := tqdm(rows, leave=False)):
        progress.set_description(workload.label)
        for has_gradient in (False, True):
            table.add(*measure(workload, has_gradient, blocks))
    return table


def row_by_row(rows: list[Workload], blocks: int, platform: str = "cuda") -> Iterator[Table]:
    """Times them on a GPU, and yields the table as it grows. A row that fails has an `error`."""
    device = jax.local_devices(backend=platform)[0]
    table = Table(f"Loops on {device.device_kind}")
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        for has_gradient in (False, True):
            for workload in rows:
                with table.recording_failure(workload.label):
                    table.add(*measure(workload, has_gradient, blocks, is_gpu=True))
                yield table


def on_gpu(rows: list[Workload], blocks: int) -> Table:
    return finished(row_by_row(rows, blocks))


def growth(rows: list[Workload], blocks: int) -> Table:
    table = Table(f"Loops: the time for {_GROWTH} times the steps or the batch, over that for one")
    for workload in tqdm(rows, "growing loops", leave=False):
        cells: dict[str, float] = {}
        for size in {"steps", "batch"}.intersection(workload.sizes):
            larger = workload.resized(**{size: _GROWTH * workload.sizes[size]})
            for has_gradient in (False, True):
                sides = {}
                for name, x in (("one", workload), ("many", larger)):
                    data, function = jax.device_put(x.data()), x.on(jaxscan.scan)
                    sides[name] = compiled(
                        gradient(function, data) if has_gradient else function, data
                    )[1]
                times = medians(sides, blocks)
                cells[f"{size}{', gradient' * has_gradient}"] = times["many"] / times["one"]
        cells = dict(sorted(cells.items()))
        table.add(
            {"work": workload.label, **cells}, {k: x <= _MAX_SLOWDOWN for k, x in cells.items()}
        )
    return table
