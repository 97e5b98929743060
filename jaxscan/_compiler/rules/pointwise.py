"""Evaluates elementwise primitives on scalar expressions, outside any combine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxscan._compiler.rules import elementwise
from jaxscan._compiler.rules.base import RuleContext
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import Scalar
from jaxscan._compiler.scalar.graph import Graph, Node
from jaxscan._compiler.tensor.import_jaxpr import flatten
from jaxscan._compiler.tensor.ir import Equation, Variable


class Typed(NamedTuple):
    scalar: Scalar
    dtype: np.dtype  # This is JAX's type, which may be narrower than that of the nodes.


def decode(words: Sequence[Node], dtype: np.dtype) -> list[Scalar]:
    """Converts the stored words of an array into its scalars."""
    return dtypes.join_parts([dtypes.decode(word, dtype) for word in words], dtype)


def inputs(graph: Graph, dtype: np.dtype, side: str, leaf: int) -> Scalar:
    """Returns a scalar whose parts are the inputs (side, (leaf, part))."""
    held, count = dtypes.held_in(dtype), dtypes.part_count(dtype)
    return dtypes.join_parts(
        [graph.input((side, (leaf, part)), held) for part in range(count)], dtype
    )[0]


def apply(
    graph: Graph,
    primitive: str,
    params: Mapping[str, Any],
    given: Sequence[np.dtype],
    made: np.dtype,
    arrays: Sequence[Any],
) -> np.ndarray:
    """Applies a primitive to arrays of scalars. Raises NotImplementedError or Unsupported."""
    if primitive not in elementwise.RULES:
        raise NotImplementedError
    eqn = Equation(primitive, dict(params), [Variable((), x) for x in given], [Variable((), made)])
    eqn.output.check()
    return elementwise.RULES[primitive].evaluate(RuleContext(eqn, None, graph), *arrays)  # type: ignore[arg-type]


def lift(graph: Graph, function: Callable[..., Any], *trees: Any) -> Any:
    """Calls a JAX function of scalars on trees of `Typed`, and returns such a tree."""
    given, tree = jax.tree.flatten(trees, is_leaf=lambda x: isinstance(x, Typed))
    avals = tree.unflatten(jax.ShapeDtypeStruct((), x.dtype) for x in given)  # type: ignore[attr-defined]
    jaxpr, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*avals)
    values: dict[Variable, Any] = {Variable((), x.dtype): x.scalar for x in given}
    eqns, results = flatten(jaxpr, list(values))

    def read(x: Variable) -> Any:
        return values[x] if x in values else dtypes.constant(graph, x.known, x.dtype)

    for eqn in eqns:
        name = "copy" if eqn.primitive == "broadcast_in_dim" else eqn.primitive
        types, arguments = [x.dtype for x in eqn.inputs], list(map(read, eqn.inputs))
        made = apply(graph, name, eqn.params, types, eqn.output.dtype, arguments)
        values[eqn.output] = made[()]
    return jax.tree.unflatten(
        jax.tree.structure(shapes), [Typed(read(x), x.dtype) for x in results]
    )
