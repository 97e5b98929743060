"""The least time that a row's memory traffic can take."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import jax
from jax import Array

_HERE = Path(__file__).parent
_TARGET = "jaxscan_floor"


@functools.cache
def _register() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "floor.so")
        flags = ["-std=c++20", "-O2", "-march=native", "-shared", "-fPIC", "-w"]
        includes = ["-I", str(_HERE.parent / "csrc"), "-I", jax.ffi.include_dir()]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, *includes, _HERE / "floor.cc", "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.jaxscan_floor), platform="cpu")
    return library


def move(*operands: Array, results: int = 1) -> list[Array]:
    """Reads the operands, which have one shape, and writes `results` more arrays of it."""
    _register()
    # XLA would drop a call with no result.
    like = jax.ShapeDtypeStruct(operands[0].shape if results else (1,), operands[0].dtype)
    return list(jax.ffi.ffi_call(_TARGET, [like] * max(results, 1))(*operands))
