"""Constant, local, shared and global memory, and what each access to them costs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from tools.sass.cubin import ExecutionError
from tools.sass.integers import Modifiers
from tools.sass.threads import WARP, Threads, following, instruction

RESERVED_SHARED_BYTES = 1024  # CUDA keeps the start of each block's shared memory for itself.
_SECTOR_BYTES = 32
_BANKS = 32
LOCAL_BYTES = 4096  # This much of each thread's stack is modelled.
_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_SIZED = " ".join(_SIZES)

Use = Literal["operand", "result", "scratch"]


class Buffer(NamedTuple):
    use: Use
    address: int
    data: np.ndarray  # These are its bytes.


@dataclasses.dataclass
class Counts:
    """What some blocks have done. Bytes and sectors are of operands and results, not scratch."""

    instructions: int = 0  # A warp's instruction counts once, however many of its threads run it.
    barriers: int = 0  # A block's barrier counts once.
    shuffles: int = 0  # They pass through shared memory's pipeline, as one wavefront each.
    wavefronts: int = 0  # Shared memory serves one word of each bank in a wavefront.
    least_wavefronts: int = 0  # The same accesses would take this many with no bank conflict.
    spills: int = 0  # These are threads' accesses to local memory.
    bytes_read: int = 0
    bytes_written: int = 0
    sectors_read: int = 0
    sectors_written: int = 0


@dataclasses.dataclass
class Memory:
    """One block's view of memory."""

    constants: np.ndarray
    buffers: Sequence[Buffer]
    shared: np.ndarray
    local: np.ndarray  # It is laid out as [thread][LOCAL_BYTES].
    counts: Counts
    # The block runs without the others. It then draws its own index as its ticket, and finds every
    # word that it polls ready. Its results are wrong, but it does the work of a block that never
    # has to wait.
    is_sample: bool

    def load_constant(self, t: Threads, address: np.ndarray, size: int) -> np.ndarray:
        return _load(t, self.constants, address[t.active], size)

    def in_local(self, t: Threads, operand: str) -> tuple[np.ndarray, np.ndarray]:
        """Acts as `in_shared`. The stack pointer starts at zero here, and grows downwards."""
        depths = -t.address(operand)[t.active].astype(np.int32)
        if ((depths <= 0) | (depths > LOCAL_BYTES)).any():
            raise ExecutionError("a local access is out of bounds")
        self.counts.spills += len(depths)
        return self.local, (t.index[t.active] + 1) * LOCAL_BYTES - depths

    def in_shared(self, t: Threads, operand: str, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Counts an access, and returns the memory and the offset of each active thread."""
        offsets = t.address(operand)[t.active] - RESERVED_SHARED_BYTES
        if (offsets % size).any():
            raise ExecutionError("a shared access is misaligned")
        # A wavefront carries 128 bytes, so a warp's wider accesses go in halves or quarters.
        width = max(size // 4, 1)
        group = t.index[t.active].astype(np.int64) // (WARP // width)
        words = offsets.astype(np.int64)[:, None] // 4 % 2**24 + np.arange(width)
        distinct = np.unique(group[:, None] << 32 | words)
        banks = (distinct >> 32) * _BANKS + distinct % _BANKS
        depths = np.bincount(banks, minlength=(group[-1] + 1) * _BANKS).reshape(-1, _BANKS).max(1)
        self.counts.wavefronts += int(depths.sum())
        self.counts.least_wavefronts += int(np.count_nonzero(depths))
        return self.shared, offsets

    def in_global(
        self, t: Threads, operand: str, size: int, *uses: Use
    ) -> tuple[np.ndarray, np.ndarray]:
        """Acts as `in_shared`. All the threads must be in one buffer, which has such a use."""
        addresses = t.address(operand)[t.active]
        first = int(addresses[0])
        buffer = next((x for x in self.buffers if 0 <= first - x.address < len(x.data)), None)
        if buffer is None or buffer.use not in uses:
            raise ExecutionError(f"the address {first:#x} is in no {' or '.join(uses)}")
        if (addresses % size).any():
            raise ExecutionError("a global access is misaligned")
        sectors = len(np.unique(addresses // _SECTOR_BYTES * WARP + t.index[t.active] // WARP))
        if buffer.use == "operand":
            self.counts.bytes_read += size * len(addresses)
            self.counts.sectors_read += sectors
        elif buffer.use == "result":
            self.counts.bytes_written += size * len(addresses)
            self.counts.sectors_written += sectors
        return buffer.data, addresses - buffer.address


def _size(m: Modifiers) -> int:
    return next((_SIZES[name] for name in m if name in _SIZES), 4)


def _bytes_at(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    if offsets.max(initial=0) > len(data) - size:
        raise ExecutionError("an access is out of bounds")
    return offsets.astype(np.int64)[:, None] + np.arange(size)


def _load(t: Threads, data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """Returns a row of every thread's values for each register that the access fills."""
    loaded = np.zeros((len(t.index), max(size, 4)), np.uint8)
    loaded[t.active, :size] = data[_bytes_at(data, offsets, size)]
    return loaded.view(np.uint32).T


def _store(t: Threads, data: np.ndarray, offsets: np.ndarray, size: int, source: str) -> None:
    words = np.stack([t.word(following(source, i)) for i in range(max(size // 4, 1))], 1)
    data[_bytes_at(data, offsets, size)] = words.view(np.uint8)[t.active, :size]


def _set_registers(t: Threads, m: Modifiers, first: str, rows: np.ndarray) -> None:
    for i, row in enumerate(rows):
        narrow = np.int8 if "S8" in m else np.int16 if "S16" in m else np.uint32
        t.set(following(first, i), row.astype(narrow))


@instruction("LDC ULDC", _SIZED)
def _load_constant(t: Threads, m: Modifiers, d: str, source: str) -> None:
    if not source.startswith("c[0x0]"):
        raise ExecutionError("only constant bank 0 is known")
    _set_registers(t, m, d, t.memory.load_constant(t, t.address(source), _size(m)))


@instruction("LDL", f"{_SIZED} LU")
def _load_local(t: Threads, m: Modifiers, d: str, source: str) -> None:
    _set_registers(t, m, d, _load(t, *t.memory.in_local(t, source), _size(m)))


@instruction("STL", _SIZED)
def _store_local(t: Threads, m: Modifiers, target: str, a: str) -> None:
    _store(t, *t.memory.in_local(t, target), _size(m), a)


@instruction("LDS", _SIZED)
def _load_shared(t: Threads, m: Modifiers, d: str, source: str) -> None:
    _set_registers(t, m, d, _load(t, *t.memory.in_shared(t, source, _size(m)), _size(m)))


@instruction("STS", _SIZED)
def _store_shared(t: Threads, m: Modifiers, target: str, a: str) -> None:
    _store(t, *t.memory.in_shared(t, target, _size(m)), _size(m), a)


@instruction("LDG", f"{_SIZED} E CONSTANT STRONG GPU")
def _load_global(t: Threads, m: Modifiers, d: str, source: str) -> None:
    is_poll = "STRONG" in m
    # A constant load goes through a cache that assumes that nothing writes there.
    uses: tuple[Use, ...] = ("operand",) if "CONSTANT" in m else get_args(Use)
    place = t.memory.in_global(t, source, _size(m), *(("scratch",) if is_poll else uses))
    rows = _load(t, *place, _size(m))
    if is_poll and t.memory.is_sample:
        rows[1] = 1  # This is kReady, in csrc/cuda/grid/published.h.
    _set_registers(t, m, d, rows)


@instruction("STG", f"{_SIZED} E STRONG GPU")
def _store_global(t: Threads, m: Modifiers, target: str, a: str) -> None:
    uses: tuple[Use, ...] = ("scratch",) if "STRONG" in m else ("result", "scratch")
    place = t.memory.in_global(t, target, _size(m), *uses)
    _store(t, *place, _size(m), a)


@instruction("LDGSTS", "E BYPASS 64 128")
def _copy_to_shared(t: Threads, m: Modifiers, target: str, source: str) -> None:
    """The copy lands at once. The emulator checks that kernels wait for theirs."""
    data, offsets = t.memory.in_global(t, source, _size(m), "operand")
    shared, places = t.memory.in_shared(t, target, _size(m))
    shared[_bytes_at(shared, places, _size(m))] = data[_bytes_at(data, offsets, _size(m))]


@instruction("ATOMG", "E ADD STRONG GPU")
def _atomic_add(t: Threads, m: Modifiers, _: str, d: str, target: str, a: str) -> None:
    data, offsets = t.memory.in_global(t, target, 4, "scratch")
    before = np.zeros_like(t.index)
    for thread, offset in zip(t.index[t.active], offsets, strict=True):
        counter = data[offset : offset + 4].view(np.uint32)
        before[thread] = t.block if t.memory.is_sample else counter[0]
        counter += t.word(a)[thread]
    t.set(d, before)


@instruction("REDG", "E ADD STRONG GPU")
def _atomic_add_without_result(t: Threads, m: Modifiers, target: str, a: str) -> None:
    _atomic_add(t, m, "PT", "RZ", target, a)
