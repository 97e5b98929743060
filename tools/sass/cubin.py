"""Reads the kernel in a cubin, from the text that nvdisasm prints."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

INSTRUCTION_BYTES = 16

_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@(\S+) )?([\w.]+) ?(.*?) *;\s*/\* (0x\w+)")
# An attribute of a kernel is a header and then its fields, each printed as an assembler directive.
_PARAMETER = re.compile(
    r"EIATTR_KPARAM_INFO.*?\.word.*?\.short\s+(\w+).*?\.short\s+(\w+).*?\.byte\s+([\w, ]+)", re.S
)
_FIRST_PARAMETER = re.compile(r"EIATTR_PARAM_CBANK.*?\.word.*?\.short\s+(\w+)", re.S)
_REGISTERS = re.compile(r"EIATTR_REGCOUNT.*?\.word.*?\.word\s+(\w+)", re.S)


class ExecutionError(Exception):
    """The kernel has faulted, or has reached an instruction that this tool does not know."""


@dataclasses.dataclass(frozen=True)
class Instruction:
    text: str
    guard: str  # It runs in the threads where this predicate is true.
    opcode: str
    modifiers: tuple[str, ...]  # `IMAD.WIDE.U32` has the opcode IMAD, and the rest are these.
    operands: tuple[str, ...]


class Parameter(NamedTuple):
    offset: int  # It starts here in constant bank 0.
    size: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    instructions: list[Instruction]
    labels: dict[str, int]  # Each is mapped to the index of the instruction after it.
    parameters: list[Parameter]
    registers: int  # Each thread has this many.


def find_nvdisasm() -> Path | None:
    """Finds the one from NVIDIA's wheel, whose version is pinned, since its text is parsed here."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    return next((path for root in roots for path in Path(root).glob("*/bin/nvdisasm")), None)


@functools.cache
def read(cubin: bytes) -> Kernel:
    """The cubin must hold one kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(find_nvdisasm()), "--print-instruction-encoding", "--no-dataflow", file.name]
        text = subprocess.check_output(command, text=True)

    instructions: list[Instruction] = []
    labels = {}
    for line in text[text.index("\n.text.") :].splitlines():
        if found := _INSTRUCTION.match(line):
            instructions.append(_decode(*found.groups()))
        elif line.endswith(":"):
            labels[line[:-1]] = len(instructions)

    first, registers = (int(x.findall(text)[0], 0) for x in (_FIRST_PARAMETER, _REGISTERS))
    parameters = []
    for _, offset, fields in sorted(_PARAMETER.findall(text)):
        flags = int.from_bytes(bytes(int(byte, 0) for byte in fields.split(",")), "little")
        parameters.append(Parameter(first + int(offset, 0), flags >> 18))
    return Kernel(instructions, labels, parameters, registers)


def _decode(guard: str | None, name: str, listed: str, encoding: str) -> Instruction:
    opcode, *modifiers = name.split(".")
    operands = []
    for operand in re.findall(r"[^,\s]+", listed.replace(".reuse", "")):
        # The text of a float loses the payload of a NaN, so the bits are taken from the encoding.
        is_float = re.fullmatch(r"[-+]?(\d[\d.]*(e[-+]\d+)?|INF|[QS]NAN)", operand)
        operands.append(hex(int(encoding, 0) >> 32) if is_float else operand)
    return Instruction(f"{name} {listed}", guard or "PT", opcode, tuple(modifiers), tuple(operands))
