"""Everything that differs between the supported versions of JAX, or has no public name in it.

A new release of JAX should need changes here, and to the compiler's rules, and nowhere else.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import checkify, core, distributed
from jax._src.interpreters import batching, partial_eval
from jax._src.lax import lax as lax_internal
from jax.extend.core import Jaxpr, JaxprEqn, Var

AxisData = batching.AxisData  # It describes the axis of a `vmap` to a batching rule.
# With this as its `out_axes`, `vmap` moves no axis, and also returns where each result has it.
INFER_AXES: Any = batching.infer
flatten_axes = jax.api_util.flatten_axes  # It turns `in_axes` into an axis for each leaf.
# JAX's own functions. A program may later assign jaxscan's to their names in `jax.lax`.
lax_scan, lax_associative_scan = jax.lax.scan, jax.lax.associative_scan
# These modules of JAX call its scans through their public names.
USERS_OF_SCANS = ("jax._src.numpy", "jax._src.random", "jax._src.scipy", "jax.experimental.sparse")
# These interpret a jaxpr themselves, and know none of jaxscan's primitives.
INTERPRETERS = ("jax._src.pallas", "jax._src.checkify", "jax.experimental.sparse")


def setting(name: str) -> Any:
    """Returns an option's value in this thread, or None if this JAX no longer has it."""
    return getattr(jax.config, name, None)


def uses_shardy() -> bool:
    return setting("jax_use_shardy_partitioner") is not False


def is_tracing() -> bool:
    """Whether operations on concrete arrays are being staged, as they are under `jit`."""
    return isinstance(jax.device_put(0), jax.core.Tracer)


def mapped_axes(x: Any) -> list[tuple[int, int]]:
    """Lists the place and size of each axis that `vmap` hides. It cannot see through a `jit`."""
    if isinstance(x, batching.BatchTracer):
        dim: Any = x.batch_dim
        return mapped_axes(x.val) + ([] if dim is None else [(dim, x.val.shape[dim])])
    is_differentiated = isinstance(x, jax.core.Tracer) and hasattr(type(x), "primal")
    return mapped_axes(x.primal) if is_differentiated else []


def get_constants(jaxpr: Jaxpr) -> dict[Var, Any]:
    """Maps each of `jaxpr.constvars` to its value."""
    return dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))


def has_effects(jaxpr: Jaxpr) -> bool:
    """Whether it has a side effect. JAX also counts the use of a named axis as an effect."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects)


def is_impure(jaxpr: Jaxpr) -> bool:
    """Whether it has a side effect, or names an axis of `vmap`."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return has_effects(jaxpr) or any(effect.name not in manual for effect in jaxpr.effects)


def is_named_axis(axis_data: AxisData) -> bool:
    """Whether this `vmap` was given an `axis_name`."""
    return axis_data.name is not core.no_axis_name


def convert_like(x: jax.Array, aval: jax.core.ShapedArray) -> jax.Array:
    """Converts `x` to the dtype of `aval`, and makes it weakly typed only if `aval` is."""
    return lax_internal._convert_element_type(x, aval.dtype, aval.weak_type)


def register_checkify_rule(
    primitive: core.Primitive,
    plain: Callable[..., Sequence[Any]],
    get_name: Callable[..., str] | None,
) -> None:
    """Makes `checkify` apply its automatic checks to `primitive`.

    With `get_name`, the results are checked for NaN, like those of a JAX primitive of that name.
    Without it, `plain` replaces the primitive, and each of its operations is checked.
    """

    def rule(context: Any, error: Any, enabled: Any, *operands: Any, **params: Any) -> Any:
        if enabled <= checkify.user_checks:  # `checkify.check` is an effect, so none is inside.
            return error, primitive.bind(*operands, **params)
        if get_name is not None:
            results = primitive.bind(*operands, **params)
            named = types.SimpleNamespace(name=get_name(**params), multiple_results=True)
            return checkify.check_nans(named, context, error, enabled, results), results
        jaxpr = jax.make_jaxpr(functools.partial(plain, **params))(*operands)
        return checkify.checkify_jaxpr(context, jaxpr, enabled, error, *operands)

    checkify.error_checks[primitive] = rule


def high_level_definition(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
    """For a high-level primitive, returns the function that JAX lowers it through."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    return functools.partial(eqn.primitive.to_lojax, **eqn.params)


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns the numbers of constants and of carries in an equation of `lax.scan`."""
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def is_ldexp(eqn: JaxprEqn) -> bool:
    return type(eqn.params.get("_prim")).__name__ == "Ldexp"


def dce_rule(prune: Callable[[list[bool], JaxprEqn], Any]) -> Callable[..., Any]:
    """Adapts a rule that drops unused results. JAX 0.12 passes it one more argument."""

    def rule(used: list[bool], *rest: Any) -> Any:
        return prune(used, rest[-1]) if any(used) else ([False] * len(rest[-1].invars), None)

    return rule


def register_checkpoint_rule(primitive: core.Primitive, jaxpr_parameter: str | None) -> None:
    """Tells `jax.checkpoint` which results of `primitive` depend on tangents, and what to save.

    With `jaxpr_parameter`, the policy applies to each equation of the jaxpr in that parameter.
    Without it, the policy applies to the primitive as a whole.
    """
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = (
        functools.partial(
            partial_eval.call_partial_eval_custom_rule, jaxpr_parameter, lambda *args: args[-2:]
        )
        if jaxpr_parameter
        else _split_for_checkpoint
    )


def _split_for_checkpoint(
    policy: Callable[..., Any], unknown: Sequence[bool], instantiated: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Is JAX's default rule, except that a result which no unknown operand affects is known."""
    avals, count = [x.aval for x in eqn.invars], len(eqn.outvars)
    pairs = zip(eqn.invars, instantiated, strict=True)
    residuals = [x for x, is_instantiated in pairs if isinstance(x, Var) and not is_instantiated]
    if not any(unknown):
        decision = partial_eval.ensure_enum(policy(eqn.primitive, *avals, **eqn.params))
        if isinstance(decision, partial_eval.RecomputeType):
            return eqn, eqn, [False] * count, [True] * count, residuals
        return eqn, None, [False] * count, [False] * count, []

    with eqn.ctx.manager:
        whole = jax.make_jaxpr(functools.partial(eqn.primitive.bind, **eqn.params))(*avals)
        known, _, unknown_results, _ = partial_eval.partial_eval_jaxpr_nounits(
            whole, unknown, False
        )
        if all(unknown_results):
            return None, eqn, unknown_results, [True] * count, residuals
        invars = [x for x, flag in zip(eqn.invars, unknown, strict=True) if not flag]
        outvars = [x for x, flag in zip(eqn.outvars, unknown_results, strict=True) if not flag]
        compute_known = jax.jit(lambda *xs: core.jaxpr_as_fun(known)(*xs)[: len(outvars)])
        (call,) = jax.make_jaxpr(compute_known)(*known.in_avals).eqns
    known_eqn = call.replace(invars=invars, outvars=outvars)
    return known_eqn, eqn, unknown_results, [True] * count, residuals


def key_value_store() -> Any:
    """Returns the client of the store that the processes of a `jax.distributed` job share."""
    return distributed.global_state.client
