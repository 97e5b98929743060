"""Executes the sm_90 machine code (SASS) of the CUDA kernels on the CPU, and counts what it does.

It is a back end like the emulator, and has the same real planner, loader and launch code. But its
kernels are those that nvcc and NVRTC make for an H100. Blocks run in order, so it finds no races.

- cubin.py parses a kernel, and threads.py holds a block's registers.
- integers.py, floats.py, lanes.py and memory.py define the instructions.
- block.py has the control flow.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxscan._runtime import backends, cuda, nvrtc
from jaxscan._runtime.units import Unit
from tools import emulator
from tools.sass import cubin
from tools.sass.block import Block
from tools.sass.memory import LOCAL_BYTES, RESERVED_SHARED_BYTES, Buffer, Counts, Memory, Use
from tools.sass.threads import WARP

# Another compiler would give other counts, and perhaps instructions that this tool does not know.
TARGET = cuda.Target(architecture=90, is_ptx=False, cuda_version=13000)


@dataclasses.dataclass
class Launch:
    """A launch that has run. Its counts are those of the blocks that ran."""

    blocks: int
    blocks_run: int
    threads: int
    shared_bytes: int
    registers: int
    counts: Counts

    @property
    def blocks_by_shared_memory(self) -> int:
        """An H100's multiprocessor has 228 KiB, which it hands out in units of 128 bytes."""
        return (228 << 10) // _round_up(self.shared_bytes + RESERVED_SHARED_BYTES, 128)

    @property
    def resident_blocks(self) -> int:
        """This many fit on a multiprocessor, each quarter of which has 16,384 registers."""
        warps = min(4 * (16384 // _round_up(WARP * self.registers, 256)), 64)
        return min(warps // -(-self.threads // WARP), self.blocks_by_shared_memory, 32)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def missing() -> str | None:
    """Says what this machine lacks to run the tool, if anything."""
    versions = [compiler.version for compiler in nvrtc.installed()]
    if cubin.find_nvdisasm() is None or TARGET.cuda_version not in versions:
        return "nvdisasm and NVRTC 13.0, from `pip install --group cuda-inspection`"
    return None


class _Toolchain(cuda.CudaToolchain):
    """It takes the package's cubin if the pinned nvcc built it, and otherwise uses NVRTC."""

    def __init__(self, module: object) -> None:
        suffix = f".{TARGET.name}.cuda_{TARGET.cuda_version}.cubin"
        super().__init__(module, [path for path in cuda.cubins() if path.name.endswith(suffix)])

    def targets(self, unit: Unit) -> list[cuda.Target]:
        return [] if self._find_prebuilt(unit, TARGET.architecture) else [TARGET]

    def is_required(self, unit: Unit, target: cuda.Target) -> bool:
        return True


@functools.cache
def backend() -> backends.Backend:
    if lacking := missing():
        raise RuntimeError(f"Executing machine code needs {lacking}.")
    module = emulator.module("jaxscan_sass")
    return backends.register("jaxscan_sass_scan", module, "cpu", _Toolchain)


@contextlib.contextmanager
def executing(samples: int | None = None) -> Iterator[list[Launch]]:
    """Within it, jaxscan's calls on the CPU run machine code. The list gets each launch.

    With `samples`, only that many blocks of each launch run, so the results are incomplete. Wait
    for the results before the context ends.
    """
    launches: list[Launch] = []
    run = functools.partial(launch, samples=samples)
    with backends.substitute("cpu", backend()):
        module = emulator.module("jaxscan_sass")
        module.set_executor(lambda *call: launches.append(run(*call)))
        try:
            yield launches
        finally:
            module.set_executor(None)


def _bytes_at(address: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def launch(
    image: bytes,
    blocks: int,
    threads: int,
    shared_bytes: int,
    parameters: int,
    attached: Sequence[tuple[Use, int, int]],
    samples: int | None = None,
) -> Launch:
    """`parameters` is the address of the array that cuLaunchKernel takes. Raises ExecutionError."""
    kernel = cubin.read(image)
    constants = np.zeros(max(map(sum, kernel.parameters)), np.uint8)
    pointers = (ctypes.c_size_t * len(kernel.parameters)).from_address(parameters)
    for (offset, size), pointer in zip(kernel.parameters, pointers, strict=True):
        constants[offset : offset + size] = _bytes_at(pointer, size)
    buffers = [Buffer(use, at, _bytes_at(at, size)) for use, at, size in attached if size]

    chosen: Sequence[int] = range(blocks)
    if samples is not None and samples < blocks:
        chosen = np.random.default_rng(0).choice(blocks, samples, replace=False).tolist()
    counts = Counts()
    for index in chosen:
        shared = np.full(shared_bytes, 0xFF, np.uint8)
        local = np.full(threads * LOCAL_BYTES, 0xFF, np.uint8)
        memory = Memory(constants, buffers, shared, local, counts, len(chosen) < blocks)
        Block(kernel, threads, index, memory).run()
    return Launch(blocks, len(chosen), threads, shared_bytes, kernel.registers, counts)
