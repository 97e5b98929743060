"""Writes a loop's program as the C++ class that csrc/core/loop/chunk.h runs.

The length and the extents of the batch axes are not in the text, so one kernel serves many shapes.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Hashable, Iterable

from jaxscan._compiler.codegen.cpp import TYPES, preamble
from jaxscan._compiler.kernel.program import FUNCTIONS, Program, word_type
from jaxscan._compiler.loop.layout import CHUNKS, STEPS, Boxes, Buffer
from jaxscan._compiler.loop.plan import Plan
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.tensor.step import Loop, Name

_MAX_SHARED_BYTES = 48 << 10  # A block of CUDA's may have this much without asking.


@dataclasses.dataclass(frozen=True)
class GeneratedLoop:
    text: str
    header: str  # It includes this file, of its platform's folder `loop`.
    lane_bytes: int  # This is the size of its widest scalar.
    macros: tuple[tuple[str, int], ...]

    def __getitem__(self, macro: str) -> int:
        return dict(self.macros)[macro]

    def source(self, platform: str) -> str:
        macros = [("GENERATED", f"u{8 * self.lane_bytes}"), *self.macros]
        return (
            "".join(f"#define JAXSCAN_{name} {value}\n" for name, value in macros)
            + f'#include "{platform}/loop/{self.header}"\n\n'
            f"namespace jaxscan::{platform} {{\n\n{self.text}\nJAXSCAN_EXPORT_LOOP(Loop)\n\n}}\n"
        )


def block(header: str, lines: Iterable[str], end: str = "}") -> list[str]:
    return [f"{header} {{", *(f"  {line}" for line in lines), end]


def _constants(**values: int) -> list[str]:
    return [
        f"static constexpr {type(x).__name__} {name} = {str(x).lower()};"
        for name, x in values.items()
    ]


class LoopEmitter(abc.ABC):
    """Describes the arrays and stages them. Each emitter adds its storage and its functions."""

    header: str

    def __init__(self, loop: Loop, program: Program, plan: Plan, platform: str) -> None:
        self.loop, self.program, self.plan, self.platform = loop, program, plan, platform
        self.buffers = {x.name: x for x in plan.buffers}
        self.numbers = {name: i for i, name in enumerate(self.buffers)}
        self.axes = {axis: i for i, axis in enumerate(plan.axes)}

    def generate(self) -> GeneratedLoop:
        program, plan = self.program, self.plan
        replayed = [name for name in program.used["replay"] if name[0] == "x"]
        # If the chunk is one tile and was the last to be replayed, its inputs are still staged.
        staged = replayed if plan.tile == plan.chunk and not program.replays_in_lanes else []
        stepped = [name for name in program.used["step"] if name not in staged]
        streams = [i for i, buffer in enumerate(plan.buffers) if buffer.is_staged]
        members = [
            *_constants(kAxes=len(plan.axes), kArrays=len(plan.buffers)),
            *_constants(kChunk=plan.chunk, kTile=plan.tile, kReverse=self.loop.reverse),
            *_constants(kBackward=self.loop.is_backward, kReplays=program.replays),
            *_constants(kSums=bool(plan.summed_in_boxes)),
            *(line for buffer in plan.buffers for line in self.array(buffer)),
            f"using Staged = List<{', '.join(f'A{i}' for i in streams)}>;",
            *self.storage(),
            *self.staging("stage_replay", "stage", replayed),
            *self.staging("stage_inputs", "stage", (x for x in stepped if x[0] == "x")),
            *self.staging("unstage_outputs", "unstage", (x for x in stepped if x[0] == "y")),
            *(line for name in FUNCTIONS for line in self.definition(name)),
            *self.helpers(),
        ]
        lines = preamble(program.nodes, program.inlines_functions)
        lines += [*block("struct Loop", members, "};"), ""]
        macros = tuple(self.macros().items())
        return GeneratedLoop("\n".join(lines), self.header, program.lane_bytes, macros)

    def array(self, buffer: Buffer) -> list[str]:
        """Describes an array as `LoopArray` in csrc/core/loop/shape.h asks."""
        number, lanes = self.numbers[buffer.name], self.plan.lane_axis
        word = TYPES[word_type(buffer.dtype)]
        stored = f"u{8 * buffer.dtype.itemsize}" if buffer.dtype.itemsize < 4 else word
        base, offset = self.offsets(buffer)
        lines = _constants(
            kWordsAdjacent=buffer.words_adjacent,
            kStepsAdjacent=buffer.steps_adjacent,
            kSumsLanes=lanes in buffer.summed_in_boxes,
            kIsStaged=buffer.is_staged,
        )
        functions = {
            "i64 base(const auto& at)": base,
            "i64 offset(const LoopShape& shape, i64 step, int word, int lane)": offset,
        }
        summed = [i for axis, i in self.axes.items() if axis in buffer.summed_in_boxes]
        lacking = [i for axis, i in self.axes.items() if axis not in buffer.labels]
        if buffer.is_result and (
            tests := [f"at.index[{i}] == 0" for i in lacking if i not in summed]
        ):
            functions["bool writes(const auto& at)"] = " && ".join(tests)
        if summed:
            tests = [f"at.index[{i}] != at.first({i})" for i in summed]
            functions["bool adds(const auto& at)"] = " || ".join(tests)
        lines += (f"static JAXSCAN_INLINE {f} {{ return {x}; }}" for f, x in functions.items())
        described = f"{number}, {stored}, {word}, {buffer.words}, LaneLayout::{buffer.lanes(lanes)}"
        base_class = self.extended(buffer, f"LoopArray<{described}>")
        return block(f"struct A{number} : {base_class}", lines, "};")

    def extended(self, buffer: Buffer, description: str) -> str:
        """Adds what the emitter's own staging must know to the type that describes an array."""
        return description

    def block_memory(self, stage: int, line: int, tape: int) -> dict[str, int]:
        """Returns the macros of csrc/cuda/loop/box.h, for these sizes in bytes.

        The line is read most, so it has the first claim on shared memory.
        """
        shared_line = line if line <= _MAX_SHARED_BYTES else 0
        is_stage_shared = shared_line + stage <= _MAX_SHARED_BYTES
        shared = shared_line + stage * is_stage_shared
        is_stage_first = is_stage_shared and not shared_line
        return {
            "LINE_AT": stage if is_stage_first else 0,
            "STAGE_AT": 0 if is_stage_first else line,
            "SHARED_BYTES": shared,
            "BLOCK_BYTES": line + stage - shared + tape * self.plan.chunk * self.program.replays,
        }

    def offsets(self, buffer: Buffer) -> tuple[str, str]:
        """Returns the expressions of an array's functions `base` and `offset`."""
        base, offset = [], []
        extents: list[str] = []  # The stride of a factor is the product of these and of `words`.
        words = dtypes.part_count(buffer.dtype)
        if buffer.words_adjacent:
            offset.append("word")
        elif words > 1:
            offset.append(f"word % {words}")
        for size, label in reversed(buffer.factors):
            stride = "".join(f" * {x}" for x in (f"i64({words})", *extents))
            if label is None:
                if not buffer.words_adjacent:
                    offset.append(f"word / {words} % {size}{stride}")
                words *= size
                continue
            if label in (STEPS, CHUNKS):
                offset.append(f"step{stride}")
            elif isinstance(label, Boxes):
                base.append(f"at.box[{self.axes[label.axis]}]{stride}")
            else:
                base.append(f"at.index[{self.axes[label]}]{stride}")
                offset += [f"lane{stride}"] * (label == self.plan.lane_axis)
            extents.append(self.extent(label))
        return " + ".join(base).replace("shape.", "at.shape.") or "0", " + ".join(offset)

    def extent(self, label: Hashable) -> str:
        if label in (STEPS, CHUNKS):
            return "shape.length" if label == STEPS else "ceil_div<i64>(shape.length, kChunk)"
        if isinstance(label, Boxes):
            return f"shape.boxes[{self.axes[label.axis]}]"
        return f"shape.extents[{self.axes[label]}]"

    def staging(self, function: str, action: str, names: Iterable[Name]) -> list[str]:
        numbers = [self.numbers[name] for name in names]
        parameters = "const auto& at, i64 first, int steps, Stage& s"
        return block(
            f"static JAXSCAN_MEMBER void {function}({parameters})",
            (f"{action}<A{i}>(at, first, steps, s.a{i});" for i in numbers),
        )

    @abc.abstractmethod
    def storage(self) -> list[str]:
        """Defines `Line`, `Stage` and `Tape`."""

    @abc.abstractmethod
    def function(self, function: str) -> tuple[list[str], bool]:
        """Returns a function's statements, and whether they are too many to inline on the CPU."""

    @abc.abstractmethod
    def macros(self) -> dict[str, int]:
        """Returns what the platform's header needs defined, without the prefix."""

    def helpers(self) -> list[str]:
        """Defines what the functions have called."""
        return []

    def parameters(self, function: str) -> str:
        is_step = function in ("step", "replay")
        rest = "Stage& s, int t, Tape* tape" if is_step else "const auto& at, i64 chunk"
        return f"Line& line, int v, {rest}"

    def definition(self, name: str) -> list[str]:
        lines, is_long = self.function(name)
        inlining = "LONG_MEMBER" if is_long else "MEMBER"
        return block(f"static JAXSCAN_{inlining} void {name}({self.parameters(name)})", lines)
