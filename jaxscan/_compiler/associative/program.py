"""An operator as scalar expressions, and the operators that run a combine forwards.

Inputs are named:

    ("load", port, i), ("next", port, i)    a word of an array at this step, and at the next
    ("earlier", key), ("later", key)        a scalar of the state, in `combine`
    ("state", key)                          the same, in what is stored
    ("last",)                               whether this is the line's last step
    ("position",)                           its index along the axis
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxscan._compiler.associative.combine import Combine, Source
from jaxscan._compiler.associative.scalars import MAX_STATE, FactoredShape, Key, Scalars, scalarise
from jaxscan._compiler.errors import MAX_OPERATIONS, Unsupported, make_operation_count_error
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import F32, Node, ancestry, inputs_of

# This names an array of a call. Beside the sources are ("initial", i), ("out", i), ("final", i),
# and those in adjoint.py.
Name = tuple[str, int]
Group = dict[Name, Any]  # Zeros are left out.


class Port(NamedTuple):
    """An array that an operator reads or writes."""

    name: Name
    factored: FactoredShape
    per_line: bool
    # An input may have more steps than the scan. These are the first that is read, and the excess.
    window: tuple[int, int] = (0, 0)


@dataclasses.dataclass
class Program:
    domain: FactoredShape  # It has every batch axis, in the order that the kernel takes them.
    inputs: list[Port]
    outputs: dict[Port, list[Node]]  # Each is mapped to the words that are stored in it.
    # Each of the next three defines the scalars of a state.
    load: dict[Any, Node]
    initial: dict[Any, Node] | None
    combine: dict[Any, Node]
    stores_before: bool
    identity: dict[Any, Node] | None = None  # It is stored before the first step. None is zeros.
    fused: tuple[str, ...] = ()  # These are the primitives that `fuse` has put in it.
    # Given the state keys of a gain and of a value, it checks its range (csrc/core/range_check.h).
    affine_keys: tuple[Sequence[Any], Sequence[Any]] | None = None

    def nodes(self) -> list[Node]:
        states = (self.load, self.initial or {}, self.combine, self.identity or {})
        groups = [*self.outputs.values(), *(state.values() for state in states)]
        return ancestry(node for group in groups for node in group)

    def map(self, function: Callable[[Node], Node]) -> Program:
        def map_state(state: Any) -> Any:
            return state and {key: function(node) for key, node in state.items()}

        names = ("load", "initial", "combine", "identity")
        states = {name: map_state(getattr(self, name)) for name in names}
        outputs = {port: list(map(function, words)) for port, words in self.outputs.items()}
        return dataclasses.replace(self, outputs=outputs, **states)

    def with_inputs(self, *more: Port) -> Program:
        """Returns the program, with the ports that it reads listed as its inputs."""
        names = (node.value for node in self.nodes() if node.op == "input")
        ports = {name[1] for name in names if name[0] in ("load", "next")}
        return dataclasses.replace(self, inputs=sorted({*ports, *more}, key=lambda port: port.name))


class Builder:
    """Reads and writes arrays by their scalars. An array that is not `present` reads as zeros."""

    def __init__(self, scalars: Scalars, present: Collection[Name]) -> None:
        self.scalars = scalars
        self._present = present
        self._outputs: dict[Port, list[Node]] = {}

    def zero(self, key: Key) -> Node:
        return self.scalars.results[key].like(0)

    def port(self, role: str, source: Source, per_line: bool) -> Port:
        factored = self.scalars.shapes[source]
        if role == "y" and factored.dtype in dtypes.HALVES:
            # The backward pass takes differences of these states, which 16 bits would ruin.
            factored = dataclasses.replace(factored, dtype=F32)
        return Port((role, source[1]), factored, per_line)

    def read(self, role: str, key: Key, *, per_line: bool = False, how: str = "load") -> Node:
        port = self.port(role, key[0], per_line)
        if port.name not in self._present and role != "table":
            return self.zero(key)
        word = self.scalars.graph.input((how, port, key[1]), dtypes.word_type(port.factored.dtype))
        return dtypes.decode(word, port.factored.dtype)

    def element(self, key: Key) -> Node:
        kind = key[0][0]
        return self.read(kind, key, per_line=kind != "x")

    def initial(self, key: Key) -> Node:
        return self.read("initial", key, per_line=True) if key[0][0] == "x" else self.zero(key)

    def write(self, port: Port, values: Iterable[Node], dtype: np.dtype | None = None) -> None:
        if dtype is not None:
            port = port._replace(factored=dataclasses.replace(port.factored, dtype=dtype))
        self._outputs[port] = [dtypes.encode(x, port.factored.dtype) for x in values]

    def finish(
        self,
        domain: Source,
        load: Callable[[Any], Node],
        initial: Callable[[Any], Node] | None,
        combine: Callable[[Any], Node],
        *,
        backward: bool = False,
    ) -> Program:
        """Returns the program. Its state has only the scalars that what was written depends on."""
        stored = [node for words in self._outputs.values() for node in words]
        keys = [name[1] for name in inputs_of(stored) if name[0] == "state"]
        combined = dependency_closure(keys, combine, ("earlier", "later"))
        max_state = 3 * MAX_STATE if backward else MAX_STATE  # See adjoint.py.
        if len(combined) > max_state:
            raise Unsupported(
                f"the scan's state has {len(combined):,} coupled scalars",
                "Scan the leaves that do not depend on one another in separate calls, or use "
                "smaller elements",
                limit=max_state,
            )
        program = Program(
            domain=self.scalars.shapes[domain],
            inputs=[],
            outputs=self._outputs,
            load={key: load(key) for key in combined},
            initial=initial and {key: initial(key) for key in combined},
            combine=combined,
            stores_before=backward,
        ).with_inputs()
        if all(port.per_line for port in (*program.inputs, *self._outputs)):
            return program.with_inputs(self.port("x", domain, False))  # One must give the length.
        return program


def dependency_closure(
    keys: Iterable[Any], define: Callable[[Any], Node], sides: Collection[str], kept: Any = bool
) -> dict[Any, Node]:
    """Returns the definitions of `keys`, and of every key that one of them reads from `sides`."""
    found: dict[Any, Node] = {}
    while fresh := {key: define(key) for key in keys if key not in found and kept(key)}:
        found |= fresh
        keys = [name[1] for name in inputs_of(fresh.values()) if name[0] in sides]
    return dict(sorted(found.items()))


def within_limit(programs: list[Program]) -> list[Program]:
    count = sum(len(program.nodes()) for program in programs)
    if count > MAX_OPERATIONS:
        raise make_operation_count_error(f"{count:,}")
    return programs


def group_by_batch_axes(scalars: Scalars, names: Iterable[Name]) -> list[list[Name]]:
    """Groups arrays by their batch axes. A kernel writes every batch element, so each needs one."""
    groups: dict[Any, list[Name]] = {}
    for name in names:
        groups.setdefault(scalars.shapes["x", name[1]].batch_axes, []).append(name)
    return list(groups.values())


@memoised
def forward(combine: Combine, present: frozenset[Name], results: tuple[Name, ...]) -> list[Program]:
    scalars = scalarise(combine)
    starts = any(role == "initial" for role, _ in present)
    programs = []
    for names in group_by_batch_axes(scalars, results):
        builder = Builder(scalars, present)
        for role, i in names:
            state = (scalars.input("state", key) for key in scalars.keys(("x", i)))
            builder.write(builder.port(role, ("x", i), role == "final"), state)
        initial = builder.initial if starts else None
        domain = ("x", names[0][1])
        programs.append(
            builder.finish(domain, builder.element, initial, scalars.results.__getitem__)
        )
    return within_limit(programs)
