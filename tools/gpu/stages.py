"""Runs the stages one after another, each in processes of its own, and reports on them.

A stage that fails or runs out of time does not stop the next. Its output goes straight to its log,
and the summary is written again after each, so a run that is cut short leaves all that it learnt.
This process never imports JAX, and so holds no part of the GPU.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, TextIO

from benchmarks.report import Table
from tools.gpu.bundle import ROOT

# In the order that they run, with their shares of the time. What one leaves passes to the rest.
SHARES = {"smoke": 8, "tests": 18, "benchmark": 13, "counters": 4, "sanitizer": 6, "replay": 3}
_GRACE_SECONDS = 4  # Between an interrupt, after which pytest still sums up, and a kill.
_MAX_WORKERS = 14
_COUNTERS = (
    "gpu__time_duration.sum",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "smsp__thread_inst_executed.sum",
    "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "smsp__warp_issue_stalled_barrier_per_warp_active.pct",
    "smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct",
    "launch__registers_per_thread",
    "launch__occupancy_limit_shared_mem",
)
_SANITIZERS = ("memcheck", "racecheck", "synccheck")


class Stage(NamedTuple):
    name: str
    commands: list[list[str]]  # They run side by side, and share a log.
    environment: dict[str, str] | None = None


def plan(output: Path, rehearse: bool, tests: str, rows: str) -> list[Stage]:
    backend = "emulator" if rehearse else "gpu"

    def program(name: str) -> list[str]:
        options = [f"--backend={backend}", f"--rows={rows}", f"--output={output}"]
        return [sys.executable, "-m", "tools.gpu.programs", name, *options]

    def under(tools: list[list[str]], name: str) -> list[list[str]]:
        """NVIDIA's tools do not start without a GPU."""
        return [program(name)] if rehearse else [[*tool, *program(name)] for tool in tools]

    workers = min(os.cpu_count() or 1, _MAX_WORKERS)
    pytest = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-p", "pytest_timeout"]
    pytest += ["-p", "tools.gpu.selection", f"--backend={backend}", "-k", tests, "--verbose"]
    pytest += ["-m", "not slow"]
    # With small chunks, workers take the tests nearly in the order that the plugin gives them.
    pytest += [f"--numprocesses={workers}", "--dist=load", "--maxschedchunk=2", "--tb=short"]
    ncu = ["ncu", "--clock-control", "none", "--kernel-name", "regex:jaxscan"]
    ncu += ["--metrics", ",".join(_COUNTERS)]
    sanitizer = ["compute-sanitizer", "--kernel-name", "kns=jaxscan", "--error-exitcode", "1"]
    sanitizer += ["--report-api-errors", "no"]  # XLA probes the driver with calls that may fail.
    sanitizers = [[*sanitizer, "--tool", tool, "--prefix", f"{tool}:"] for tool in _SANITIZERS]
    no_graphs = {"XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer="}
    return [
        Stage("smoke", [program("smoke")]),
        # Whatever other plugins the machine has could turn a warning into an error.
        Stage("tests", [pytest], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}),
        Stage("benchmark", [program("benchmark")]),
        Stage("counters", under([ncu], "counters"), no_graphs),
        # In XLA's pool, an access past the end of an array would still be to allocated memory.
        Stage(
            "sanitizer",
            under(sanitizers, "sanitizer"),
            no_graphs | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
        ),
        Stage("replay", [program("replay")]),
    ]


def run(stages: list[Stage], output: Path, seconds: float, rehearse: bool) -> bool:
    """Returns whether every stage passed."""
    output.mkdir(parents=True, exist_ok=True)
    table = Table("A rehearsal in the emulator, with no GPU" if rehearse else "On the GPU")
    deadline = time.monotonic() + seconds
    for index, stage in enumerate(stages):
        start, later = time.monotonic(), stages[index:]
        share = SHARES[stage.name] / sum(SHARES[other.name] for other in later)
        limit = share * max(deadline - start - _GRACE_SECONDS, 0)
        print(f"{stage.name}: at most {limit:.0f} s", flush=True)
        log = output / f"{stage.name}.log"
        log.write_text("".join(f"$ {shlex.join(command)}\n" for command in stage.commands))
        with log.open("a") as file:
            result = _run_stage(stage, file, limit)
        lines = log.read_text(errors="replace").strip().splitlines()
        table.add(
            {"stage": stage.name, "result": result, "seconds": round(time.monotonic() - start)}
            | {"last line": lines[-1].strip("= ")[:100]}
        )
        (output / "summary.md").write_text(f"{table}\n")
        if result != "passed":
            print(*(f"    {line[:200]}" for line in lines[-8:]), sep="\n", flush=True)
    print(f"\n{table}\n\nThe logs are in {output}.")
    return all(row["result"] == "passed" for row in table.rows)


def _run_stage(stage: Stage, log: TextIO, seconds: float) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "PYTHONPATH": path,
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAXSCAN_STAGE_DEADLINE": str(time.time() + seconds),
        # The tests use this folder too. It has no tunings, so the planner's schedules are timed.
        "JAXSCAN_CACHE_DIR": str(ROOT / "build" / "cache"),
    }
    processes, deadline = [], time.monotonic() + seconds
    try:
        for command in stage.commands:
            processes.append(
                subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=environment | (stage.environment or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )
        codes = [process.wait(deadline - time.monotonic()) for process in processes]
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    except OSError as error:
        print(error, file=log)
        return "FAILED"
    finally:
        _stop(processes)
    return "FAILED" if any(codes) else "passed"


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Ends them and their children, which would otherwise keep the GPU busy in the next stage."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for number in (signal.SIGINT, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0.2))
