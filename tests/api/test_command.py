"""`jaxscan info` and `jaxscan check`."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxscan
from tests.support.internals import cases, check, cli, info
from tests.support.processes import python
from tools import backends, emulator


def test_info():
    printed = python("-m", "jaxscan", "info")
    assert f"JAX {jax.__version__}" in printed
    assert f"native kernels ({backends.default().name})" in printed
    assert "cuda" in printed


@pytest.mark.ci
def test_check_passes_on_every_device_and_the_emulator(monkeypatch, capsys):
    emulated = emulator.backend()
    find_faults = check.find_faults
    # Other tests go through every kernel. The last case is the generated one.
    chosen = cases.CASES[::-4]
    on_emulator, generated = chosen[::2], {}
    monkeypatch.setattr(check, "CASES", chosen)

    def also_emulated(case, operands, expected, platform, device):
        yield from find_faults(case, operands, expected, platform, device)
        if platform == "cpu" and case in on_emulator:
            start = emulated.module.generated_calls()
            with backends.running_on(backends.Emulator()):
                yield from find_faults(case, operands, expected, platform, device)
            generated[case] = emulated.module.generated_calls() - start

    monkeypatch.setattr(check, "find_faults", also_emulated)
    before = emulated.module.calls()
    assert cli.main(["check"]) == 0
    assert capsys.readouterr().out.count(": ok") == len(chosen)
    assert emulated.module.calls() - before >= 5 * len(on_emulator)
    # It runs five times on the general kernel and three on a family, forward and backward.
    assert generated[chosen[0]] == 2 * (5 + 3)


@pytest.mark.slow
def test_the_whole_check():
    assert cli.main(["check"]) == 0


def test_check_says_what_it_skips_with_no_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "/absent")
    monkeypatch.setattr(check, "CASES", [dataclasses.replace(cases.CASES[-1], shape=(1, 2, 1))])
    assert cli.main(["check"]) == 0
    assert "skipped on cpu: a generated kernel needs a C++20" in capsys.readouterr().out


@pytest.fixture
def one_case(monkeypatch):
    monkeypatch.setattr(check, "CASES", [dataclasses.replace(cases.CASES[0], shape=(1, 5000, 1))])


@pytest.mark.parametrize("error", [1, np.nan, np.inf])
def test_check_fails_on_one_wrong_element(one_case, monkeypatch, capsys, error):
    right = jaxscan.cumsum

    def wrong(*args, **options):
        out, final = right(*args, **options)
        return out.at[0, 4321].add(error), final

    monkeypatch.setattr(jaxscan, "cumsum", wrong)
    assert cli.main(["check"]) == 1
    assert "1 wrong, first at (0, 4321, 0)" in capsys.readouterr().out


def test_check_fails_where_a_gpu_has_no_kernels(one_case, no_cuda_kernels, monkeypatch, capsys):
    found = info.devices()
    monkeypatch.setattr(info, "devices", lambda: found | {"cuda": found["cpu"]})
    assert cli.main(["check"]) == 1
    assert f"FAILED on {found['cpu'][0]}: this kernel needs NVRTC" in capsys.readouterr().out
