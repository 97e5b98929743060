"""Writes scalar expressions as C++ statements, which compile for the CPU and for CUDA alike.

The text is made of numbers and of names from this package: nothing that a user wrote is in it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscan._compiler.scalar.cost import INSTRUCTIONS, MATH_FUNCTIONS, get_function_name
from jaxscan._compiler.scalar.fma import FUSED, as_fused, lone_products
from jaxscan._compiler.scalar.graph import BOOL, F32, F64, I32, I64, U32, U64, Node, unsigned

# Wide types come first, so that a state has no padding within it.
TYPES = {F64: "double", I64: "i64", U64: "u64", F32: "float", I32: "i32", U32: "u32", BOOL: "bool"}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "eq": "==",
    "lt": "<", "rem": "%",
}  # fmt: skip
_SHIFTS = {"shift_left": "<<", "shift_right": ">>"}


def leaf_type(dtype: np.dtype) -> str:
    return f"Leaf<{TYPES[dtype]}>"


def _constant(node: Node) -> str:
    name = TYPES[node.dtype]
    if node.dtype == BOOL:
        return f"Leaf<bool>({str(bool(node.value)).lower()})"
    bits = f"{TYPES[unsigned(node.dtype)]}({int(node.value.view(unsigned(node.dtype))):#x}ull)"
    return f"Leaf<{name}>(jaxscan::reinterpret<{name}>({bits}))"


def tables_of(nodes: Iterable[Node]) -> dict[Any, str]:
    """Names the constant tables that the nodes look values up in."""
    found = dict.fromkeys((x.dtype, x.value) for x in nodes if x.op == "look_up")
    return {table: f"kTable{i}" for i, table in enumerate(found)}


def preamble(nodes: Sequence[Node], inlines: bool) -> list[str]:
    """Defines the tables and functions that the nodes use. `inlines` is for those of math.h."""
    lines = {_declaration(node, inlines) for node in nodes if node.op == "call"}
    for (dtype, table), name in tables_of(nodes).items():
        entries = ", ".join(f"{entry:#x}" for entry in table)
        lines.add(f"JAXSCAN_TABLE {TYPES[dtype]} {name}[] = {{{entries}}};")
    return sorted(lines)


def _declaration(call: Node, inlines: bool) -> str:
    described = f"{TYPES[call.dtype]}, {get_function_name(call)}"
    if call.value in INSTRUCTIONS:
        return f"JAXSCAN_INSTRUCTION({described})"
    if function := MATH_FUNCTIONS.get(get_function_name(call)):
        inlining = "INLINE" if inlines else "OUTLINE"
        macro = "APPROXIMATE" if call.value == "exp_of_product" else "OWN"
        return f"JAXSCAN_{macro}_FUNCTION({described}, {function}, {inlining})"
    return f"JAXSCAN_FUNCTION({described}, {'v' * len(call.args)})"


class Body:
    """A function's body. Each node is a statement, and each result is assigned once it is known.

    Where the order of reads and writes matters, they are nodes too. A "read" copies an input. A
    "write" assigns its first argument to its second, an input, and comes after any others.
    """

    fuses = True  # It chooses the fused multiply-adds. Otherwise the graph has them already.

    def __init__(
        self,
        nodes: list[Node],
        targets: list[tuple[str, Node]],
        name_input: Callable[[Node], str],
        tables: Mapping[Any, str],
        prefix: str = "v",
    ) -> None:
        self.tables = tables
        assigned = collections.defaultdict(list)
        for target, node in targets:
            assigned[node].append(target)
        self.fused = lone_products(nodes, assigned) if self.fuses else {}
        absorbed = set(self.fused.values())

        self.names: dict[Node, str] = {}
        self.lines: list[str] = []
        for node in nodes:
            if node.op == "input":
                self.names[node] = name_input(node)
            elif node.op == "barrier":
                self.names[node] = self.names[node.args[0]]
            elif node.op == "write":
                self.lines.append(f"{self.names[node.args[1]]} = {self.names[node.args[0]]};")
            elif node.op == "statement":
                self.lines.append(node.value)
            elif node not in absorbed:
                name = self.names[node] = f"{prefix}{len(self.names)}"
                self.lines.append(
                    f"const {leaf_type(node.dtype)} {name} = {self.expression(node)};"
                )
            self.lines += (f"{target} = {self.names[node]};" for target in assigned.get(node, ()))

    def expression(self, node: Node) -> str:
        op, type_ = node.op, TYPES[node.dtype]
        if op == "constant":
            return _constant(node)
        if node in self.fused or op in FUSED:
            op, operands = (
                as_fused(node, self.fused[node]) if node in self.fused else (op, node.args)
            )
            return FUSED[op].format(*(self.names[x] for x in operands))

        args = [self.names[arg] for arg in node.args]
        if node.dtype.kind == "i" and op in ("add", "sub", "mul", "neg", "shift_left"):
            # Only unsigned integers wrap in C++.
            bits = [f"reinterpret<{TYPES[unsigned(node.dtype)]}>({arg})" for arg in args]
            return f"reinterpret<{type_}>({self.operation(node, bits)})"
        return self.operation(node, args)

    def operation(self, node: Node, args: list[str]) -> str:
        op, type_, listed = node.op, TYPES[node.dtype], ", ".join(args)
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        if op in _SHIFTS and node.args[1].is_constant:  # SSE2 has no count for each lane.
            return f"{args[0]} {_SHIFTS[op]} {node.args[1].value}"
        if op == "call":
            return f"call_{get_function_name(node)}({listed})"
        if op == "look_up":
            return f"look_up({self.tables[node.dtype, node.value]}, {listed})"
        return {
            "read": listed,
            "neg": f"-{listed}",
            "abs": f"absolute<{type_}>({listed})",
            "select": f"select_leaf({listed})",
            "max": f"maximum<{type_}>({listed})",
            "min": f"minimum<{type_}>({listed})",
            "shift_left": f"shift_left({listed})",
            "shift_right": f"shift_right({listed})",
            "convert": f"convert<{type_}>({listed})",
            "bitcast": f"reinterpret<{type_}>({listed})",
            "widen": f"{node.value}::widen({listed})",
            "narrow": f"{node.value}::narrow({listed})",
            "round_to": f"{node.value}::widen({node.value}::narrow({listed}))",
        }[op]
