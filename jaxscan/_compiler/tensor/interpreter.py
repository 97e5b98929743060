"""Runs a jaxpr's equations one by one, so that some can be replaced or left out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxscan._jax_compat import get_constants

Values = dict[Var, Any]
# It maps an equation to a function of its operands that runs in its place, or to None.
Expansion = Callable[[JaxprEqn], Callable[..., Sequence[Any]] | None]


def variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def read(values: Values, atom: Var | Literal) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def run_equation(eqn: JaxprEqn, values: Values, function: Callable[..., Any] | None = None) -> None:
    """Adds the equation's results to `values`."""
    operands = [read(values, x) for x in eqn.invars]
    with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
        if function is not None:
            results = function(*operands)
        else:
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
    values.update(zip(eqn.outvars, results, strict=True))


def evaluate(
    jaxpr: Jaxpr, operands: Sequence[Any], expand: Expansion = lambda _: None
) -> list[Any]:
    """Evaluates `jaxpr` on `operands`."""
    values = get_constants(jaxpr)
    values.update(zip(jaxpr.invars, operands, strict=True))
    for eqn in jaxpr.eqns:
        run_equation(eqn, values, expand(eqn))
    return [read(values, x) for x in jaxpr.outvars]


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether an equation is a `jit` that says nothing of shardings, and so can be inlined."""
    if eqn.primitive.name != "jit":
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def equations_between(
    jaxpr: Jaxpr, wanted: Iterable[Var | Literal], given: Collection[Var]
) -> list[JaxprEqn]:
    """Returns the equations that lead from `given` to `wanted`."""
    live, kept = set(variables(wanted)) - set(given), []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(x for x in variables(eqn.invars) if x not in given)
            kept.append(eqn)
    return kept[::-1]


def has_custom_vjp(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name == "custom_vjp_call"
        or any(map(has_custom_vjp, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )
