"""Orders a function's statements so that few values are live at once.

The graph is built array by array. In that order, a step on 64 states would compute 64 products and
then 64 sums, and spill all of them. Compilers mostly keep the order that they are given. So the
statements are taken element by element instead, as if the loops over the arrays had been fused.

A long sum ends such a loop, because what uses its total must wait for every element. So each node
has a *phase*, the number of long sums on the way to it, and a *position* along the arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jaxscan._compiler.scalar.graph import BOOL, Node, ancestry
from jaxscan._compiler.scalar.summation import TERM, TOTAL


def in_order(writes: Sequence[Node], position: Callable[[Node], float]) -> list[Node]:
    """Returns the writes and all that they need. `position` is an input's, from 0 to 1."""
    nodes = ancestry(writes)
    places: dict[Node, tuple[int, float]] = {}
    for node in nodes:
        if node.op == "input":
            places[node] = 0, position(node)
            continue
        phase = max((places[x][0] for x in node.args), default=0)
        furthest = max((places[x][1] for x in node.args), default=0)
        places[node] = (phase + 1, 0) if _is_marked(node, TOTAL) else (phase, furthest)

    # Every other node is computed only once one of these needs it.
    goals = [x for x in nodes if x.op == "write" or _is_marked(x, TERM)]
    ordered: dict[Node, None] = {}
    reached = 0
    for goal in sorted(goals, key=places.__getitem__):
        if places[goal][0] > reached:
            # To load an input again costs less than to hold it since the last phase.
            reached = places[goal][0]
            ordered[goal.graph.make("statement", (), BOOL, f"forget_loads();  // {reached}")] = None
        pending = [goal]
        while pending:
            if missing := [x for x in pending[-1].args if x not in ordered]:
                pending += reversed(missing)
            else:
                ordered[pending.pop()] = None
    return list(ordered)


def _is_marked(node: Node, mark: str) -> bool:
    return node.op in ("add", "mul_add") and node.value == mark
