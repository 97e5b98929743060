"""What the stages run, on a GPU or in the emulator. Each ends with a line that sums it up."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import os
import runpy
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxscan
from benchmarks import families, gpu, loops, report
from benchmarks.gpu_rows import GPU_ROWS
from benchmarks.machine import describe_machine
from benchmarks.rows import Row
from benchmarks.workloads import Workload
from jaxscan._cli import check, info
from jaxscan._cli.cases import CASES, Case
from tools import backends
from tools.gpu.bundle import ROOT

Check = Callable[[], None]  # It raises if it finds a fault.

_EXIT_SECONDS = 4
_PROFILED_ROWS = 8
_REPLAYED_ROWS = ("cumsum", "linear_recurrence+vjp", "2x2 combine", "max+indices")
_REPLAYS = 40
_LOOP_CASES = [case for case in CASES if case.function == "scan"]
WITH_GRAPHS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
WITHOUT_GRAPHS: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}


@dataclasses.dataclass(frozen=True)
class Setting:
    backend: backends.Backend
    rows: list[Row]
    contests: dict[Row, tuple[str, ...]]
    loops: list[Workload]
    output: Path


def _run_checks(setting: Setting, checks: dict[str, Check]) -> bool:
    """Stops early enough to exit cleanly, as NVIDIA's tools report only then."""
    deadline = float(os.environ.get("JAXSCAN_STAGE_DEADLINE", "inf")) - _EXIT_SECONDS
    passed, longest = 0, 0.0
    for number, (name, function) in enumerate(checks.items()):
        start = time.time()
        if number > 0 and start + longest > deadline:
            print(f"There is no time for the last {len(checks) - number}.")
            break
        print(f"{name} ...")
        try:
            with backends.running_on(setting.backend):
                function()
            passed += 1
        except Exception:
            traceback.print_exc()
            print(f"{name}: FAILED")
        # The first check also starts the GPU, so it says little about the others.
        longest = max(longest, time.time() - start) if number > 0 else 0
    print(f"{passed} of {len(checks)} checks pass.")
    return passed == len(checks)


def _check_case(backend: backends.Backend, case: Case) -> None:
    """Compares each strategy with the reference on the CPU, as `jaxscan check` does."""
    with jax.enable_x64(case.needs_x64):
        operands = case.operands()
        with jax.default_device(jax.devices("cpu")[0]):
            expected = case.evaluate(jaxscan.reference, operands)()
        device = jax.local_devices(backend=backend.platform)[0]
        faults = list(check.find_faults(case, operands, expected, backend.platform, device))
    assert not faults, faults


def _cases(setting: Setting, cases: list[Case]) -> dict[str, Check]:
    return {str(case): functools.partial(_check_case, setting.backend, case) for case in cases}


def _shifted_update() -> None:
    """XLA would fuse this into a call whose result overlaps its operand."""
    program = jax.jit(lambda x: x.at[1:].set(jaxscan.cumsum(x[:-1])), donate_argnums=0)
    np.testing.assert_array_equal(program(jnp.ones(16_385))[1:], np.arange(1, 16_385))


def _compiled_at_run_time() -> None:
    """A built-in kernel takes this path on a GPU that the build has no cubins for."""
    sums = jaxscan.cumsum(jnp.ones(100_000), schedule=jaxscan.Schedule(unroll=2))
    np.testing.assert_array_equal(sums, np.arange(1, 100_001))


def _quickstart() -> None:
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")


def smoke(setting: Setting) -> bool:
    info.show()
    gradient = next(case for case in CASES if "gradient" in case.options)
    generated = next(case for case in CASES if case.is_custom)
    more = {
        "the quickstart": _quickstart,
        "a shifted update": _shifted_update,
        "a built-in that is compiled at run time": _compiled_at_run_time,
    }
    return _run_checks(
        setting, _cases(setting, [CASES[0], gradient, generated, _LOOP_CASES[0]]) | more
    )


def benchmark(setting: Setting) -> bool:
    """Times the planner's choices against the peers and the other families, and then the loops."""
    platform, tables = setting.backend.platform, {}
    parts = (
        gpu.row_by_row(setting.rows, 3, platform),
        families.row_by_row(setting.contests, 3, platform),
        loops.row_by_row(setting.loops, 1, platform),
    )
    with backends.running_on(setting.backend):
        for table in itertools.chain(*parts):
            print(table.rows[-1])
            tables[table.title] = table
            report.save_json(
                setting.output / "benchmark.json", describe_machine(), list(tables.values())
            )
    rows = [row for table in tables.values() for row in table.rows]
    errors, met = sum("error" in row for row in rows), sum(not row["missed"] for row in rows)
    print("", *tables.values(), sep="\n\n")
    print(f"\n{met} of {len(rows)} rows meet their targets, and {errors} fail.")
    return not errors


def counters(setting: Setting) -> bool:
    """Nsight Compute prints a section for each launch, in this order."""

    def launch(row: Row) -> None:
        jax.block_until_ready(jax.jit(row.ours())(*gpu.operands_of(row)))

    rows = setting.rows[:_PROFILED_ROWS]
    return _run_checks(setting, {row.label: functools.partial(launch, row) for row in rows})


def sanitizer(setting: Setting) -> bool:
    """Runs the loops, every kernel of the families, and the general one on the same layouts."""
    cases = _LOOP_CASES + [case for case in CASES[::-1] if case.family]
    return _run_checks(setting, _cases(setting, cases))


def _replay(backend: backends.Backend, row: Row) -> None:
    """A graph reuses its scratch, so a stale prefix would show as the other input's bits."""
    first = gpu.operands_of(row)
    inputs = [first, [x[::-1] for x in first]]
    lowered = jax.jit(row.ours()).lower(*first)

    def bits(program: Any, operands: Any) -> list[bytes]:
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(program(*operands))]

    plain, graph = lowered.compile(WITHOUT_GRAPHS), lowered.compile(WITH_GRAPHS)
    expected, before = [bits(plain, operands) for operands in inputs], backend.calls()
    for run in range(_REPLAYS):
        assert bits(graph, inputs[run % 2]) == expected[run % 2], f"run {run} has other bits"
    # No handler runs when XLA replays a graph. On the CPU, where the emulator is, it has none.
    replayed = _REPLAYS - (backend.calls() - before) // row.kernels
    print(f"{replayed} of {_REPLAYS} runs were replays.")
    assert replayed > 0 or backend.platform == "cpu", "XLA replayed no graph"


def replay(setting: Setting) -> bool:
    """Replays graphs on arrays that are cheap to copy back, yet long enough to be chained."""
    rows = {row.work: row for row in GPU_ROWS if row.work in _REPLAYED_ROWS}
    length = 2**15 if setting.backend.platform == "cpu" else 2**20
    lines = [dataclasses.replace(row, shape=(length,), axis=0) for row in rows.values()]
    checks = {row.label: functools.partial(_replay, setting.backend, row) for row in lines}
    return _run_checks(setting, dict(checks))


def _shrunk(row: Row) -> Row:
    """Makes a row small enough for the emulator. Odd extents stay odd."""
    limit = round(2 ** (12 / len(row.shape)))
    return dataclasses.replace(row, shape=tuple(min(n, limit + n % 2) for n in row.shape))


def main() -> int:
    programs = {f.__name__: f for f in (smoke, benchmark, counters, sanitizer, replay)}
    parser = argparse.ArgumentParser()
    parser.add_argument("program", choices=programs)
    parser.add_argument("--backend", choices=["gpu", "emulator"], required=True)
    parser.add_argument("--rows", default="")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    warnings.simplefilter("error", jaxscan.FallbackWarning)
    rows = [row for row in GPU_ROWS if options.rows in row.label]
    contests = {row: names for row, names in families.CONTESTS.items() if options.rows in row.label}
    workloads = [x for x in loops.GPU_ROWS if options.rows in x.label]
    if not rows and not contests and not workloads:
        parser.error(f"no row holds {options.rows!r}")
    if options.backend == "emulator":
        jax.config.update("jax_platforms", "cpu")
        contests = {_shrunk(row): names for row, names in contests.items()}
        workloads = [x.resized(**{k: min(n, 5) for k, n in x.sizes.items()}) for x in workloads]
        setting = Setting(
            backends.Emulator(), list(map(_shrunk, rows)), contests, workloads, options.output
        )
    elif backends.has_gpu():
        setting = Setting(backends.Gpu(), rows, contests, workloads, options.output)
    else:
        raise SystemExit("JAX finds no CUDA device. To use the emulator instead, add --rehearse.")
    return 0 if programs[options.program](setting) else 1


if __name__ == "__main__":
    sys.exit(main())
