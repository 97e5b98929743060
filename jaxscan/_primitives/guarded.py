"""A primitive that evaluates a fast function, and a safe one if a result is not finite.

The two are equal but for rounding wherever the fast one's results are finite. Elsewhere only the
safe one is right: a masked matrix product, for example, turns 0 * NaN into NaN. Each transform
applies to both functions and binds the primitive again. So tangents and cotangents are checked
too, and one `cond` serves all the rows of a `vmap`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxpr_as_fun, no_effects
from jax.interpreters import ad

from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._jax_compat import AxisData
from jaxscan._primitives.base import Primitive, run_compiled, zero_tangent
from jaxscan._sharding.varying import vary_alike

# Maps the list of operands to the list of results, which are all floats.
Function = Callable[[Sequence[Array]], list[Array]]

_guarded_p = Primitive("jaxscan_guarded")


@dataclasses.dataclass(frozen=True)
class _Guard:
    """The functions of one equation. A transform of one runs only when it is called."""

    cached: Function  # Equals `fast`, but may read residuals in order to skip work.
    fast: Function
    safe: Function
    is_unused: Callable[[Any], bool]

    def transform(self, rule: Callable[[Function, Sequence[Array]], list[Array]]) -> _Guard:
        cached, fast, safe = (
            functools.partial(rule, x) for x in (self.cached, self.fast, self.safe)
        )
        return _Guard(cached, fast, safe, self.is_unused)

    def __repr__(self) -> str:
        return "Guard"


def call_guarded(
    fast: Callable[[Any], Any],
    safe: Callable[[Any], Any],
    argument: Any,
    is_unused: Callable[[Any], bool],
) -> Any:
    """Returns `fast(argument)` if that is finite, and otherwise `safe(argument)`.

    Both functions map a pytree to a pytree, and must not close over a traced array. `is_unused`
    says of a back end whether XLA will drop the call there, so that `safe` need not be lowered.
    """
    leaves, tree = jax.tree.flatten(argument)
    # In shard_map, devices may take different branches, so a branch must contain no collective.
    operands = list(vary_alike(dict(enumerate(leaves))).values())
    fast_jaxpr, shapes = jax.make_jaxpr(fast, return_shape=True)(jax.tree.unflatten(tree, operands))
    safe_jaxpr = jax.make_jaxpr(safe)(jax.tree.unflatten(tree, operands))
    call_fast, call_safe = map(_as_function, (fast_jaxpr, safe_jaxpr))
    results = _bind(_Guard(call_fast, call_fast, call_safe, is_unused), operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _as_function(jaxpr: Jaxpr) -> Function:
    return lambda operands: jaxpr_as_fun(jaxpr)(*operands)


def _bind(guard: _Guard, operands: Sequence[Array]) -> list[Array]:
    """What `guard.cached` closes over becomes residuals: operands that have no derivative."""
    jaxpr = jax.make_jaxpr(guard.cached)(list(operands))
    residuals = [lax.stop_gradient(x) for x in jaxpr.consts]
    count = len(residuals)
    body = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    guard = dataclasses.replace(
        guard.transform(lambda function, values: function(values[count:])),
        cached=_as_function(body),
    )
    return _guarded_p.bind(*residuals, *operands, guard=guard, avals=tuple(jaxpr.out_avals))


def _fix_operands(function: Function, operands: Sequence[Any], indices: Sequence[int]) -> Function:
    """Returns `function` as a function of the operands at `indices` alone."""

    def call(chosen: Sequence[Array]) -> list[Array]:
        return function(
            list((dict(enumerate(operands)) | dict(zip(indices, chosen, strict=True))).values())
        )

    return call


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, guard: _Guard, **params: Any
) -> tuple[list[Array], list[Any]]:
    """The results and their tangents are guarded separately, and share one forward pass."""
    active = [i for i, dx in enumerate(tangents) if not isinstance(dx, ad.Zero) and is_inexact(dx)]
    if not active:
        results = _guarded_p.bind(*primals, guard=guard, **params)
        return results, list(map(zero_tangent, results))
    count = len(primals)

    def linearize(function: Function, operands: Sequence[Array]) -> tuple[list[Array], Function]:
        return jax.linearize(
            _fix_operands(function, operands, active), [operands[i] for i in active]
        )

    def compute_tangents(function: Function, operands: Sequence[Array]) -> list[Array]:
        return linearize(function, operands[:count])[1](list(operands[count:]))

    values, linear = linearize(guard.fast, [lax.stop_gradient(x) for x in primals])
    derivative = dataclasses.replace(
        guard.transform(compute_tangents), cached=lambda operands: linear(list(operands[count:]))
    )
    return (
        _bind(dataclasses.replace(guard, cached=lambda _: values), primals),
        _bind(derivative, [*primals, *(tangents[i] for i in active)]),
    )


def _transpose(
    cotangents: Sequence[Any], *operands: Any, guard: _Guard, **_: Any
) -> list[Array | None]:
    avals = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(operands) if i not in avals}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    if not given:
        return [None] * len(operands)
    count, known_indices, given_indices = len(operands), list(known), list(given)

    def transpose(function: Function, values: Sequence[Array]) -> list[Array]:
        fixed = dict(zip(known_indices, values, strict=False))
        linear = _fix_operands(function, [fixed.get(i) for i in range(count)], list(avals))

        def select_results(chosen: Sequence[Array]) -> list[Array]:
            results = linear(chosen)
            return [results[i] for i in given_indices]

        pullback = jax.linear_transpose(select_results, list(avals.values()))
        return pullback(list(values[len(known_indices) :]))[0]

    transposed = _bind(guard.transform(transpose), [*known.values(), *given.values()])
    return list(map(dict(zip(avals, transposed, strict=True)).get, range(count)))


def _batch(
    axis_data: AxisData, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = _guarded_p.bind(*operands, **params)
        return results, [None] * len(results)
    in_axes, spmd_name = list(dims), axis_data.spmd_name

    def map_rows(function: Function, values: Sequence[Array]) -> list[Array]:
        return jax.vmap(function, (in_axes,), spmd_axis_name=spmd_name)(list(values))

    results = _bind(params["guard"].transform(map_rows), operands)
    return results, [0] * len(results)


def _lower(backend: Any, *operands: Array, guard: _Guard, **_: Any) -> list[Array]:
    results = guard.cached(operands)
    if guard.is_unused(backend):
        return results
    is_finite = functools.reduce(jnp.logical_and, [jnp.isfinite(x).all() for x in results])
    return lax.cond(is_finite, lambda: results, lambda: guard.safe(operands))


def _evaluate_eagerly(*operands: Array, **params: Any) -> list[Array]:
    compiled = jax.jit(functools.partial(_guarded_p.bind, **params))
    return run_compiled("layer", lambda: compiled(*operands))


_guarded_p.def_evaluation(
    abstract=lambda *_, guard, avals: (avals, no_effects),
    eager=_evaluate_eagerly,
    lowered=_lower,
    plain=lambda *operands, guard, **_: guard.safe(operands),
)
_guarded_p.def_transforms(jvp=_jvp, transpose=_transpose, batch=_batch)
