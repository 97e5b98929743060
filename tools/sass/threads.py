"""The registers of a block's threads. Each register is an array with an element for each thread.

A GPU has one copy of a uniform register (`UR4`, `UP0`) for each warp. Here each thread has a copy,
which holds the same value, so a uniform instruction is the same as its ordinary form.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tools.sass.cubin import ExecutionError

if TYPE_CHECKING:
    from tools.sass.memory import Memory

WARP = 32
_POISON = 0xFFFFFFFF  # This is NaN as a float, and out of bounds as an address.

# It is called with the threads, the modifiers and the operands of an instruction.
Semantics = Callable[..., None]
SEMANTICS: dict[str, tuple[Semantics, frozenset[str]]] = {}


def instruction(opcodes: str, modifiers: str = "") -> Callable[[Semantics], Semantics]:
    """Registers a function for some opcodes. Any modifier that is not listed stops the run."""

    def register(function: Semantics) -> Semantics:
        SEMANTICS.update(dict.fromkeys(opcodes.split(), (function, frozenset(modifiers.split()))))
        return function

    return register


def is_predicate(operand: str) -> bool:
    return operand.lstrip("!U").startswith("P")


class _Source(NamedTuple):
    prefix: str  # It may hold "-", "~" and the "|" of an absolute value.
    name: str


@functools.cache
def parse_source(operand: str) -> _Source:
    if found := re.fullmatch(r"([-~]?\|?)(U?R\w+|c\[0x0\]\[[^]]+\])\|?", operand):
        return _Source(*found.groups())
    if re.fullmatch(r"-?0x\w+", operand):
        return _Source("", operand)
    raise ExecutionError(f"the operand {operand} is unknown")


def apply_prefix(prefix: str, word: np.ndarray) -> np.ndarray:
    """Complements or negates 32 bits in a uint64. `-x` is `~x + 1`, which carries if x is 0."""
    return (word ^ 0xFFFFFFFF) + (prefix == "-") if prefix else word


@functools.cache
def following(name: str, count: int = 1) -> str:
    """Names the register or constant that is `count` words after this one."""
    if name.startswith("c"):
        return f"{name[:-1]}+{4 * count:#x}]"
    return name if name.endswith("Z") else re.sub(r"\d+", lambda n: str(int(n[0]) + count), name)


class Threads:
    def __init__(self, count: int, block: int, memory: Memory) -> None:
        self.index, self.block, self.memory = np.arange(count, dtype=np.uint32), block, memory
        self.active = np.ones(count, bool)  # Only these threads run the current instruction.
        self.barrier_result = False  # This is the `or` that the latest barrier computed.
        self._registers: dict[str, np.ndarray] = collections.defaultdict(
            lambda: np.full(count, _POISON, np.uint32)
        )
        self._predicates: dict[str, np.ndarray] = collections.defaultdict(
            lambda: np.zeros(count, bool)
        )
        self._registers["RZ"] = self._registers["URZ"] = np.zeros(count, np.uint32)
        self._predicates["PT"] = self._predicates["UPT"] = np.ones(count, bool)

    def predicate(self, operand: str) -> np.ndarray:
        value = self._predicates[operand.lstrip("!")]
        return ~value if operand.startswith("!") else value

    def set_predicate(self, name: str, value: Any) -> None:
        if not name.endswith("T"):
            self._predicates[name] = np.where(self.active, value, self._predicates[name])

    def word(self, name: str) -> np.ndarray:
        """Reads 32 bits of a register, a constant or an immediate."""
        if name.startswith("c"):
            return self.memory.load_constant(self, self.address(name), 4)[0]
        if name[0] in "-0":
            return np.full(len(self.index), int(name, 0) % 2**32, np.uint32)
        return self._registers[name]

    def pair(self, name: str) -> np.ndarray:
        return self.word(name) | self.word(following(name)).astype(np.uint64) << 32

    def unsigned(self, operand: str) -> np.ndarray:
        """Reads an integer as a uint64."""
        prefix, name = parse_source(operand)
        return apply_prefix(prefix, self.word(name).astype(np.uint64))

    def integer(self, operand: str, modifiers: tuple[str, ...]) -> np.ndarray:
        """Reads an integer as an int64, signed unless the instruction has the modifier U32."""
        narrow = np.uint32 if "U32" in modifiers else np.int32
        return self.unsigned(operand).astype(narrow).astype(np.int64)

    def wide(self, operand: str) -> np.ndarray:
        prefix, name = parse_source(operand)
        if name[0] in "-0":
            return np.full(len(self.index), int(name, 0) % 2**64, np.uint64)
        return ~self.pair(name) + (prefix == "-") if prefix else self.pair(name)

    def real(self, operand: str, dtype: Any = np.float32) -> np.ndarray:
        prefix, name = parse_source(operand)
        if dtype == np.float32:
            value = self.word(name).view(dtype)
        elif name[0] in "-0":  # An immediate is the high word of a double.
            value = (self.word(name).astype(np.uint64) << 32).view(dtype)
        else:
            value = self.pair(name).view(dtype)
        value = np.abs(value) if "|" in prefix else value
        return -value if "-" in prefix else value

    def address(self, operand: str) -> np.ndarray:
        """Adds up the terms between an operand's last brackets, as in `[R2.64+UR4+0x10]`."""
        total = np.zeros(len(self.index), np.uint64)
        for term in operand[operand.rindex("[") + 1 : -1].split("+"):
            if term.endswith(".64"):
                total += self.pair(term[:-3])
            else:
                total += self.wide(term) if term[0] in "-0" else self.unsigned(term)
        return total if ".64" in operand else total & 0xFFFFFFFF

    def set(self, name: str, value: Any) -> None:
        """Writes the bits of a float, or the low 32 bits of an integer. A double takes two."""
        value = np.asarray(value)
        if value.dtype == np.float64:
            return self.set_pair(name, value.view(np.uint64))
        if not name.endswith("Z"):
            bits = value.view(np.uint32) if value.dtype == np.float32 else value.astype(np.uint32)
            self._registers[name] = np.where(self.active, bits, self._registers[name])

    def set_pair(self, name: str, value: np.ndarray) -> None:
        self.set(name, value)
        self.set(following(name), value >> 32)
