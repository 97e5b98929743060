"""One primitive for a custom scan and all its derivatives.

With S the scan, as a function of a *point* p (the elements, the initial state and the closure), it
evaluates the form <g, S^(m)(p)[v1, ..., vm]> with one argument left open:

- with no cotangent g, the results are the m-th derivative of `out` and `final` along the
  *directions* v. For m = 0 that is the scan.
- with g, one more direction is open, and the results are cotangents of the point.

Differentiating adds a direction, and transposing changes which argument is open, so the rules
never leave this primitive.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jaxscan._compiler.associative.combine import Combine
from jaxscan._compiler.associative.program import Group, Name
from jaxscan._primitives.base import Primitive
from jaxscan._tuning.schedule import Request

GroupNames = Sequence[Sequence[Name]]  # These name the operands in each group of `Operands`.


@dataclasses.dataclass(frozen=True)
class Operands:
    point: Group  # Its roles are "x", "initial" and "closure",
    directions: Sequence[Group] = ()  # as are those of each direction.
    cotangent: Group = dataclasses.field(default_factory=dict)  # It has "out" and "final".
    # These leaves of `out` are already known. They only save work, and have no derivative.
    saved: Group = dataclasses.field(default_factory=dict)

    @property
    def groups(self) -> list[Group]:
        return [self.point, *self.directions, self.cotangent, self.saved]

    @classmethod
    def of(cls, names: GroupNames, values: Sequence[Any]) -> Operands:
        given = iter(values)
        point, *directions, cotangent, saved = (
            {name: next(given) for name in group} for group in names
        )
        return cls(point, directions, cotangent, saved)

    replace = dataclasses.replace


@dataclasses.dataclass(frozen=True)
class AssociativeCall:
    combine: Combine
    reverse: bool
    results: tuple[Name, ...]
    # vmap has added this many leading axes. An operand has each in full, or with extent 1.
    batch: int = 0
    schedule: Request | None = None

    replace = dataclasses.replace

    def title(self, operands: Operands) -> str:
        if operands.cotangent or operands.directions:
            return f"associative_scan, {'backward' if operands.cotangent else 'derivative'}"
        stores = any(role == "out" for role, _ in self.results)
        return "associative_scan" if stores else "associative_reduce"

    def batch_shape(self, values: Sequence[Array | ShapedArray]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: self.batch] for x in values))

    def result_avals(self, names: GroupNames, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        point, shape = Operands.of(names, avals).point, self.batch_shape(avals)
        specs = zip(*(tuple(x.sharding.spec)[: self.batch] for x in avals), strict=True)
        leading = [next(filter(None, mesh_axes), None) for mesh_axes in specs]
        results = []
        for role, i in self.results:
            like = point["x" if role in ("out", "final") else role, i]
            extents, spec = list(like.shape[self.batch :]), list(like.sharding.spec)[self.batch :]
            if role == "final":
                extents[self.combine.axis], spec[self.combine.axis] = 1, None
            meshed = next((x for x in (like, *avals) if not x.sharding.mesh.empty), like)
            sharding = meshed.sharding.update(spec=PartitionSpec(*leading, *spec))
            results.append(
                like.update(shape=(*shape, *extents), sharding=sharding, weak_type=False)
            )
        return results


associative_p = Primitive("jaxscan_associative")


def bind(call: AssociativeCall, operands: Operands) -> dict[Name, Array]:
    names = tuple(tuple(group) for group in operands.groups)
    values = [x for group in operands.groups for x in group.values()]
    results = associative_p.bind(*values, call=call, names=names) if call.results else []
    return dict(zip(call.results, results, strict=True))
