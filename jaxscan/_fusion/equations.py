"""Says whether a kernel can compute an equation, and at what cost."""

from __future__ import annotations

import math
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var

from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.rules import pointwise
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.graph import Graph, ancestry

# For each axis of a view, this has the axis of its operand and the index at which it starts there.
# None stands for a new axis.
Axes = list[tuple[int, int] | None]

_SAME = ("copy", "name", "pvary", "stop_gradient")
_VIEWS = (*_SAME, "broadcast_in_dim", "reshape", "squeeze", "slice")
# They have rules, but say where a value must live.
_PLACEMENTS = ("reshard", "sharding_constraint", "mesh_cast")


def size(atom: Var | Literal) -> int:
    return math.prod(atom.aval.shape)


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [d for d, n in enumerate(shape) if n != 1]


def view(eqn: JaxprEqn) -> Axes | None:
    """If the result is elements of the operand in their order, says where they are."""
    name, params = eqn.primitive.name, eqn.params
    if name not in _VIEWS or len(eqn.invars) > 1:
        return None
    given, made = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "slice":
        steady = set(params["strides"] or ()) <= {1}
        return list(enumerate(params["start_indices"])) if steady else None
    if name == "broadcast_in_dim":
        targets = [params["broadcast_dimensions"][d] for d in long_axes(given)]
    else:
        targets = long_axes(made)
    sources = long_axes(given)
    transposes = name == "reshape" and params["dimensions"] is not None
    in_order = targets == sorted(targets) and not transposes
    if not in_order or [given[d] for d in sources] != [made[d] for d in targets]:
        return None
    found = dict(zip(targets, sources, strict=True))
    return [(found[d], 0) if d in found else None for d in range(len(made))]


def calls(eqn: JaxprEqn) -> int | None:
    """For an elementwise equation that compiles, counts its calls of functions such as exp."""
    if eqn.primitive.name in _PLACEMENTS or len(eqn.outvars) != 1 or not eqn.invars:
        return None
    graph = Graph()
    types: list[Any] = [getattr(x.aval, "dtype", None) for x in (*eqn.invars, *eqn.outvars)]
    try:
        operands = [pointwise.inputs(graph, dtype, "x", i) for i, dtype in enumerate(types[:-1])]
        name = eqn.primitive.name
        made = pointwise.apply(graph, name, eqn.params, types[:-1], types[-1], operands)
    except (NotImplementedError, Unsupported):
        return None
    return sum(node.op == "call" for node in ancestry(parts(made.item())))


def is_cheap(eqn: JaxprEqn) -> bool:
    """Whether a kernel can work its result out from its operands, and so need not read it."""
    if eqn.primitive.name == "custom_jvp_call":
        return all(map(is_cheap, eqn.params["call_jaxpr"].eqns))
    if eqn.primitive.name == "jit":
        return all(map(is_cheap, eqn.params["jaxpr"].eqns))
    return eqn.primitive.name == "iota" or view(eqn) is not None or calls(eqn) is not None
