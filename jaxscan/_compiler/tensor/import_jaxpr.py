"""Turns a jaxpr into tensor IR: calls are inlined, and unused equations are dropped."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxscan import _jax_compat
from jaxscan._compiler.scalar.dtypes import HALVES, is_inexact
from jaxscan._compiler.tensor.decompositions import find_decomposition
from jaxscan._compiler.tensor.ir import Equation, Variable, needed_for
from jaxscan._compiler.tensor.markers import Marker, marker_p

# These primitives only call a jaxpr. Each is mapped to the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def flatten(jaxpr: Any, inputs: Sequence[Variable]) -> tuple[list[Equation], list[Variable]]:
    """Returns the equations of a jaxpr, and the variables that hold its results."""
    eqns: list[Equation] = []
    results = _inline(jaxpr, inputs, eqns, ())
    live = needed_for(eqns, results)
    return [eqn for eqn in eqns if not live.isdisjoint(eqn.outputs)], results


def _inline(
    jaxpr: Any, inputs: Sequence[Variable], eqns: list[Equation], calls: tuple[JaxprEqn, ...]
) -> list[Variable]:
    constants = _jax_compat.get_constants(jaxpr)
    scope = {var: Variable.like(var.aval, value) for var, value in constants.items()}
    scope |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Any) -> Variable:
        return Variable.like(atom.aval, atom.val) if isinstance(atom, Literal) else scope[atom]

    for jax_eqn in jaxpr.eqns:
        outputs = [Variable.like(var.aval) for var in jax_eqn.outvars]
        operands = list(map(read, jax_eqn.invars))
        eqn = Equation(jax_eqn.primitive.name, jax_eqn.params, operands, outputs, (*calls, jax_eqn))
        scope |= zip(jax_eqn.outvars, _expand(eqn, eqns), strict=True)
    return list(map(read, jaxpr.outvars))


def _expand(eqn: Equation, eqns: list[Equation]) -> list[Variable]:
    """Appends the equation, or simpler ones that do its work, and returns its results."""
    name, params, inputs, jax_eqn = eqn.primitive, eqn.params, eqn.inputs, eqn.calls[-1]

    def inline(closed: Any, operands: Sequence[Variable]) -> list[Variable]:
        return _inline(closed, operands, eqns, eqn.calls)

    def trace(function: Callable[..., Any]) -> Any:
        with jax_eqn.ctx.manager:
            return jax.make_jaxpr(function)(*(x.aval for x in jax_eqn.invars))

    def add_custom_barriers(results: list[Variable]) -> None:
        pairs = zip(results, eqn.outputs, strict=True)
        eqns.extend(Equation("custom", {}, [x], [y], eqn.calls) for x, y in pairs)

    if name in ("custom_jvp_call", "custom_vjp_call"):
        add_custom_barriers(inline(params[_CALLS[name]], inputs))
    elif name in _CALLS:
        return inline(params[_CALLS[name]], inputs)
    elif function := find_decomposition(jax_eqn):
        add_custom_barriers(inline(trace(function), inputs))
    elif name == "concatenate" and any(x.is_empty for x in inputs):
        eqns.append(dataclasses.replace(eqn, inputs=[x for x in inputs if not x.is_empty]))
    elif name == "split" and not inputs[0].is_empty:
        eqns.append(dataclasses.replace(eqn, outputs=[x for x in eqn.outputs if not x.is_empty]))
    elif name == "pad" and inputs[0].is_empty:
        eqns.append(
            Equation("broadcast_in_dim", {"broadcast_dimensions": ()}, inputs[1:], eqn.outputs)
        )
    elif inputs and all(x.is_empty for x in inputs) and not eqn.output.is_empty:
        # The result is a constant, as for a sum of no terms.
        with (
            jax.core.eval_context(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            empty = [np.zeros(x.shape, x.dtype) for x in inputs]
            eqn.output.known = np.asarray(jax_eqn.primitive.bind(*empty, **params))
    elif name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        operands = inputs[first : first + lengths.solve] + inputs[sum(lengths) :]
        return inline(params["jaxprs"].solve, operands)
    elif name == "cond" and params.get("branches_platforms"):
        # The branches compute one thing in several ways. The last is the one for any platform.
        return inline(params["branches"][-1], inputs[1:])
    elif name == "cond":
        branches = [inline(branch, inputs[1:]) for branch in params["branches"]]
        for output, *cases in zip(eqn.outputs, *branches, strict=True):
            eqns.append(Equation("select_n", {}, [inputs[0], *cases], [output], eqn.calls))
    elif name == "reshape" and params["dimensions"] is not None:
        moved = Variable(tuple(inputs[0].shape[d] for d in params["dimensions"]), inputs[0].dtype)
        eqns.append(Equation("transpose", {"permutation": params["dimensions"]}, inputs, [moved]))
        eqns.append(Equation("reshape", {}, [moved], eqn.outputs))
    elif name == "iota" and not eqn.output.is_empty:
        eqn.output.check()
        count = np.arange(eqn.output.shape[params["dimension"]]).astype(eqn.output.dtype)
        along = {"broadcast_dimensions": (params["dimension"],)}
        known = Variable(count.shape, count.dtype, count)
        eqns.append(Equation("broadcast_in_dim", along, [known], eqn.outputs))
    elif name == "optimization_barrier":
        return [
            _append_rounding(x, eqn, eqns) if is_inexact(x) and not x.is_empty else x
            for x in inputs
        ]
    else:
        eqns.append(eqn)
    return eqn.outputs


def _append_rounding(x: Variable, origin: Equation, eqns: list[Equation]) -> Variable:
    """Returns `x` rounded to its type, as if it had been stored."""
    rounded = Variable(x.shape, x.dtype)
    if x.dtype in HALVES:
        eqns.append(Equation("round_to_type", {}, [x], [rounded], origin.calls))
    else:
        eqns.append(
            Equation(marker_p.name, {"marker": Marker.ROUNDED}, [x], [rounded], origin.calls)
        )
    return rounded
