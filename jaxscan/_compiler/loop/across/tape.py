"""Divides the work of a backward step between its replay, which fills the tape, and itself.

program.py describes the places that these functions read and write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.cost import cost
from jaxscan._compiler.scalar.graph import BOOL, Node, ancestry

Assignments = dict[Node, Node]  # It maps each place to its new value.


def border(roots: Sequence[Node], is_inside: Callable[[Node], bool]) -> list[Node]:
    """Returns the first nodes of some kind that are met on the way back from the roots."""
    return list(filter(is_inside, ancestry(roots, lambda x: not is_inside(x))))


def name_places(kind: str, nodes: Iterable[Node]) -> dict[Node, Node]:
    return {x: x.graph.input((kind, k), x.dtype) for k, x in enumerate(nodes)}


def replacing(assignments: Assignments, values: Mapping[Node, Node]) -> Assignments:
    """Rewrites the assigned values, with other values in place of some nodes."""
    copies = dict(values)
    for node in ancestry(assignments.values(), lambda x: x not in values):
        if node not in copies:
            args = tuple(copies[x] for x in node.args)
            copies[node] = node.graph.make(node.op, args, node.dtype, node.value) if args else node
    return {place: copies[x] for place, x in assignments.items()}


def chunk_by_chunk(step: Assignments, replay: Assignments, limit: int) -> dict[str, Assignments]:
    """The step computes a replayed value again, if that takes at most `limit` operations."""
    replayed = {*ancestry(replay.values()), *replay}
    taped: list[Node] = []
    available: set[Node] = set()
    for node in border(list(step.values()), replayed.__contains__):
        missing = set(ancestry([node], lambda x: x not in available)) - available
        if cost(missing) > limit:
            taped.append(node)
            available.add(node)
        else:
            taped += sorted(missing.intersection(replay), key=lambda x: x.index)
            available.update(missing)
    tape = name_places("tape", taped)
    return {
        "replay": replay | {place: x for x, place in tape.items()},
        "step": replacing(step, tape),
    }


def chunks_in_lanes(step: Assignments, replay: Assignments) -> dict[str, Assignments]:
    """Leaves the step only what depends on its own carries. See csrc/cpu/loop/lone.h."""
    in_order: set[Node] = set()
    changing: set[Node] = set()
    for node in ancestry(step.values()):
        kind = node.value[0] if node.op == "input" else None
        if kind == "carry" or not in_order.isdisjoint(node.args):
            in_order.add(node)
        elif kind == "replayed" or any(x in changing or _is_x(x) for x in node.args):
            changing.add(node)
    computed = border(list(step.values()), changing.__contains__)
    inputs = list(filter(_is_x, ancestry([*replay.values(), *computed])))

    # A compiler vectorises a loop that stores words more readily than one that stores booleans.
    words = {x: dtypes.encode(x, BOOL) if x.dtype == BOOL else x for x in inputs + computed}
    tape = name_places("tape", dict.fromkeys(words.values()))
    loads = {
        x: dtypes.decode(tape[word], BOOL) if x.dtype == BOOL else tape[word]
        for x, word in words.items()
    }
    lanes = replay | {tape[words[x]]: words[x] for x in computed}
    return {
        "replay": {tape[x]: x for x in inputs},
        "replay_lanes": replacing(lanes, {x: loads[x] for x in inputs}),
        "step": replacing(step, loads),
    }


def _is_x(node: Node) -> bool:
    return node.op == "input" and node.value[0] == "word" and node.value[1][0] == "x"
