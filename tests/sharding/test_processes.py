"""Behaviour that needs a process of its own."""

import concurrent.futures
import json
import socket

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.ci


def test_concurrent_calls_give_the_same_bits_on_any_pool():
    outputs = {
        python("-m", "tests.support.concurrent_calls", cores, threads)
        for cores, threads in ((1, 1), (1, 3), (2, 2), (2, 8))
    }
    assert len(outputs) == 1
    assert "baseline" in outputs.pop()


def job(module, *arguments):
    """Runs a module as two processes of one job, and returns what each prints."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: python("-m", module, *arguments, port, rank), (0, 1)))


def test_two_processes_share_a_scan():
    assert all("2 of 4 devices" in out for out in job("tests.support.sharded_process", "join"))


def test_unlike_hosts_lower_the_same_text(tmp_path):
    first, second = (
        json.loads(out.splitlines()[-1]) for out in job("tests.support.unlike_hosts", tmp_path)
    )
    assert first["texts"] == second["texts"]
    assert "only as `schedule=`" in first["remark"]
    assert first["with no compiler"] == second["with no compiler"] == "FallbackWarning"
    assert first["with one compiler"] == "a kernel"
    assert "compiles in process 0, but not in process 1, because" in second["with one compiler"]


def test_the_persistent_cache_hits_for_sharded_programs(tmp_path):
    first, second = (
        python("-m", "tests.support.sharded_process", "cache", tmp_path) for _ in range(2)
    )
    assert first.split() == ["miss"] * 4
    assert second.split() == ["hit"] * 4


def test_benchmark_saves_its_results(tmp_path):
    printed = python(
        "-m",
        "benchmarks",
        "--parts",
        "speed",
        "--rows",
        "(1024, 1024)",
        "--blocks",
        1,
        "--output",
        tmp_path,
    )
    (row,), *_ = json.loads((tmp_path / "results.json").read_text())["tables"].values()
    assert row["work"] in printed
    assert {"jaxscan ms", "floor ms", "stock ms", "numpy ms"} <= row.keys()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
