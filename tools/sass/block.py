"""Runs one block of a kernel: its branches, its barriers, and the order of its threads.

All the threads that are at one instruction run it together, and the earliest instruction goes
first. A warp whose threads have diverged then pays for each path, as it does on a GPU.
"""

from __future__ import annotations

import collections

import numpy as np

from tools.sass import floats, lanes  # noqa: F401  (Importing them registers instructions.)
from tools.sass.cubin import INSTRUCTION_BYTES, ExecutionError, Instruction, Kernel
from tools.sass.memory import Memory
from tools.sass.threads import SEMANTICS, WARP, Threads, instruction

_SYNCHRONISATION = ("BSSY", "BSYNC", "BREAK", "BAR", "WARPSYNC", "NANOSLEEP")
_CONTROL = ("BRA", "CALL", "RET", "EXIT", *_SYNCHRONISATION)
# U only promises that a branch is the same for the whole warp.
_KNOWN_MODIFIERS = frozenset(
    ("U", "REL", "NOINC", "NODEC", "SYNC", "DEFER_BLOCKING", "DIV", "ALL", "RED", "OR")
)


@instruction("NOP YIELD DEPBAR LDGDEPBAR", "LE")
def _wait(*_: object) -> None:
    """Every instruction here is complete before the next, so there is nothing to wait for."""


@instruction("B2R", "RESULT")
def _read_barrier_result(t: Threads, _: object, __: str, predicate: str) -> None:
    t.set_predicate(predicate, t.barrier_result)


class Block:
    def __init__(self, kernel: Kernel, threads: int, index: int, memory: Memory) -> None:
        self.kernel, self.counts = kernel, memory.counts
        self.threads = Threads(threads, index, memory)
        self.warps = np.arange(threads) // WARP
        self.next = np.zeros(threads, int)  # Each thread runs the instruction of this index next.
        self.running, self.exited = np.ones(threads, bool), np.zeros(threads, bool)
        # A convergence barrier (`B0`) joins the threads of a warp after a branch. The block's
        # barrier is listed here too, as "BAR".
        self.members: dict[str, np.ndarray] = collections.defaultdict(self._nobody)
        self.waiting: dict[str, np.ndarray] = collections.defaultdict(self._nobody)
        self.has_barrier_flag = False  # A thread has brought a true predicate to BAR.RED.OR.

    def run(self) -> None:
        with np.errstate(all="ignore"):
            while not self.exited.all():
                if self.running.any():
                    self._run_earliest()
                else:
                    self._release()

    def _nobody(self) -> np.ndarray:
        return np.zeros(len(self.warps), bool)

    def _run_earliest(self) -> None:
        """Runs until a control instruction, or until other threads can join in."""
        index, *later = np.unique(self.next[self.running]).tolist()
        group, t = self.running & (self.next == index), self.threads
        warps, end = len(np.unique(self.warps[group])), later[0] if later else None
        while index != end:
            current, index = self.kernel.instructions[index], index + 1
            self.counts.instructions += warps
            t.active = group if current.guard == "PT" else group & t.predicate(current.guard)
            try:
                if current.opcode in _CONTROL and _KNOWN_MODIFIERS.issuperset(current.modifiers):
                    self.next[group] = index
                    return self._control(current)
                function, known = SEMANTICS.get(current.opcode, (None, frozenset()))
                if function is None or not known.issuperset(current.modifiers):
                    raise ExecutionError("this tool does not know the instruction")
                if t.active.any():
                    function(t, current.modifiers, *current.operands)
            except (ExecutionError, KeyError, TypeError) as error:
                place = f"block {t.block}, at {(index - 1) * INSTRUCTION_BYTES:#x}"
                raise ExecutionError(f"{current.text} ({place}): {error}") from error
        self.next[group] = index

    def _control(self, current: Instruction) -> None:
        opcode, operands, active = current.opcode, current.operands, self.threads.active
        if opcode == "WARPSYNC" or "DIV" in current.modifiers:
            # BRA.DIV takes a diverged warp to slower code that waits for all its lanes, and then
            # does the same. So here the lanes wait, and the branch is never taken. Lanes that are
            # at different copies of a shuffle would meet on a GPU, slowly, but never do here.
            if (np.isin(self.warps, self.warps[active]) & ~active & ~self.exited).any():
                name = f"before {self.next[active][0]}"
                self.members[name] = ~self._nobody()
                self.waiting[name] |= active
                self.running &= ~active
        elif opcode in ("BRA", "CALL"):
            for condition in operands[:-1]:
                active = active & self.threads.predicate(condition)
            self.next[active] = self.kernel.labels[operands[-1].strip("`()")]
        elif opcode == "RET":
            self.next[active] = self.threads.word(operands[0])[active] // INSTRUCTION_BYTES
        elif opcode == "EXIT":
            self.exited |= active
            self.running &= ~active
        elif opcode == "BSSY":
            is_replaced = np.isin(self.warps, self.warps[active])
            self.members[operands[0]] = np.where(is_replaced, active, self.members[operands[0]])
        elif opcode == "BREAK":
            self.members[operands[0]] = self.members[operands[0]] & ~active
        elif opcode in ("BSYNC", "BAR"):
            self.waiting["BAR" if opcode == "BAR" else operands[0]] |= active
            self.running &= ~active
            if "RED" in current.modifiers:
                self.has_barrier_flag |= bool((active & self.threads.predicate(operands[-1])).any())
        elif active.any():
            raise ExecutionError("it waits for a word that no earlier block has published")

    def _release(self) -> None:
        """Wakes the warps that have converged, or else the block if it is all at its barrier."""
        for name, waiting in self.waiting.items():
            if name != "BAR":
                absent = self.members[name] & ~waiting & ~self.exited
                woken = waiting & ~np.isin(self.warps, self.warps[absent])
                self.running |= woken
                waiting &= ~woken
        if self.running.any():
            return
        if not (self.waiting["BAR"] | self.exited).all():
            raise ExecutionError(f"the threads of block {self.threads.block} are deadlocked")
        self.running = self.waiting.pop("BAR")
        self.threads.barrier_result, self.has_barrier_flag = self.has_barrier_flag, False
        self.counts.barriers += 1
