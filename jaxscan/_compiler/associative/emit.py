"""Writes a program as a C++ operator (csrc/core/operator.h)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxscan._compiler.associative.program import Port, Program
from jaxscan._compiler.codegen.cpp import TYPES, Body, leaf_type, preamble, tables_of
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.cost import cost
from jaxscan._compiler.scalar.graph import BOOL, Node, ancestry

# These are counts of operations.
_COSTLY = 24  # A combine of this many sets kCostly.
_MAX_ACCUMULATED = 8  # A combine of up to this many is cheap enough to run once more at each step.
_MAX_INLINED = 48  # Copies of a longer function would take too long to compile.
_MAX_SMALL = 256  # An operator of up to this many, with a cheap combine, is inlined whole.


class Slot(NamedTuple):
    is_output: bool
    per_line: bool
    bytes: int
    reads_next: bool


@dataclasses.dataclass(frozen=True)
class GeneratedOperator:
    text: str
    lane_bytes: int  # This is the size of its widest scalar.
    slots: tuple[Slot, ...]  # These come after the slot of the resets.
    state_scalars: tuple[int, int]  # The state has this many of 8 bytes, and this many others.
    accumulates: bool  # See kAccumulates in csrc/core/operator.h.
    checks_range: bool  # See kChecksRange there.

    @property
    def is_inlined(self) -> bool:
        """Whether every function is short enough to be inlined wherever a kernel calls it."""
        return "JAXSCAN_OUTLINE" not in self.text

    def source(self, platform: str) -> str:
        wide, narrow = self.state_scalars
        return (
            f"#define JAXSCAN_GENERATED u{8 * self.lane_bytes}\n"
            f"#define JAXSCAN_STATE_SCALARS {wide}, {narrow}\n"
            f"#define JAXSCAN_ACCUMULATES {str(self.accumulates).lower()}\n"
            f'#include "{platform}/generated.h"\n\n'
            f"namespace jaxscan::{platform} {{\n\n{self.text}\nJAXSCAN_EXPORT(Generated)\n\n}}\n"
        )


def emit(program: Program, parts: Mapping[Port, int]) -> GeneratedOperator:
    """`parts` has the number of slots that each port takes, the inputs first."""
    return _Emitter(program, parts).operator()


class _Emitter:
    def __init__(self, program: Program, parts: Mapping[Port, int]) -> None:
        self.program, self.parts = program, parts
        self.nodes = program.nodes()
        self.tables = tables_of(self.nodes)
        self.first_slots: dict[Port, int] = {}
        for port in parts:
            self.first_slots[port] = 1 + sum(parts[before] for before in self.first_slots)

        by_type = {
            dtype: keys
            for dtype in TYPES
            if (keys := [key for key, node in program.combine.items() if node.dtype == dtype])
        }
        self.fields = {
            key: ".second" * place + ".first" * (place < len(by_type) - 1) + f".at[{i}]"
            for place, keys in enumerate(by_type.values())
            for i, key in enumerate(keys)
        }
        self.counts = {dtype: len(keys) for dtype, keys in by_type.items()}
        self.is_costly = cost(ancestry(program.combine.values())) >= _COSTLY
        self.is_small = not self.is_costly and cost(self.nodes) <= _MAX_SMALL

    def operator(self) -> GeneratedOperator:
        program = self.program
        slots, declarations = self.slots()
        widest = max(4, *(node.dtype.itemsize for node in self.nodes))
        uniform = all(dtype == BOOL or dtype.itemsize == widest for dtype in self.counts)
        costly = uniform and self.is_costly
        ends = [*program.load.values(), *(x for words in program.outputs.values() for x in words)]
        slow_ends = cost(ancestry(ends)) >= _COSTLY
        tuples = [
            f"Tuple<Leaf<{'Flag' if dtype == BOOL else TYPES[dtype]}>, {count}>"
            for dtype, count in self.counts.items()
        ]
        state = functools.reduce(lambda rest, first: f"Pair<{first}, {rest}>", reversed(tuples))
        names = [f"S{slot}" for slot in range(1, len(slots) + 1)]
        zeros = {key: node.like(0) for key, node in program.combine.items()}
        # Kernels only ask whether this is present. Every slot is, but for the resets.
        initial = "Resets" if program.initial is None else "S1"
        members = [
            *declarations,
            f"using Operands = List<Resets, {', '.join(names)}>;",
            f"using Initial = {initial};",
            "using Widest = JAXSCAN_GENERATED;",
            f"using State = {state};",
            f'static constexpr const char* kOperandNames = "resets {" ".join(names)}";',
            f"static constexpr bool kStoresBefore = {str(program.stores_before).lower()};",
            f"static constexpr bool kCostly = {str(costly).lower()};",
            f"static constexpr bool kMixesWidths = {str(not uniform).lower()};",
            f"static constexpr bool kSlowEnds = {str(slow_ends).lower()};",
            "Options options;",
            *self.make_state("load(auto& io)", program.load),
            *self.make_state("load_initial(auto& io)", program.initial or zeros),
            *self.make_state("identity(auto& io)", program.identity or zeros),
            *self.make_state("combine(const State& earlier, const State& later)", program.combine),
            *self.store("store", per_line=False),
            *self.store("store_final", per_line=True),
            *self.emit_range_check(),
        ]
        lines = preamble(self.nodes, self.is_small)
        lines += ["struct Generated {", *(f"  {line}" for line in members), "};\n"]
        wide = sum(node.dtype.itemsize == 8 for node in program.combine.values())
        scalars = wide, len(program.combine) - wide
        combine = ancestry(program.combine.values())
        adds = any(x.op == "add" and x.dtype.kind == "f" for x in combine)
        accumulates = adds and cost(combine) <= _MAX_ACCUMULATED
        checks_range = program.affine_keys is not None
        return GeneratedOperator(
            "\n".join(lines), widest, slots, scalars, accumulates, checks_range
        )

    def emit_range_check(self) -> list[str]:
        if self.program.affine_keys is None:
            return []
        values = []
        for keys in self.program.affine_keys:
            fields = ", ".join(f"state{self.fields[key]}" for key in keys)
            values.append(f"Complex{{{fields}}}" if len(keys) == 2 else fields)
        lines = [
            "static constexpr bool kChecksRange = true;",
            "JAXSCAN_INLINE auto get_affine_map(const State& state) const {",
            f"  return Pair{{{', '.join(values)}}};",
            "}",
        ]
        gain_keys, value_keys = self.program.affine_keys
        if gain_keys == value_keys:  # A product has no sum to correct.
            return lines
        parts = zip(value_keys, (".re", ".im") if len(value_keys) == 2 else ("",), strict=True)
        return [
            *lines,
            "JAXSCAN_INLINE State replace_value(State state, auto value) const {",
            *(f"  state{self.fields[key]} = value{part};" for key, part in parts),
            "  return state;",
            "}",
        ]

    def slots(self) -> tuple[tuple[Slot, ...], list[str]]:
        ahead = {x.value[1] for x in self.nodes if x.op == "input" and x.value[0] == "next"}
        slots: list[Slot] = []
        declarations = []
        for port, parts in self.parts.items():
            is_output = port in self.program.outputs
            role = "Line" * port.per_line + ("Output" if is_output else "Input")
            size = port.factored.dtype.itemsize // dtypes.part_count(port.factored.dtype)
            words = f"Words<u{8 * size}, {self.words(port)}>{', true' * (port in ahead)}"
            for _ in range(parts):
                slots.append(Slot(is_output, port.per_line, size * self.words(port), port in ahead))
                declarations.append(f"using S{len(slots)} = {role}<{len(slots)}, {words}>;")
        return tuple(slots), declarations

    def words(self, port: Port) -> int:
        """Returns the number of words in each slot of a port."""
        return port.factored.count // self.parts[port]

    def make_state(self, signature: str, state: Mapping[Any, Node]) -> list[str]:
        targets = [(f"result{self.fields[key]}", node) for key, node in state.items()]
        return self.function(f"State {signature}", ["State result;"], targets, ["return result;"])

    def store(self, name: str, per_line: bool) -> list[str]:
        before, targets, after = [], [], []
        for port, words in self.program.outputs.items():
            count = self.words(port)
            for part in range(self.parts[port] if port.per_line == per_line else 0):
                slot = self.first_slots[port] + part
                before.append(f"Tuple<{leaf_type(words[0].dtype)}, {count}> out{slot};")
                targets += [(f"out{slot}.at[{i}]", words[part * count + i]) for i in range(count)]
                after.append(f"io.store(S{slot}{{}}, out{slot});")
        return self.function(f"void {name}(auto& io, const State& state)", before, targets, after)

    def function(
        self, signature: str, before: list[str], targets: list[tuple[str, Node]], after: list[str]
    ) -> list[str]:
        nodes = ancestry(node for _, node in targets)
        body = Body(nodes, targets, self.input, self.tables)
        loads = {
            f"const auto {how}{slot} = io.{'load_next' if how == 'next' else how}(S{slot}{{}});": 0
            for how, slot, _ in (self.word(x) for x in nodes if self.is_word(x))
        }
        is_short = cost(nodes) + len(targets) // 4 <= _MAX_INLINED
        inlining = "INLINE" if is_short or self.is_small else "OUTLINE"
        lines = [*loads, *before, *body.lines, *after]
        return [f"JAXSCAN_{inlining} {signature} const {{", *(f"  {x}" for x in lines), "}"]

    @staticmethod
    def is_word(node: Node) -> bool:
        return node.op == "input" and node.value[0] in ("load", "next")

    def word(self, node: Node) -> tuple[str, int, int]:
        how, port, i = node.value
        return how, self.first_slots[port] + i // self.words(port), i % self.words(port)

    def input(self, node: Node) -> str:
        if self.is_word(node):
            return "{}{}.at[{}]".format(*self.word(node))
        if node.value == ("last",):
            return "io.is_last()"
        if node.value == ("position",):
            return f"io.position({TYPES[node.dtype]}())"
        side, key = node.value
        field = f"{side}{self.fields[key]}"
        return f"{leaf_type(node.dtype)}({field})" if node.dtype == BOOL else field
