"""What the programs of both emitters have in common. A program is the work of one kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np

from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import F32, U32, Node
from jaxscan._compiler.tensor.analysis import Analysis, ArrayType
from jaxscan._compiler.tensor.batch_axes import NONE, Axes, MeshAxis
from jaxscan._compiler.tensor.step import Loop, Name

# csrc/core/loop/chunk.h says when each of these runs.
FUNCTIONS = ("start", "save", "restore", "replay", "step", "finish")
INVARIANT_ROLES = ("parameter", "table", "first")
RESULT_ROLES = ("final", "y", "kept")
# Copies of more exponentials would take too long to compile. A replay in lanes is vectorised only
# if they are inlined, so there they are worth more time.
_MAX_INLINED_CALLS, _MAX_CALLS_IN_LANES = 40, 128


@dataclasses.dataclass(kw_only=True)
class Program:
    axes: dict[Hashable, int]  # It has the extent of each batch axis that the kernel runs over.
    arrays: dict[Name, ArrayType]  # These are all that it reads or writes, as they are stored.
    used: dict[str, list[Name]]  # Each function is mapped to its arrays.
    nodes: list[Node]  # These are all its scalar expressions.
    replays: bool
    cost: int  # One step takes this many operations, each on a scalar or a whole vector.
    state: int  # One problem carries this many scalars from step to step,
    line_bytes: int  # and needs this much memory in all.
    critical_path: int = 0  # This many of an unrolled step's operations must follow one another.
    replays_in_lanes: bool = False  # It has one problem, and each lane replays a chunk of that.
    # If the lanes go along the arrays of one problem, this many threads share it on CUDA.
    threads: int = 0
    largest_nest: int = 0  # No loop over its arrays then has more elements than this.

    @property
    def is_within(self) -> bool:
        return self.threads > 0

    @property
    def inlines_functions(self) -> bool:
        limit = _MAX_CALLS_IN_LANES if self.replays_in_lanes else _MAX_INLINED_CALLS
        return sum(x.op == "call" for x in self.nodes) <= limit

    @property
    def lane_bytes(self) -> int:
        """The size of its widest scalar, which sets the number of lanes in a vector."""
        return max(4, *(node.dtype.itemsize for node in self.nodes))


def group_results(loop: Loop, analysis: Analysis, is_sharded: bool) -> dict[Axes, list[Name]]:
    """Returns the batch axes and the results of each program.

    There are several if the results have batch axes that nothing relates. If the arrays may be
    sharded, a result that lacks a batch axis has a program of its own too. It would otherwise have
    to be fetched from the device with the first problem.
    """
    domains: dict[Name, Axes] = {}
    for name in loop.results:
        made = stored_type(analysis, name)
        domains[name] = made.batch_axes | {x for x in made.summed if not isinstance(x, MeshAxis)}
    groups: dict[Axes, list[Name]] = {}
    for name in sorted(domains, key=lambda name: -len(domains[name])):
        wider = (axes for axes in groups if domains[name] <= axes and not is_sharded)
        groups.setdefault(next(wider, domains[name]), []).append(name)
    return groups


def stored_type(analysis: Analysis, name: Name) -> ArrayType:
    """Returns the type of an operand or a result of the kernel, at one step."""
    role = {"saved": "initial", "kept": "final"}.get(name[0], name[0])
    given = analysis.types[role, name[1]]
    if name[0] not in RESULT_ROLES:
        return given._replace(summed=NONE)
    # Only the total of the shares is rounded.
    return given._replace(dtype=F32) if given.summed and given.dtype in dtypes.HALVES else given


def word_type(dtype: np.dtype) -> np.dtype:
    """Returns the type that a kernel holds a stored scalar in, before it is decoded."""
    return U32 if dtype.itemsize < 4 else dtypes.held_in(dtype)


def decode(word: Node, dtype: np.dtype) -> Node:
    return dtypes.decode(word, dtype) if dtype.itemsize < 4 else word


def encode(x: Node, dtype: np.dtype) -> Node:
    return dtypes.encode(x, dtype) if dtype.itemsize < 4 else x
