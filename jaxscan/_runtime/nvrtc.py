"""NVIDIA's run-time compiler. It needs no driver, and several versions may be installed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from ctypes import byref
from pathlib import Path

from jaxscan._compiler.errors import Unsupported
from jaxscan._runtime.toolchains import first_error


class Nvrtc:
    """One version of the library."""

    def __init__(self, path: str) -> None:
        """Raises OSError."""
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", byref(major), byref(minor))
        self.name = f"NVRTC {major.value}.{minor.value}"
        self.version = 1000 * major.value + 10 * minor.value  # CUDA numbers its versions so.
        # NVRTC opens this by name, which the loader cannot find inside a wheel.
        for builtins in Path(path).parent.glob(f"libnvrtc-builtins.so.{major.value}.{minor.value}"):
            ctypes.CDLL(str(builtins))
        self._call("GetNumSupportedArchs", byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", architectures)
        self.architectures = list(architectures)  # They ascend, and 90 is sm_90.

    def compile(self, source: str, flags: Sequence[str], to_ptx: bool) -> bytes:
        """Returns PTX or a cubin, whichever `flags` name as the target. Raises Unsupported."""
        program = ctypes.c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            options = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
            if self._library.nvrtcCompileProgram(program, len(options), options):
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise Unsupported(f"{self.name} failed ({first_error(log)})", "Update it")
            return self._read(program, "PTX" if to_ptx else "CUBIN")
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{function}")(*arguments):
            cause = self._library.nvrtcGetErrorString(status).decode()
            raise Unsupported(f"NVRTC failed ({cause})", "Reinstall it")

    def _read(self, program: ctypes.c_void_p, output: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{output}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{output}", program, buffer)
        return buffer.raw


def _paths() -> Iterator[str]:
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda import pathfinder

        yield pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    # That is the newest major version, whatever the driver. CUDA 12's may be here beside it.
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        yield from map(str, Path(root).glob("*/lib/libnvrtc.so.12"))
    yield "libnvrtc.so.12"


@functools.cache
def installed() -> list[Nvrtc]:
    """Lists each version from 12 on that loads, with the preferred one first."""
    found: dict[int, Nvrtc] = {}
    for path in _paths():
        with contextlib.suppress(OSError):
            nvrtc = Nvrtc(path)
            found.setdefault(nvrtc.version, nvrtc)
    return [nvrtc for version, nvrtc in found.items() if version >= 12000]
