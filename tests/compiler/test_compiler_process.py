"""The C++ compiler as a child process: its flags, its threads, and what an interrupt leaves."""

import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.support.internals import toolchains
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.ci

FILL = """
import jax.numpy as jnp, jaxscan, threading, warnings
warnings.simplefilter("error", jaxscan.FallbackWarning)
def fill():
    x = jnp.array([1, jnp.nan, 2, jnp.nan])
    print(jaxscan.associative_scan(lambda p, q: jnp.where(jnp.isnan(q), p, q), x).tolist())
"""
FILLED = "[1.0, 1.0, 2.0, 2.0]"
# A compiler with a child, as GCC's driver has. The child holds a pipe open for as long as it lives.
SLOW_COMPILER = """
import subprocess, sys, tempfile
if "--version" not in sys.argv:
    tempfile.mkstemp()
    child = "import sys, time; pipe = open(sys.argv[1], 'wb', 0); pipe.write(b'.'); time.sleep(100)"
    subprocess.run([sys.executable, "-c", child, sys.argv[1]])
"""


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast"])
def test_fast_math_in_cxx_is_undone(tmp_path, flag):
    compiler = shlex.join([*toolchains.find_compiler(), flag])
    program = FILL + "fill(); print(float('1e-310') / 2)"  # Subnormals are not flushed either.
    printed = python("-c", program, CXX=compiler, JAXSCAN_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == [FILLED, "5e-311"]


def test_a_thread_that_outlives_the_main_one(tmp_path):
    program = (
        FILL + "threading.Thread(target=lambda: (threading.main_thread().join(), fill())).start()"
    )
    assert python("-c", program, JAXSCAN_CACHE_DIR=str(tmp_path)).strip() == FILLED


def test_an_interrupt_leaves_no_process_and_no_file(tmp_path):
    temporary, pipe = tmp_path / "temporary", tmp_path / "pipe"
    temporary.mkdir()
    os.mkfifo(pipe)
    environment = os.environ | {
        "CXX": shlex.join([sys.executable, "-c", SLOW_COMPILER, str(pipe)]),
        "TMPDIR": str(temporary),
        "JAXSCAN_CACHE_DIR": str(tmp_path / "cache"),
    }
    # A job that a shell started in the background inherits an ignored SIGINT.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", listen + FILL + "fill()"]
    with (
        subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE) as process,
        pipe.open("rb") as from_child,
    ):
        assert from_child.read(1) == b"."
        start = time.monotonic()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate()[1]
        assert from_child.read() == b""
        assert time.monotonic() - start < 90  # So the child did not just finish its sleep.
    assert not list(temporary.iterdir())
