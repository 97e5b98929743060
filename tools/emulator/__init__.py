"""Builds the CUDA emulator on first use, with CMake and the host compiler alone."""

from __future__ import annotations

import fcntl
import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from jaxscan._runtime import backends, cuda, toolchains
from jaxscan._runtime.units import Unit

SOURCE = Path(__file__).parent
ROOT = SOURCE.parents[1]
BUILD = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}"


def _cmake(*arguments: object) -> None:
    result = subprocess.run(["cmake", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"The emulator did not build:\n{result.stdout}{result.stderr}")


@functools.cache
def build(target: str) -> Path:
    """Brings a target up to date, and returns the build folder."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test processes share the folder.
        _cmake("-S", SOURCE, "-B", BUILD, f"-DPython_EXECUTABLE={sys.executable}")
        _cmake("--build", BUILD, "--target", target, "--parallel", min(os.cpu_count() or 1, 8))
    return BUILD


@functools.cache
def module(name: str = "jaxscan_emulator") -> Any:
    """Returns a native module. Beside a back end's functions it has `configure` and `traffic`."""
    (path,) = build(name).glob(f"{name}.*.so")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@functools.cache
def backend() -> backends.Backend:
    """Returns the emulated CUDA back end, which runs in place of the CPU's."""
    return backends.register("jaxscan_emulated_scan", module(), "cpu", EmulatorToolchain)


class EmulatorToolchain(toolchains.HostToolchain):
    """Builds a generated CUDA kernel with the host compiler. Its image is the library's path."""

    platform = "cuda"

    def describe(self) -> str:
        return "emulated"

    def source(self, unit: Unit) -> str:
        """An instance reads its formats and options at run time, so that calls share builds."""
        fixed = "#define JAXSCAN_(FORMATS|OPTION_VALUES) .*\n"
        return re.sub(fixed, "", super().source(unit))

    def flags(self, vector_bytes: int) -> list[str]:
        return [
            "-O1",
            "-fno-strict-aliasing",
            f"-I{SOURCE / 'include'}",
            f"-I{SOURCE}",
            self.module.__file__,
        ]

    def settings(self, vector_bytes: int) -> list[str]:
        return [*super().settings(0), toolchains.digest_headers(SOURCE)]

    def add(self, unit: Unit, target: int, image: Path) -> None:
        cuda.add_image(self.module, unit, cuda.Target(90, False, 13000), os.fsencode(image))


def run_program(target: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    """Builds and runs one of the programs in stress/."""
    command = [str(build(target) / target), *map(str, arguments)]
    # Older sanitizers crash at start-up if the kernel randomises addresses too widely.
    fixed = ["setarch", platform.machine(), "-R"]
    if (
        shutil.which("setarch")
        and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    ):
        command = fixed + command
    # The pool of fibers is never freed.
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(
        command, env=os.environ | options, capture_output=True, text=True, timeout=400
    )
