"""The transforms of a region. Each transforms its jaxpr, and binds the result as a region again."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Var, set_current_trace
from jax.interpreters import ad, partial_eval

from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.interpreter import (
    Values,
    equations_between,
    evaluate,
    read,
    run_equation,
    variables,
)
from jaxscan._fusion.equations import is_cheap, view
from jaxscan._fusion.regions import call_region, region_p, trace
from jaxscan._jax_compat import INFER_AXES, AxisData, has_effects
from jaxscan._primitives.base import pruned


def _subregion(jaxpr: Jaxpr, given: Values, wanted: Sequence[Any]) -> list[Any]:
    """Binds a region that works out some of the jaxpr's variables from others."""

    def part() -> list[Any]:
        values = dict(given)
        for eqn in equations_between(jaxpr, wanted, given):
            run_equation(eqn, values)
        return [read(values, x) for x in wanted]

    return call_region(part) if wanted else []


def _dependents(jaxpr: Jaxpr, start: set[Var]) -> set[Var]:
    """Returns the variables that depend on `start`."""
    found = set(start)
    for eqn in jaxpr.eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def _residuals(jaxpr: Jaxpr, late: set[Var], wanted: Sequence[Any]) -> list[Var]:
    """Chooses what to keep of the early work, so that the late work repeats only what is cheap.

    Worked out again, x may round otherwise, and max(x) - x is then no longer 0 anywhere. So where a
    repeated value meets a kept one that was made from it, the result is kept too.
    """
    kept: set[Var] = set()
    # Each variable has three sets of equations, as bits: those that it comes from, those that are
    # repeated for it, and those that the kept values which it reads came from.
    sets: dict[Var, tuple[int, int, int]] = {}
    for i, eqn in enumerate(jaxpr.eqns):
        if not late.isdisjoint(eqn.outvars):
            continue
        given = [(0, 0, 0), *(sets[x] for x in variables(eqn.invars) if x in sets)]
        ancestors, repeated, behind = (
            functools.reduce(operator.or_, masks) for masks in zip(*given, strict=True)
        )
        ancestors |= 1 << i
        if repeated & behind or not is_cheap(eqn):
            kept.update(eqn.outvars)
            repeated, behind = 0, ancestors
        elif view(eqn) is None and any(is_inexact(x.aval) for x in eqn.outvars):
            repeated |= 1 << i
        sets |= dict.fromkeys(eqn.outvars, (ancestors, repeated, behind))
    used = (x for eqn in equations_between(jaxpr, wanted, kept) for x in variables(eqn.invars))
    return list(dict.fromkeys(x for x in (*used, *variables(wanted)) if x in kept))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Jaxpr
) -> tuple[list[Array], list[Any]]:
    """One region has the results, and another, which is linear in the tangents, has theirs."""
    varied = [i for i, dx in enumerate(tangents) if not isinstance(dx, ad.Zero) and is_inexact(dx)]
    inexact = [is_inexact(x.aval) for x in jaxpr.outvars]

    def both(*given: Array, linearises: bool = True) -> tuple[list[Array], list[Array]]:
        def function(*chosen: Array) -> tuple[list[Array], list[Array]]:
            changed = dict(zip(varied, chosen, strict=True))
            results = evaluate(jaxpr, [changed.get(i, given[i]) for i in range(len(primals))])
            return list(itertools.compress(results, inexact)), results

        point, direction = tuple(given[i] for i in varied), given[len(primals) :]
        if not linearises:
            _, changes, results = jax.jvp(function, point, direction, has_aux=True)
            return results, changes
        _, linear, results = jax.linearize(function, *point, has_aux=True)
        return results, linear(*direction)

    def paired(results: list[Array], changes: dict[int, Array]) -> tuple[list[Array], list[Any]]:
        zeros = (ad.Zero(x.aval.to_tangent_aval()) for x in jaxpr.outvars)
        return results, [changes.get(i, zero) for i, zero in enumerate(zeros)]

    given = [*primals, *(tangents[i] for i in varied)]
    places = list(itertools.compress(itertools.count(), inexact))
    try:
        whole, constants, _ = trace(both, given)
    except ValueError:  # A rule of the user's mixes results and tangents, as forward mode allows.
        whole = None
    if whole is None or has_effects(whole):
        results, changes = both(*given, linearises=False)
        return paired(results, dict(zip(places, changes, strict=True)))

    values = dict(zip(whole.invars, [*constants, *given], strict=True))
    late = _dependents(whole, set(whole.invars[len(constants) + len(primals) :]))
    results, derived = whole.outvars[: len(inexact)], whole.outvars[len(inexact) :]
    nonzero = {
        i: x for i, x in zip(places, derived, strict=True) if late.intersection(variables([x]))
    }
    residuals = _residuals(whole, late, list(nonzero.values()))
    early = {x: value for x, value in values.items() if x not in late}
    made = _subregion(whole, early, [*results, *residuals])
    values.update(zip(residuals, made[len(results) :], strict=True))
    linear = _subregion(whole, values, list(nonzero.values()))
    return paired(made[: len(results)], dict(zip(nonzero, linear, strict=True)))


def _partial_eval(stage: Any, *tracers: Any, jaxpr: Jaxpr) -> list[Any]:
    """Splits a region that has both known and unknown results, as in a user's own JVP rule."""
    values = {
        x: tracer.pval.get_known()
        for x, tracer in zip(jaxpr.invars, tracers, strict=True)
        if tracer.pval.is_known()
    }
    late = _dependents(jaxpr, set(jaxpr.invars) - values.keys())
    is_late = [bool(late.intersection(variables([x]))) for x in jaxpr.outvars]
    if all(is_late) or not late:
        return region_p.stage(stage, tracers, jaxpr=jaxpr)
    wanted = list(itertools.compress(jaxpr.outvars, is_late))
    early = [x for x, flag in zip(jaxpr.outvars, is_late, strict=True) if not flag]
    residuals = _residuals(jaxpr, late, wanted)
    made = _subregion(jaxpr, values, [*early, *residuals])
    values = dict(zip([*jaxpr.invars, *residuals], [*tracers, *made[len(early) :]], strict=True))
    with set_current_trace(stage):
        staged, known = iter(_subregion(jaxpr, values, wanted)), iter(made)
    return [next(staged if flag else known) for flag in is_late]


def _transpose(cts: Sequence[Any], *operands: Any, jaxpr: Jaxpr) -> list[Any]:
    linear = {i: jaxpr.invars[i].aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    given = {i: ct for i, ct in enumerate(cts) if not isinstance(ct, ad.Zero)}

    def function(chosen: dict[int, Array]) -> dict[int, Array]:
        results = evaluate(jaxpr, [chosen.get(i, x) for i, x in enumerate(operands)])
        return {i: results[i] for i in given}

    results = call_region(lambda: jax.linear_transpose(function, linear)(given)[0]) if given else {}
    return [results.get(i) for i in range(len(operands))]


@jax.tree_util.register_static
class _ResultAxes(tuple[int | None, ...]):
    """It can be returned from a traced function, as part of the results' tree."""


def _batch(
    axis_data: AxisData, operands: Sequence[Array], dims: Sequence[int | None], *, jaxpr: Jaxpr
) -> tuple[list[Array], list[int | None]]:
    """The results stay where batching leaves them, and one that is not batched stays so."""
    mapped = jax.vmap(
        lambda *row: evaluate(jaxpr, row),
        tuple(dims),
        out_axes=INFER_AXES,
        axis_name=axis_data.name,
        axis_size=axis_data.size,
        spmd_axis_name=axis_data.spmd_name,
    )

    def region() -> tuple[list[Array], _ResultAxes]:
        results, axes = mapped(*operands)
        return results, _ResultAxes(axes)

    results, axes = call_region(region)
    return results, list(axes)


def _prune(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    jaxpr, kept = partial_eval.dce_jaxpr(eqn.params["jaxpr"], used)
    return kept, pruned(eqn, kept, used, jaxpr=jaxpr).replace(effects=jaxpr.effects)


region_p.def_transforms(jvp=_jvp, transpose=_transpose, batch=_batch)
region_p.def_splitting(partial=_partial_eval, prune=_prune, jaxpr_parameter="jaxpr")
