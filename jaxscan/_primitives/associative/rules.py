"""The primitive's rules for differentiation, batching, and the pruning of unused results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, set_current_trace
from jax.interpreters import ad

from jaxscan._compiler.associative import adjoint
from jaxscan._compiler.associative.combine import Combine, affected_by
from jaxscan._compiler.associative.linearity import has_affine_vjp
from jaxscan._compiler.associative.program import Group, Name
from jaxscan._compiler.associative.scalars import suits_loops
from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.scalar.dtypes import HALVES, is_inexact
from jaxscan._jax_compat import AxisData, has_effects, is_named_axis
from jaxscan._primitives.associative.core import (
    AssociativeCall,
    GroupNames,
    Operands,
    associative_p,
    bind,
)
from jaxscan._primitives.associative.lowering import in_plain_jax
from jaxscan._primitives.base import has_impure_derivative, pruned, zero_tangent, zeros
from jaxscan._runtime import notes
from jaxscan._sharding import explicit

_IMPURE_DERIVATIVE = (
    "a `custom_jvp` or `custom_vjp` in the combine has a side effect, names an axis of vmap, or is "
    "not linear in its cotangent. Clip, average or print gradients outside the scan."
)


def _nonzero(group: Group) -> Group:
    return {name: x for name, x in group.items() if not isinstance(x, ad.Zero) and is_inexact(x)}


@memoised
def _has_impure_derivative(combine: Combine) -> bool:
    return has_impure_derivative(combine.jaxpr)


def _lacks_forward_mode(call: AssociativeCall, point: Group) -> bool:
    """Whether the derivative along these arrays goes through a VJP that cannot be transposed."""
    if point and _has_impure_derivative(call.combine):
        return True
    if not (point and call.combine.has_custom_vjp):
        return False
    try:
        linearised = adjoint.linearised(call.combine, point)
        return has_effects(linearised.jaxpr) or has_affine_vjp(call.combine)
    except (AssertionError, NotImplementedError, TypeError, ValueError):  # It varies by primitive.
        return True


def _jvp_in_plain_jax(
    primals: Sequence[Array], tangents: Sequence[Any], call: AssociativeCall, names: GroupNames
) -> tuple[list[Array], list[Any]]:
    """JAX then sees the `custom_vjp` itself, and so takes every order that it takes in `lax`."""
    varied = _nonzero(dict(enumerate(tangents)))  # type: ignore[arg-type]

    def function(chosen: Any) -> list[Array]:
        values = (dict(enumerate(primals)) | chosen).values()
        plain = functools.partial(in_plain_jax, *values, call=call, names=names)
        return notes.fall_back(plain, "associative_scan, derivative", _IMPURE_DERIVATIVE)

    return jax.jvp(function, ({i: primals[i] for i in varied},), (varied,))  # type: ignore[call-overload]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, call: AssociativeCall, names: GroupNames
) -> tuple[list[Array], list[Any]]:
    operands = Operands.of(names, primals)
    point, *directions, cotangent, _ = map(_nonzero, Operands.of(names, tangents).groups)
    if _lacks_forward_mode(call, point):
        return _jvp_in_plain_jax(primals, tangents, call, names)
    varied = call
    if operands.directions or operands.cotangent:
        results = bind(call, operands)
    else:
        # The backward pass reads the states. Those that it does not read are pruned later.
        # It works 16-bit ones out again, in float32.
        states = [("out", i) for i, x in enumerate(call.combine.leaves) if x.dtype not in HALVES]
        wanted = tuple(dict.fromkeys([*call.results, *states]))
        results = bind(call.replace(results=wanted), operands)
        operands = operands.replace(saved={name: results[name] for name in states})
        active = affected_by(call.combine, set(map(adjoint.source_of, point)))
        varied = call.replace(results=tuple(x for x in call.results if ("x", x[1]) in active))

    # By the product rule, there is a term for the point, for each direction and for the cotangent.
    given = operands.directions
    terms = [operands.replace(directions=[*given, point])] if point else []
    for i, change in enumerate(directions):
        if change:
            terms.append(operands.replace(directions=[*given[:i], change, *given[i + 1 :]]))
    if cotangent:
        terms.append(operands.replace(cotangent=cotangent))
    derived: Group = {}
    for term in terms:
        for name, x in bind(varied, term).items():
            derived[name] = derived[name] + x if name in derived else x
    return [results[name] for name in call.results], [
        derived[name] if name in derived else zero_tangent(results[name]) for name in call.results
    ]


def _partial_eval(stage: Any, *tracers: Any, call: AssociativeCall, names: GroupNames) -> list[Any]:
    """A leaf that no unknown reaches is known, so that a later scan can be linear in the others."""
    operands = Operands.of(names, tracers)
    unknown = {name for name, x in operands.point.items() if not x.pval.is_known()}
    late = affected_by(call.combine, set(map(adjoint.source_of, unknown)), np.generic)
    early = tuple(name for name in call.results if ("x", name[1]) not in late)
    if operands.directions or operands.cotangent or not unknown or not early:
        return associative_p.stage(stage, tracers, call=call, names=names)
    point = {
        name: zeros(x.aval) if name in unknown else x.pval.get_known()
        for name, x in operands.point.items()
    }
    results = bind(call.replace(results=early), Operands(point))
    with set_current_trace(stage):
        rest = tuple(name for name in call.results if name not in early)
        results |= bind(call.replace(results=rest), operands)
    return [results[name] for name in call.results]


def _transpose(
    cts: Sequence[Any], *values: Any, call: AssociativeCall, names: GroupNames
) -> list[Any]:
    operands = Operands.of(names, values)
    given = _nonzero(dict(zip(call.results, cts, strict=True)))
    unknown = [
        {name: x.aval for name, x in group.items() if ad.is_undefined_primal(x)}
        for group in operands.groups[:-1]
    ]
    (place, linear), *more = ((i, group) for i, group in enumerate(unknown) if group)
    if more or (place == 0 and (operands.directions or operands.cotangent)):
        raise TypeError(
            "associative_scan: it is not linear in the arrays being transposed. Use jax.vjp."
        )

    directions = [group for i, group in enumerate(operands.directions, 1) if i != place]
    cotangent = {} if place == len(unknown) - 1 else operands.cotangent
    if place == 0:
        # What is linear is its own derivative, anywhere.
        _check_linear(call, linear)
        operands = Operands(operands.point | {name: zeros(aval) for name, aval in linear.items()})
    other = operands.replace(directions=directions, cotangent=given)
    if operands.cotangent:
        other = operands.replace(directions=[*directions, given], cotangent=cotangent)

    transposed = call.replace(results=tuple(linear))
    results = bind(transposed, _without_unread(transposed, other)) if given else {}
    for name, x in results.items():
        shared = [d for d in range(call.batch) if linear[name].shape[d] != x.shape[d]]
        results[name] = explicit.like(x.sum(shared, keepdims=True) if shared else x, linear[name])
    return [
        results.get(name) if i == place else None for i, group in enumerate(names) for name in group
    ]


def _without_unread(call: AssociativeCall, operands: Operands) -> Operands:
    """Keeps only the states that the backward pass reads, so that no others need be stored."""
    read: set[Name] = set()
    if operands.cotangent and not operands.directions:
        present = frozenset([*operands.point, *((f"d_{r}", i) for r, i in operands.cotangent)])
        try:
            if call.schedule is None and suits_loops(call.combine):
                # Loops need only checkpoints, but can take those from results that are stored.
                floats = (name for name, x in operands.saved.items() if is_inexact(x))
                is_stored = all(name in operands.cotangent for name in floats)
                return operands if is_stored else operands.replace(saved={})
            programs = adjoint.backward(call.combine, present, call.results)
        except Unsupported:
            programs = []
        read = {port.name for program in programs for port in program.inputs}
    return operands.replace(saved={n: x for n, x in operands.saved.items() if ("y", n[1]) in read})


def _check_linear(call: AssociativeCall, names: Sequence[Name] | Group) -> None:
    """JAX raises, as for any function, unless the combine is linear in all that these reach."""
    combine = call.combine
    active = affected_by(combine, set(map(adjoint.source_of, names)))

    def transpose(*groups: list[Array]) -> Any:
        function, chosen = combine.restricted(active, *groups)
        return jax.linear_transpose(lambda *xs: function(*xs)[0], *chosen)(function(*chosen)[0])

    jax.make_jaxpr(transpose)(combine.closure, combine.leaves, combine.leaves)


def _batch(
    axis_data: AxisData,
    values: Sequence[Array],
    dims: Sequence[int | None],
    *,
    call: AssociativeCall,
    names: GroupNames,
) -> tuple[list[Array], list[int | None]]:
    if is_named_axis(axis_data) and _has_impure_derivative(call.combine):
        # A custom derivative may name this axis, so JAX must batch the combine itself.
        plain = functools.partial(in_plain_jax, call=call, names=names)
        mapped = jax.vmap(plain, tuple(dims), 0, axis_data.name, axis_data.size)
        results = notes.fall_back(lambda: mapped(*values), "associative_scan", _IMPURE_DERIVATIVE)
        return results, [0] * len(results)
    if all(dim is None for dim in dims):
        return associative_p.bind(*values, call=call, names=names), [None] * len(call.results)
    values = [
        jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(values, dims, strict=True)
    ]
    results = associative_p.bind(*values, call=call.replace(batch=call.batch + 1), names=names)
    return results, [0] * len(results)


def _prune(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    call = eqn.params["call"]
    call = call.replace(results=tuple(itertools.compress(call.results, used)))
    needed = [True] * len(eqn.invars)
    return needed, pruned(eqn, needed, used, call=call)


associative_p.def_transforms(jvp=_jvp, transpose=_transpose, batch=_batch)
associative_p.def_splitting(partial=_partial_eval, prune=_prune)
