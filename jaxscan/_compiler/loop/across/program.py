"""The functions of a loop's kernel, as scalar expressions.

A function is a list of writes. What it reads and writes are *places*, the inputs of the graph:

    ("word", name, i)    the i-th word that one problem has of an array
    ("carry", key)       a scalar of a carry, where the key is (number of the carry, i)
    ("replayed", key)    the same, of a replayed carry
    ("fixed", k)         a value that no step changes, which is computed once
    ("tape", k)          a value that the replay of a step has left for its backward step
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jaxscan._compiler.kernel.program import (
    INVARIANT_ROLES,
    Program,
    decode,
    encode,
    group_results,
    stored_type,
    word_type,
)
from jaxscan._compiler.loop.across.scalars import ScalarStep, scalarise
from jaxscan._compiler.loop.across.tape import (
    Assignments,
    border,
    chunk_by_chunk,
    chunks_in_lanes,
    name_places,
    replacing,
)
from jaxscan._compiler.loop.plan import VECTOR_BYTES, Tuning
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.cost import calls_library, cost, critical_path
from jaxscan._compiler.scalar.graph import Graph, Node, Substitution, ancestry, inputs_of
from jaxscan._compiler.tensor.analysis import Analysis, ArrayType
from jaxscan._compiler.tensor.batch_axes import Axes
from jaxscan._compiler.tensor.step import Loop, Name

_MAX_TAPE_BYTES = 512 << 10  # With a word for each lane, it must still fit the second-level cache.
_LANES_GAINS = (1, 8)  # A replay in lanes is this many times faster, in scalars and in vectors.


@dataclasses.dataclass(kw_only=True)
class ScalarProgram(Program):
    functions: dict[str, list[Node]]
    positions: dict[Node, float]  # It says how far along its carry a place is, from 0 to 1.

    def places(self, kind: str) -> list[Node]:
        return _places(self.nodes, kind)

    @property
    def vectorises_replay(self) -> bool:
        """Whether the loop over the lanes of a replay has no call, which would keep it scalar."""
        nodes = ancestry(self.functions["replay_lanes"])
        return self.inlines_functions and not any(map(calls_library, nodes))


def programs(loop: Loop, tuning: Tuning, is_sharded: bool) -> tuple[Analysis, Sequence[Program]]:
    """Raises Unsupported."""
    scalars = scalarise(loop.step)
    groups = group_results(loop, scalars.analysis, is_sharded).items()
    made = [_Builder(loop, scalars).build(*group, tuning) for group in groups]
    return scalars.analysis, made


def _places(nodes: Iterable[Node], kind: str) -> list[Node]:
    return [x for x in nodes if x.op == "input" and x.value[0] == kind]


class _Builder:
    def __init__(self, loop: Loop, scalars: ScalarStep) -> None:
        self.loop, self.scalars, self.graph = loop, scalars, Graph()
        self.types = scalars.analysis.types
        self.arrays: dict[Name, ArrayType] = {}
        self.copy = Substitution(self.argument, self.graph)

    def build(self, axes: Axes, results: Sequence[Name], tuning: Tuning) -> Program:
        ys = {
            place: value
            for name in results
            if name[0] == "y"
            for place, value in self.store(name, map(self.copy, self.scalars.outputs[name])).items()
        }
        stored = {
            role: {
                place: value
                for name in results
                if name[0] == role
                for place, value in self.store(name, self.carry(name[1])).items()
            }
            for role in ("final", "kept")
        }
        updates = self.updates([*ys.values(), *stored["final"].values(), *stored["kept"].values()])
        replay = {x: new for x, new in updates.items() if x.value[0] == "replayed"}
        step = ys | {x: new for x, new in updates.items() if x not in replay}
        start = {x: self.first_value("initial", x) for x in updates if x not in replay}
        restore = {x: self.first_value("saved", x) for x in replay}

        fixed = name_places("fixed", _invariants([*step.values(), *replay.values()]))
        step, replay = replacing(step, fixed), replacing(replay, fixed)
        extents = {axis: n for n, axis in self.scalars.analysis.factors_along(axes)}
        functions = {
            "start": start | {place: x for x, place in fixed.items()},
            "save": stored["kept"],
            "restore": restore,
            **self.divided(step, replay, tuning, is_alone=not extents),
            "finish": stored["final"],
        }
        positions = {x: x.value[1][1] / self.words(x.value[1][0]) for x in updates}
        for place, node in functions["replay"].items():
            if place not in replay:
                positions[place] = max(positions.get(x, 0) for x in ancestry([node]))
        writes = {name: _writes(assignments) for name, assignments in functions.items()}
        nodes = {name: ancestry(x) for name, x in writes.items()}
        words = {name: {x.value[1] for x in _places(nodes[name], "word")} for name in nodes}
        program = ScalarProgram(
            axes=extents,
            arrays=self.arrays,
            used={name: [x for x in self.arrays if x in words[name]] for name in words},
            nodes=list(dict.fromkeys(x for group in nodes.values() for x in group)),
            replays=bool(replay),
            replays_in_lanes="replay_lanes" in nodes,
            cost=cost(nodes["step"]) + cost(nodes["replay"]),
            critical_path=critical_path(nodes["step"]) + critical_path(nodes["replay"]),
            state=len(start),
            line_bytes=4 * (len(nodes["start"]) + 1),
            functions=writes,
            positions=positions,
        )
        if program.replays_in_lanes:
            program.cost += cost(nodes["replay_lanes"]) // _LANES_GAINS[program.vectorises_replay]
        return program

    def divided(
        self, step: Assignments, replay: Assignments, tuning: Tuning, is_alone: bool
    ) -> dict[str, Assignments]:
        if replay and is_alone and tuning.runs_scalars:
            functions = chunks_in_lanes(step, replay)
            taped = len(functions["replay"]) + len(functions["replay_lanes"]) - len(replay)
            if taped * self.loop.chunk * VECTOR_BYTES <= _MAX_TAPE_BYTES:
                return functions
        return chunk_by_chunk(step, replay, tuning.max_recomputed)

    def words(self, carry: int) -> int:
        return self.types["initial", carry].words

    def argument(self, node: Node) -> Node:
        (role, number), i = node.value
        if role != "initial":
            return self.load((role, number), i)
        kind = "replayed" if number < self.loop.step.replayed else "carry"
        return self.graph.input((kind, (number, i)), node.dtype)

    def carry(self, number: int) -> list[Node]:
        return list(map(self.copy, self.scalars.inputs(("initial", number))))

    def updates(self, roots: list[Node]) -> dict[Node, Node]:
        """Returns the next value of each scalar of the carries that the roots depend on."""
        found: dict[Node, Node] = {}
        while fresh := [x for x in _carries_in(roots) if x not in found]:
            for place in fresh:
                number, i = place.value[1]
                new = self.copy(self.scalars.outputs["final", number][i])
                dtype = self.types["final", number].dtype
                found[place] = dtypes.convert(new, dtype) if dtype in dtypes.HALVES else new  # type: ignore[assignment]
            roots = [found[x] for x in fresh]
        return dict(sorted(found.items(), key=lambda item: item[0].value))

    def first_value(self, role: str, place: Node) -> Node:
        number, i = place.value[1]
        value, summed = self.load((role, number), i), self.types["initial", number].summed
        return (
            value.where(self.load(self.scalars.analysis.is_first(summed), 0), 0)
            if summed
            else value
        )

    def word(self, name: Name, i: int) -> Node:
        if name not in self.arrays:
            self.arrays[name] = stored_type(self.scalars.analysis, name)
        return self.graph.input(("word", name, i), word_type(self.arrays[name].dtype))

    def load(self, name: Name, i: int) -> Node:
        return decode(self.word(name, i), self.arrays[name].dtype)

    def store(self, name: Name, values: Iterable[Node]) -> dict[Node, Node]:
        words = {self.word(name, i): x for i, x in enumerate(values)}
        return {place: encode(x, self.arrays[name].dtype) for place, x in words.items()}


def _carries_in(roots: Iterable[Node]) -> list[Node]:
    inputs = (x for x in ancestry(roots) if x.op == "input")
    return [x for x in inputs if x.value[0] in ("carry", "replayed")]


def _invariants(roots: Sequence[Node]) -> list[Node]:
    """Finds what is worth computing before the first step, since it is the same at all."""
    found: set[Node] = set()
    for node in ancestry(roots):
        if node.op == "input":
            if node.value[0] == "word" and node.value[1][0] in INVARIANT_ROLES:
                found.add(node)
        elif found.issuperset(node.args):
            found.add(node)
    return [x for x in border(roots, found.__contains__) if x.args]


def _writes(assignments: Assignments) -> list[Node]:
    """Turns assignments that happen all at once into writes, each after its old value is read."""
    read: set[Any] = set(inputs_of(assignments.values()))
    reads = {place: place.apply("read") for place in assignments if place.value in read}
    return [
        place.graph.make("write", (x, place, reads.get(place, place)), place.dtype)
        for place, x in replacing(assignments, reads).items()
    ]
