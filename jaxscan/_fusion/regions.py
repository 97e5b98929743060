"""The primitive that holds a region, and the tracing of its equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxscan._compiler.tensor.interpreter import Expansion, evaluate
from jaxscan._jax_compat import has_effects
from jaxscan._primitives.base import Primitive

region_p = Primitive("jaxscan_fused")
# JAX expands its high-level primitives before it lowers. Those in a region wait for its lowering.
region_p.is_high = lambda *_, **__: False


def inline_calls(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
    """Expands a call that says nothing of derivatives or shardings."""
    if eqn.primitive.name == "jit":
        shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
        if any(isinstance(x, jax.sharding.Sharding) for x in shardings):
            return None
    elif eqn.primitive is not region_p:
        return None
    return lambda *operands: evaluate(eqn.params["jaxpr"], operands, inline_calls)


def trace(
    function: Callable[..., Any], arguments: Sequence[Any] = (), expand: Expansion = inline_calls
) -> tuple[Jaxpr, list[Any], Any]:
    """Returns a flat jaxpr, what `function` closes over, and the results' tree.

    The jaxpr takes the closure, and then the arguments.
    """
    types = list(map(jax.typeof, arguments))
    nested, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*types)
    closed = jax.make_jaxpr(lambda *args: evaluate(nested, args, expand))(*types)
    jaxpr = closed.replace(constvars=[], invars=[*closed.constvars, *closed.invars])
    return jaxpr, list(closed.consts), jax.tree.structure(shapes)


def call_region(function: Callable[[], Any]) -> Any:
    """Calls `function` as one region."""
    jaxpr, operands, tree = trace(function)
    # JAX must see an effect, to keep it and its order, and a type that it has yet to expand.
    opaque = has_effects(jaxpr) or any(x.aval.is_high for x in (*jaxpr.invars, *jaxpr.outvars))
    results = evaluate(jaxpr, operands) if opaque else region_p.bind(*operands, jaxpr=jaxpr)
    return jax.tree.unflatten(tree, results)
