"""Times jaxscan beside stock JAX, the memory floor, NumPy, and PyTorch and CuPy if installed."""

from __future__ import annotations

import argparse
import faulthandler
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jaxscan_native import cpu

from benchmarks import (
    compile_times,
    custom,
    exchange,
    families,
    filters,
    fusion,
    gains,
    gpu,
    h100,
    huge_pages,
    instructions,
    large,
    large_combines,
    limits,
    loops,
    mamba_block,
    nn,
    patched,
    report,
    speed,
    traffic,
    tuning,
)
from benchmarks.gpu_rows import GPU_ROWS
from benchmarks.machine import describe_machine
from benchmarks.rows import CPU_ROWS, CUDA_ROWS
from jaxscan._cli.info import devices

_PART_TIMEOUT = 3600  # Seconds. A peer that hangs must not hang the run.
_GPU_PARTS = ("gpu", "families", "gpu-loops")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need memory too.
    h100.prepare()

    def chosen(rows: list[Any]) -> list[Any]:
        return [row for row in rows if options.rows in row.label]

    def with_huge_pages(part: str, blocks: int) -> report.Table:
        same = [f"--rows={options.rows}", f"--instruction-set={options.instruction_set}"]
        return huge_pages.repeat(part, [*same, f"--blocks={blocks}"])

    parts: dict[str, Callable[[int], report.Table]] = {
        "gpu": lambda blocks: gpu.on_gpu(chosen(GPU_ROWS), blocks),
        "families": lambda blocks: families.on_gpu(chosen(list(families.CONTESTS)), blocks),
        "gpu-loops": lambda blocks: loops.on_gpu(chosen(loops.GPU_ROWS), blocks),
        "speed": lambda blocks: speed.on_cpu(chosen(CPU_ROWS), blocks),
        "custom": lambda blocks: custom.speed(chosen(custom.ROWS), blocks),
        "loops": lambda blocks: loops.speed(chosen(loops.ROWS), blocks),
        "large-combines": lambda blocks: large.combines(chosen(large_combines.ROWS), blocks),
        "states": large.sweep,
        "layers": lambda blocks: nn.speed(chosen(nn.ROWS), blocks),
        "mamba-block": mamba_block.speed,
        "signal": filters.speed,
        "patch": lambda blocks: patched.libraries(chosen(patched.LIBRARY_ROWS), blocks),
        "patch-limits": lambda blocks: patched.limits(chosen(patched.LIMIT_ROWS), blocks),
        "fuse": fusion.gated,
        "tuning": lambda _: tuning.headroom(chosen([*CPU_ROWS, *custom.ROWS, fusion.ROW])),
        "cliffs": limits.cliffs,
        "fuse-resets": fusion.with_resets,
        "scaling": limits.scaling,
        "small": limits.small_calls,
        "compile": limits.compilation,
        "custom-compile": lambda _: custom.compilation(chosen(custom.ROWS)),
        "loop-growth": lambda blocks: loops.growth(chosen(loops.ROWS), blocks),
        "loop-compile": lambda _: compile_times.measure(chosen(compile_times.ROWS)),
        "traffic": lambda _: traffic.without_gpu(chosen(CUDA_ROWS)),
        "instructions": lambda _: instructions.count(chosen(instructions.ROWS)),
        "loop-instructions": lambda _: instructions.count_loops(chosen(list(instructions.LOOPS))),
        "exchange": lambda _: exchange.between_devices(),
    }
    for part in ("speed", "custom", "loops", "fuse", "cliffs"):
        parts[f"{part}-huge-pages"] = functools.partial(with_huge_pages, part)
    possible = [part for part in parts if part not in _GPU_PARTS or "cuda" in devices()]
    usual = [part for part in possible if part != "tuning"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=parts,
        default=usual,
        help="default: all that can run, but tuning",
    )
    parser.add_argument("--rows", default="", help="time only the rows whose label holds this text")
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks for each side")
    parser.add_argument("--instruction-set", choices=cpu.instruction_sets(), default=cpu.describe())
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"), help="a folder")
    options = parser.parse_args()
    rows: list[Any] = [*CPU_ROWS, *custom.ROWS, fusion.ROW, *CUDA_ROWS, *GPU_ROWS]
    rows += [
        *instructions.ROWS,
        *families.CONTESTS,
        *compile_times.ROWS,
        *nn.ROWS,
        *patched.LIBRARY_ROWS,
        *patched.LIMIT_ROWS,
        *instructions.LOOPS,
    ]
    if not chosen(rows):
        labels = "; ".join(dict.fromkeys(row.label for row in rows))
        parser.error(f"no row holds {options.rows!r}. They are: {labels}")
    if not set(options.parts) <= set(possible):
        parser.error(f"JAX finds no CUDA device for the parts {', '.join(_GPU_PARTS)}")
    if options.blocks < 1:
        parser.error("--blocks must be at least 1")

    cpu.use_instruction_set(options.instruction_set)
    options.output.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    caption = ", ".join(f"{name}: {value}" for name, value in machine.items())
    print(caption)
    tables = {}
    for part in options.parts:
        faulthandler.dump_traceback_later(_PART_TIMEOUT, exit=True)
        with jax.default_device(jax.devices("cpu")[0]):
            table = parts[part](options.blocks)
        if not table.rows:
            continue
        tables[part] = table
        print(f"\n{table}", flush=True)
        report.save_json(options.output / "results.json", machine, list(tables.values()))
        if part in ("speed", "speed-huge-pages", "gpu"):
            report.save_plot(options.output / f"{part}.png", table, caption)
        elif part == "states":
            large.save_sweep_plot(options.output / f"{part}.png", table, caption)
    faulthandler.cancel_dump_traceback_later()
    if "patch" in tables and "loops" in tables:
        gains.save_plot(options.output / "gains.png", tables["patch"], tables["loops"], caption)
    misses = sum(table.misses for table in tables.values())
    print(f"\n{misses} targets missed. Saved in {options.output}.")


if __name__ == "__main__":
    main()
