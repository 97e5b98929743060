"""Estimates the cost of scalar expressions, in arithmetic operations."""

from __future__ import annotations

from collections.abc import Iterable

from jaxscan._compiler.scalar.fma import FUSED
from jaxscan._compiler.scalar.graph import F32, Node

INSTRUCTIONS = ("sqrt", "floor", "ceil", "rint", "copysign")
# These are in csrc/core/math.h.
MATH_FUNCTIONS = {
    "expf": "exp_single",
    "exp_of_productf": "exp_single",
    "logf": "log_single",
    "tanhf": "tanh_single",
}
_FREE = ("input", "constant", "bitcast", "barrier")
CALL_COST = 20
_COSTS = {"call": CALL_COST} | dict.fromkeys(_FREE, 0) | dict.fromkeys(FUSED, 2)


def cost(nodes: Iterable[Node]) -> int:
    return sum(_COSTS.get(x.op, 1) for x in nodes)


def critical_path(nodes: Iterable[Node]) -> int:
    """Returns the cost of the longest chain of nodes, of which each needs the one before it."""
    ends: dict[Node, int] = {}
    for node in nodes:
        ends[node] = _COSTS.get(node.op, 1) + max(map(ends.__getitem__, node.args), default=0)
    return max(ends.values(), default=0)


def calls_library(node: Node) -> bool:
    """Whether the node is a call of C's library on the CPU, and not inline code."""
    if node.op != "call":
        return False
    return node.value not in INSTRUCTIONS and get_function_name(node) not in MATH_FUNCTIONS


def get_function_name(node: Node) -> str:
    return node.value + "f" * (node.dtype == F32)
