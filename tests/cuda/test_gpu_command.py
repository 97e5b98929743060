"""`python -m tools.gpu`: a short rehearsal, and what the command does when a stage goes wrong."""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxscan
from benchmarks import gpu, h100, loops
from benchmarks.rows import Row
from tests.support.loops import SMALL
from tests.support.processes import python
from tests.support.requirements import need_plugin
from tools import backends
from tools.gpu import bundle, programs, stages


@pytest.mark.ci
def test_a_short_rehearsal(tmp_path):
    options = ["--rehearse", "--minutes=60", "--tests=shifted_update", "--rows=2x2"]
    command = ["-m", "tools.gpu", "run", *options, f"--output={tmp_path}"]
    printed = python(*command, timeout=600, XLA_FLAGS="")
    summary = (tmp_path / "summary.md").read_text()
    assert summary in printed
    assert [line.split()[1] for line in summary.splitlines() if "| passed" in line] == [
        *stages.SHARES
    ]
    assert len(list(tmp_path.iterdir())) == 8
    assert "The results agree" in (tmp_path / "smoke.log").read_text()  # The quickstart says so.
    assert "5 passed" in summary
    ((row,),) = json.loads((tmp_path / "benchmark.json").read_text())["tables"].values()
    assert all(row[f"{side} ms"] > 0 for side in ("jaxscan", "two_pass", "copy", "stock"))


@pytest.mark.ci
def test_the_bundle_has_the_tests_and_generated_kernels_come_first(tmp_path):
    bundle.copy_sources(tmp_path)
    plugin = ["-p", "tools.gpu.selection", "--backend=emulator"]
    printed = python("-m", "pytest", *plugin, "--collect-only", "--quiet", cwd=tmp_path)
    tests = [line for line in printed.splitlines() if "::" in line]
    assert len(tests) > 300
    assert all("emulator" in test for test in tests)
    files = [test.partition("::")[0] for test in tests[:150]]
    for generated in ("tests/api/test_associative.py", "tests/api/test_fuse.py"):
        assert files.index(generated) < files.index("tests/api/test_values.py")


@pytest.mark.ci
def test_stages_go_on_after_a_failure_and_keep_to_their_time(tmp_path):
    stubborn = (
        "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "print(os.fork() or '', end=''); time.sleep(300)"
    )
    plan = [
        stages.Stage("smoke", [[sys.executable, "-c", "exit('the cause')"]]),
        stages.Stage("counters", [["an-absent-tool"]]),
        stages.Stage("tests", [[sys.executable, "-c", stubborn]]),
        stages.Stage("benchmark", [[sys.executable, "-c", "print('the end')"]]),
    ]
    start = time.monotonic()
    assert not stages.run(plan, tmp_path, 24, rehearse=True)
    assert time.monotonic() - start < 60
    rows = (tmp_path / "summary.md").read_text().splitlines()[4:]
    cells = [[cell.strip() for cell in row.split("|")] for row in rows]
    assert [row[2] for row in cells] == ["FAILED", "FAILED", "OUT OF TIME", "passed"]
    assert (cells[0][4], cells[3][4]) == ("the cause", "the end")
    assert "an-absent-tool" in cells[1][4]
    child = Path(f"/proc/{int(cells[2][4])}/cmdline")
    assert not child.exists() or not child.read_bytes()  # A zombie's command line is empty.


def test_a_wrong_row_fails_alone(monkeypatch):
    monkeypatch.setattr(jaxscan, "cummax", jaxscan.cummin)
    rows = [Row("cummax", (9, 5), 1), Row("cumsum", (9, 5), 1, dtype="bfloat16")]
    with backends.running_on(backends.Emulator()):
        *_, table = gpu.row_by_row(rows, 1, "cpu")
    assert "differs from jaxscan" in table.rows[0]["error"]
    assert table.rows[1]["jaxscan ms"] > 0


def test_a_loop_is_timed_beside_every_form_in_stock_jax(emulated):
    workload = SMALL["kalman, 4 states"]
    row = next(loops.row_by_row([workload], 1, "cpu")).rows[0]
    assert row["rewritten form"].startswith(*workload.others)
    assert row["gain over lax.scan"] >= row["gain"] > 0


@pytest.mark.parametrize("options", [programs.WITH_GRAPHS, programs.WITHOUT_GRAPHS])
def test_the_options_of_the_replay_stage_decide_whether_there_is_a_graph(tmp_path, options):
    need_plugin()
    x = jax.ShapeDtypeStruct((2**20,), jnp.float32)
    h100.lowered(jaxscan.cumsum, x).compile(options | {"xla_dump_to": str(tmp_path)})
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*"))
    assert "CustomCall" in thunks
    assert ("CommandBuffer" in thunks) == (options == programs.WITH_GRAPHS)
