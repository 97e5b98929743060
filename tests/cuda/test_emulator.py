"""The emulator catches the faults that tools/emulator/stress/faults.cc plants in the kernel."""

import re
import subprocess

import pytest

from tests.support.internals import toolchains
from tools import emulator


@pytest.mark.parametrize(
    ("fault", "build", "report"),
    [
        pytest.param("harmless-race", "thread", "data race", marks=pytest.mark.ci),
        ("divergent-barrier", "plain", "skip a barrier"),
        ("mask-without-own-lane", "plain", "not in its own mask"),
        ("mask-without-source", "plain", "outside its mask"),
        ("unequal-masks", "plain", "different masks"),
        ("absent-lane", "plain", "different masks|never comes"),
        ("missing-wait", "plain", "copies in flight"),
        ("misaligned-load", "plain", "misaligned"),
        ("buffer-overrun", "plain", "out of bounds"),
        pytest.param("shared-overrun", "address", "AddressSanitizer", marks=pytest.mark.ci),
        ("uncleared-scratch", "plain", "uncleared scratch"),
        ("ticket-from-block-index", "plain", "deadlock"),
        ("swapped-operands", "plain", "differs"),
        ("unloaded-kernel", "plain", "not loaded in this context"),
        ("large-block", "plain", "the block is outside CUDA's limits"),
        ("large-grid", "plain", "the grid is outside CUDA's limits"),
        ("large-shared-memory", "plain", "shared memory is outside CUDA's limits"),
    ],
)
def test_planted_fault(fault, build, report):
    result = emulator.run_program(f"faults_{build}", fault)
    assert result.returncode != 0
    assert re.search(report, result.stderr)


def test_the_loss_of_any_barrier_or_warp_sync_changes_a_result():
    healthy = emulator.run_program("faults_plain", "none")
    assert healthy.returncode == 0, healthy.stderr
    barriers = healthy.stdout.splitlines()
    assert len(barriers) > 5
    for barrier in barriers:
        result = emulator.run_program("faults_plain", "missing-barrier", barrier)
        assert result.returncode != 0, barrier


def test_bare_shared_variable_does_not_compile():
    includes = [emulator.SOURCE / "include", emulator.SOURCE, emulator.ROOT / "csrc"]
    command = [*toolchains.find_compiler(), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    command += [f"-I{include}" for include in includes]
    source = '#include "cuda/port.h"\n__shared__ int ticket;'
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert "poisoned" in result.stderr
