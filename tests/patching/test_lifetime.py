"""When a patch starts and ends, and the command that runs a program under one."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import lax

import jaxscan
from tests.support.internals import cli
from tests.support.processes import ROOT

PROGRAM = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import beside, numpy as np
from jax.lax import cumsum

print(__name__, sys.argv[1:], beside.NAME, os.environ["PYTHONPATH"], cumsum(np.ones(2**16)).dtype)
cumsum(np.ones(3))
sys.exit(3)
"""


def test_the_last_patch_to_be_undone_restores_jax():
    original, x, jitted = lax.cumsum, np.ones(2**16, "f"), jax.jit(lambda x: lax.cumsum(x))
    assert "jaxscan" not in jitted.lower(x).as_text()
    first = jaxscan.patch()
    with jaxscan.patch():
        imported = lax.cumsum
        for _ in range(2):
            first.undo()
        assert "jaxscan" in jitted.lower(x).as_text()
    assert lax.cumsum is original
    assert "jaxscan" not in jitted.lower(x).as_text()
    assert not jaxscan.explain(imported, x)


def test_a_wrapper_that_outlives_a_patch_is_harmless(monkeypatch):
    monkeypatch.setattr(lax, "cumsum", lax.cumsum)  # This restores it in the end.
    with jaxscan.patch():
        inner = lax.cumsum
        lax.cumsum = wrapper = lambda x: inner(x)
    assert lax.cumsum is wrapper
    with jaxscan.patch():
        assert lax.cumsum(np.ones(3))[-1] == 3


@pytest.mark.parametrize(
    ("program", "first"), [(["folder/program.py"], ""), (["-m", "program"], "import jaxscan")]
)
def test_run(tmp_path, monkeypatch, program, first):
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "program.py").write_text(PROGRAM)
    (folder / "beside.py").write_text(f"NAME = 'found'\n{first}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = subprocess.run(
        [sys.executable, "-m", "jaxscan", "run", "--report", *program, "--report", "-m", "--", "a"],
        cwd=folder if "-m" in program else tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"__main__ ['--report', '-m', '--', 'a'] found {ROOT} float64\n"
    assert result.returncode == 3
    assert "program.py:7: cumsum ran as a built-in kernel, because it scans 65,536" in result.stderr
    assert "program.py:8: cumsum ran as plain JAX, because it has fewer than" in result.stderr


@pytest.mark.parametrize(("words", "message"), [([], "name a script"), (["absent"], "no file")])
def test_run_needs_a_program(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *words])
    assert message in capsys.readouterr().err
