"""Writes a backward pass whose lanes replay the chunks of one problem, for csrc/cpu/loop/lone.h."""

from __future__ import annotations

from jaxscan._compiler.codegen.cpp import TYPES
from jaxscan._compiler.loop.across import emit
from jaxscan._compiler.loop.emit import block
from jaxscan._compiler.loop.plan import VECTOR_BYTES
from jaxscan._compiler.scalar.graph import Node, ancestry


class Emitter(emit.Emitter):
    header = "lone.h"
    vector = "0"  # There is only one, and `v` is the lane of a chunk.

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.program.lane_bytes

    def member(self, place: Node) -> tuple[str, str]:
        if owner := {"replayed": "Stage", "tape": "Tape"}.get(place.value[0]):
            return owner, f"{TYPES[place.dtype]} {self.field(place)}[{self.lanes}];"
        return super().member(place)

    def parameters(self, function: str) -> str:
        return super().parameters(function) + ", Stage& s" * (function == "restore")

    def place(self, place: Node, later: int) -> str:
        is_replayed = place.value[0] == "replayed"
        return f"s.{self.field(place)}[v]" if is_replayed else super().place(place, later)

    def helpers(self) -> list[str]:
        nodes = ancestry(self.program.functions["replay_lanes"])
        # A vector takes idle lanes too, whereas scalars would only lose time on them.
        header = (
            "JAXSCAN_INDEPENDENT_LANES for (int v = 0; v < kChunksAtOnce; ++v)"
            if self.program.vectorises_replay
            else "for (int v = 0; v < lanes; ++v)"
        )
        return [
            f"static constexpr int kChunksAtOnce = {self.lanes};",
            *block(
                "static JAXSCAN_LONG_MEMBER void replay_lanes("
                "const Line& line, int lanes, Stage& s, Tape* tape)",
                block(header, self.statements(nodes)),
            ),
        ]
