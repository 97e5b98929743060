"""Turns an operator into a kernel that a back end's handler can find by name."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxscan._compiler.errors import Unsupported
from jaxscan._runtime import jobs, kernel_cache, native
from jaxscan._runtime.units import Kernel, Unit
from jaxscan._runtime.user_cache import digest

_NAME_ONE = "Set CXX to a C++20 compiler for this machine, such as g++ or clang++"
# No kernel takes this many seconds to compile, even on a busy machine. A compiler that does is an
# error and not a reason to fall back, so that the load never decides which code runs.
_TIMEOUT = 1200
# A longer operator is nearly all arithmetic: -O2 hardly improves it, and takes twice as long.
# That is not so of a source that is made of loop nests.
_MAX_OPTIMISED_LINES = 600
_LIBRARY_FLAGS = (
    *("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"),
    *("-ffp-contract=off", "-pipe", "-w"),
    # GCC's induction-variable pass can express an address as an offset from a null base. Its later
    # analyses of side effects take that for a null dereference, and ignore the stores that follow.
    "-fno-delete-null-pointer-checks",
    # These undo what CXX may hold. Kernels rely on NaN, signed zeros and the order of operations,
    # and a library that is linked for fast math makes the thread that loads it flush denormals.
    *("-fno-fast-math", "-fno-unsafe-math-optimizations", "-fno-finite-math-only"),
    *("-fno-associative-math", "-fno-reciprocal-math", "-fsigned-zeros"),
)
_OPTIMISATIONS = (
    # These let square roots and rounding, written a lane at a time, become one instruction.
    *("-ftree-slp-vectorize", "-fno-math-errno", "-fno-trapping-math"),
    # Without these, GCC spends most of a long combine's time on walking over its temporaries.
    "--param=sccvn-max-alias-queries-per-access=40",
    "--param=dse-max-alias-queries-per-store=16",
)


class BuildFailure(Unsupported):
    """The fault is the machine's, and not the operator's."""


@functools.cache
def headers() -> Path:
    """Returns the folder of the headers, which is beside the modules built from them."""
    return Path(str(native.cpu.__file__)).with_name("include")


@functools.cache
def digest_headers(root: Path) -> str:
    files = sorted(root.rglob("*.h"))
    return digest(b"".join(path.name.encode() + path.read_bytes() for path in files))


class Toolchain[Target](abc.ABC):
    platform: str  # This folder of csrc has its kernels.

    def __init__(self, module: Any) -> None:
        self.module = module
        self._failures: dict[str, Unsupported] = {}  # These are keyed as the cache is.
        # The module has the kernel with this key, for each kernel's name, instance and target.
        self._added: dict[tuple[Kernel, str, Target], str] = {}

    @abc.abstractmethod
    def describe(self) -> str:
        """Names the default device's built-in kernels. Raises Unsupported if it can have none."""

    @abc.abstractmethod
    def check_compiler(self) -> None:
        """Raises Unsupported if nothing can be compiled for the default device."""

    @abc.abstractmethod
    def targets(self, unit: Unit) -> list[Target]:
        """Lists what a kernel must be compiled for, to run here. Raises Unsupported."""

    @abc.abstractmethod
    def settings(self, target: Target) -> list[str]:
        """Returns the compiler and its flags, for the cache's key. Raises Unsupported."""

    @abc.abstractmethod
    def compile(self, source: str, target: Target) -> bytes: ...

    @abc.abstractmethod
    def add(self, unit: Unit, target: Target, image: Path) -> None:
        """Hands the module a compiled kernel."""

    def source(self, unit: Unit) -> str:
        return unit.source(self.platform)

    def is_required(self, unit: Unit, target: Target) -> bool:
        """Whether a call must fall back if this target fails to compile."""
        return True

    def load(self, units: Sequence[Unit]) -> None:
        """Makes sure that the handler can run these kernels. Raises BuildFailure."""
        try:
            builds = {
                (unit.kernel, unit.instance, target): (self._key(unit, target), unit, target)
                for unit in units
                for target in self.targets(unit)
            }
        except Unsupported as error:
            raise BuildFailure(error.cause, error.remedy) from None
        missing = [
            (key, unit, target)
            for place, (key, unit, target) in builds.items()
            if self._added.get(place) != key and key not in self._failures
        ]
        # Two callers that both build one kernel only waste time.
        jobs.run_all([functools.partial(self._build, *build) for build in missing])
        for key, unit, target in builds.values():
            if key in self._failures and self.is_required(unit, target):
                raise BuildFailure(self._failures[key].cause, self._failures[key].remedy)

    def _key(self, unit: Unit, target: Target) -> str:
        settings = [digest_headers(headers()), *self.settings(target)]
        return digest("\0".join([self.source(unit), *settings]).encode())

    def _build(self, key: str, unit: Unit, target: Target) -> None:
        build = functools.partial(self.compile, self.source(unit), target)
        try:
            self.add(unit, target, kernel_cache.fetch(key, build))
        except Unsupported as error:
            self._failures[key] = error.with_traceback(None)
        except OSError as error:
            self._failures[key] = Unsupported(
                f"a compiled kernel cannot be saved ({error})",
                "Set JAXSCAN_CACHE_DIR and TMPDIR to folders that you can write to",
            )
        else:
            self._added[unit.kernel, unit.instance, target] = key


class HostToolchain(Toolchain[int]):
    """The system's C++ compiler, for the instruction set in use or one with narrower vectors.

    A target is the bytes in a vector, or 0 for the widest.
    """

    platform = "cpu"

    def describe(self) -> str:
        return self.module.describe()

    def check_compiler(self) -> None:
        self.settings(0)

    def targets(self, unit: Unit) -> list[int]:
        return [] if unit.builtin else [unit.vector_bytes]

    def flags(self, vector_bytes: int) -> list[str]:
        flags = [*_OPTIMISATIONS, *self.module.compiler_flags(vector_bytes).split()]
        if "Free Software Foundation" in _version(find_compiler()):
            # GCC would turn two selections on one condition into a branch, which data mispredicts.
            flags.append("-fno-thread-jumps")
            flags.append("-fopenmp-simd")  # It then heeds the pragma in csrc/cpu/loop/lone.h.
        if _has_libmvec():
            flags += ["-DJAXSCAN_HAS_LIBMVEC", "-Wl,--no-as-needed,-l:libmvec.so.1,--as-needed"]
        return flags

    def settings(self, vector_bytes: int) -> list[str]:
        command = find_compiler()
        system = platform.machine(), *platform.libc_ver()
        return [*command, _version(command), *system, *_LIBRARY_FLAGS, *self.flags(vector_bytes)]

    def compile(self, source: str, vector_bytes: int) -> bytes:
        with tempfile.TemporaryDirectory(prefix="jaxscan-") as folder:
            text, library = Path(folder, "kernel.cc"), Path(folder, "kernel.so")
            text.write_text(source)
            is_short = source.count("\n") <= _MAX_OPTIMISED_LINES
            level = "-O2" if is_short or "JAXSCAN_NESTS" in source else "-O1"
            # The headers come last, so that a toolchain's flags can put others in their place.
            flags = [*_LIBRARY_FLAGS, level, *self.flags(vector_bytes), "-I", headers()]
            compiler = find_compiler()
            # The compiler's own temporary files then go when this folder does.
            _run_compiler([*compiler, text, *flags, "-o", library], TMPDIR=folder)
            image = library.read_bytes() if library.exists() else b""
        if not image:
            cause = f"{compiler[0]} reports success, but writes no library"
            raise Unsupported(f"a kernel does not load, because {cause}", _NAME_ONE)
        return image

    def add(self, unit: Unit, target: int, image: Path) -> None:
        try:
            self.module.load_kernel(unit.kernel[0], os.fsencode(image))
        except RuntimeError as error:
            # This is how the loader reports a file system that is mounted `noexec`.
            is_folder = "failed to map segment" in str(error)
            remedy = "Set JAXSCAN_CACHE_DIR to a folder that you can run code from"
            raise Unsupported(
                f"a compiled kernel does not load ({error})", remedy if is_folder else _NAME_ONE
            ) from None


def find_compiler() -> tuple[str, ...]:
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        candidates = [["c++"], ["g++"], ["clang++"]]
    else:
        # It may have arguments, as in "ccache g++", or be a path with spaces.
        candidates = [[chosen]]
        with contextlib.suppress(ValueError):
            candidates.append(shlex.split(chosen))
    for program, *arguments in candidates:
        if found := shutil.which(program):
            return (found, *arguments)
    if chosen:
        raise Unsupported(
            f"a generated kernel needs a C++20 compiler, and CXX names no program: {chosen!r}",
            "Correct CXX, or unset it to use the system's compiler",
        )
    raise Unsupported(
        "a generated kernel needs a C++20 compiler, and none was found",
        "Install g++ or clang++, or name one in CXX",
    )


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    return _run_compiler([*command, "--version"])


@functools.cache
def _has_libmvec() -> bool:
    try:
        ctypes.CDLL("libmvec.so.1")
    except OSError:
        return False
    return True


def _run_compiler(command: Sequence[Any], **environment: str) -> str:
    try:
        result = jobs.run_program(command, _TIMEOUT, **environment)
    except OSError as error:
        raise Unsupported(f"the C++ compiler does not start ({error})", _NAME_ONE) from None
    except subprocess.TimeoutExpired:
        raise RuntimeError(
            f"jaxscan: {command[0]} has not finished after {_TIMEOUT} seconds. {_NAME_ONE}."
        ) from None
    if result.returncode != 0:
        raise Unsupported(f"{command[0]} failed ({first_error(result.stdout)})", _NAME_ONE)
    return result.stdout


def first_error(log: str) -> str:
    lines = log.strip().splitlines() or ["with no message"]
    return next((line for line in lines if "error" in line), lines[0])[:300]
