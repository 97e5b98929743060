"""Joins a product and a sum of floats into a fused multiply-add, which rounds only once.

A loop's kernel may compute one value in several places, and then compare the copies, as the
derivative of a maximum does. They must have the same bits. So there the choice is made once, in the
graph, and not by each function for itself.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from jaxscan._compiler.scalar.graph import Node

# This maps each fused operation to its C++.
FUSED = {
    "mul_add": "mul_add({}, {}, {})",
    "mul_sub": "mul_add({}, {}, -{})",
    "sub_mul": "mul_add({}, -{}, {})",
}


def products(nodes: Iterable[Node]) -> list[tuple[Node, Node]]:
    """Pairs each sum with each product that it could take in. A barrier hides a product."""
    sums = (x for x in nodes if x.op in ("add", "sub") and x.dtype.kind == "f")
    return [(x, arg) for x in sums for arg in x.args if arg.op == "mul"]


def lone_products(nodes: Sequence[Node], roots: Iterable[Node]) -> dict[Node, Node]:
    """Maps each sum to a product that nothing else uses, if it has one."""
    uses = collections.Counter([*roots, *(arg for node in nodes for arg in node.args)])
    return {x: product for x, product in products(nodes) if uses[product] == 1}


def as_fused(total: Node, product: Node) -> tuple[str, tuple[Node, ...]]:
    leads = total.args[0] is product
    op = "mul_add" if total.op == "add" else "mul_sub" if leads else "sub_mul"
    return op, (*product.args, total.args[leads])


def contract(nodes: Sequence[Node], chosen: Mapping[Node, Node]) -> dict[Node, Node]:
    """Maps each node to a copy, in which the chosen sums have taken in their products."""
    copies: dict[Node, Node] = {}
    for node in nodes:
        op, args = as_fused(node, chosen[node]) if node in chosen else (node.op, node.args)
        args = tuple(copies.get(x, x) for x in args)
        is_same = args == node.args
        copies[node] = node if is_same else node.graph.make(op, args, node.dtype, node.value)
    return copies
