"""Writes the storage and the functions of a program whose lanes take different problems."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from jaxscan._compiler.codegen.cpp import TYPES, Body, leaf_type, tables_of
from jaxscan._compiler.kernel.ir import aligned
from jaxscan._compiler.kernel.program import INVARIANT_ROLES, word_type
from jaxscan._compiler.loop.across.order import in_order
from jaxscan._compiler.loop.across.program import ScalarProgram
from jaxscan._compiler.loop.emit import LoopEmitter, block
from jaxscan._compiler.loop.plan import stage_bytes
from jaxscan._compiler.scalar.graph import Node
from jaxscan._compiler.tensor.step import Name

_MAX_INLINED_NODES = 800  # GCC's time for a loop grows with the square of its accesses to memory.


class _Body(Body):
    fuses = False


class Emitter(LoopEmitter):
    header = "across.h"
    program: ScalarProgram
    vector = "v"  # This says which of a group's vectors a function is working on.

    def macros(self) -> dict[str, int]:
        plan, row = self.plan, self.plan.width + 1
        if self.platform == "cpu":
            return {"WIDTH": plan.width} | ({"SCALAR": 1} if plan.width == 1 else {})

        def total(sizes: Iterable[int]) -> int:
            return sum(aligned(size, 16) for size in sizes) or 16

        staged = [x for x in plan.buffers if x.is_staged]
        stage = total(plan.tile * stage_bytes(x, plan.lane_axis, row) for x in staged)
        tape = total(row * x.dtype.itemsize for x in self.program.places("tape"))
        return {"THREADS": plan.width, "TILE": plan.tile} | self.block_memory(stage, 0, tape)

    def is_shared(self, name: Name) -> bool:
        """Whether the kernel holds one scalar of each word for all the lanes."""
        buffer = self.buffers[name]
        return not buffer.is_result and self.plan.lane_axis not in buffer.labels

    def words(self, name: Name) -> str:
        """Declares the words of an array, on the stage or for one vector."""
        buffer = self.buffers[name]
        word = TYPES[word_type(buffer.dtype)]
        holder = (
            word if self.is_shared(name) else f"{'Row' if buffer.is_staged else 'Leaf'}<{word}>"
        )
        return f"{holder} a{self.numbers[name]}{'[kTile]' * buffer.is_staged}[{buffer.words}];"

    def storage(self) -> list[str]:
        members = {
            "Line": [self.words(name) for name in self.buffers if name[0] in INVARIANT_ROLES],
            "Stage": [self.words(name) for name, x in self.buffers.items() if x.is_staged],
            "Tape": [],
        }
        for kind in ("carry", "replayed", "fixed", "tape"):
            for place in self.program.places(kind):
                owner, member = self.member(place)
                members[owner].append(member)
        for owner in ("Stage", "Tape"):
            members[owner] = [f"JAXSCAN_ALIGNED {x}" for x in members[owner]]
        return [
            x for name, fields in members.items() for x in block(f"struct {name}", fields, "};")
        ]

    def member(self, place: Node) -> tuple[str, str]:
        """Returns the struct that holds a place, and its declaration there."""
        if place.value[0] == "tape":
            return "Tape", f"Row<{TYPES[place.dtype]}> {self.field(place)};"
        return "Line", f"{leaf_type(place.dtype)} {self.field(place)};"

    def function(self, function: str) -> tuple[list[str], bool]:
        is_step = function in ("step", "replay")
        before, after = [], []
        for name, buffer in self.buffers.items():
            arguments = f"<A{self.numbers[name]}>(at, chunk, {self.vector}, {self.holder(name)});"
            if name[0] in INVARIANT_ROLES:
                before += [f"load_words{arguments}"] * (function == "start")
            elif not is_step and name in self.program.used[function]:
                before += [self.words(name)] + [f"load_words{arguments}"] * (not buffer.is_result)
                after += [f"store_words{arguments}"] * buffer.is_result
        nodes = in_order(self.program.functions[function], self.position)
        statements = self.statements(nodes)
        if is_step and (count := self.plan.interleaved) > 1:
            copies = (self.statements(nodes, later) for later in range(1, count))
            statements = [
                f"static_assert(kVectors % {count} == 0);",
                f"if (v % {count} != 0) return;  // An earlier call has taken this vector too.",
                *itertools.chain(*zip(statements, *copies, strict=True)),
            ]
        return [*before, *statements, *after], len(self.program.nodes) > _MAX_INLINED_NODES

    def statements(self, nodes: list[Node], later: int = 0) -> list[str]:
        place, prefix = functools.partial(self.place, later=later), f"v{later}_" if later else "v"
        return _Body(nodes, [], place, tables_of(self.program.nodes), prefix).lines

    def position(self, place: Node) -> float:
        """Says how far along its array a place is, from 0 to 1."""
        if place.value[0] == "word":
            return place.value[2] / self.buffers[place.value[1]].words
        return self.program.positions.get(place, 0)

    def holder(self, name: Name, line: str = "line") -> str:
        owner = f"{line}." if name[0] in INVARIANT_ROLES else "s." * self.buffers[name].is_staged
        return f"{owner}a{self.numbers[name]}"

    @staticmethod
    def field(place: Node) -> str:
        kind, key = place.value
        return f"{kind}{key}" if isinstance(key, int) else "{}{}_{}".format(kind, *key)

    def place(self, place: Node, later: int) -> str:
        """Names a place of the function's vector, or of the one that is so many later."""
        line, offset = (f"(&line)[{later}]", f" + {later}") if later else ("line", "")
        if place.value[0] == "tape":
            return f"tape->{self.field(place)}[v{offset}]"
        if place.value[0] != "word":
            return f"{line}.{self.field(place)}"
        _, name, i = place.value
        is_staged = self.buffers[name].is_staged
        word = f"{self.holder(name, line)}{'[t]' * is_staged}[{i}]"
        if self.is_shared(name):
            return f"{leaf_type(place.dtype)}({word})"
        return word + f"[{self.vector}{offset}]" * is_staged
