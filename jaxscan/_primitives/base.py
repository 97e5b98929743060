"""The class of jaxscan's primitives, which registers their rules with JAX."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxscan import _jax_compat
from jaxscan._compiler.errors import SlowerThanXla, Unsupported
from jaxscan._compiler.tensor.decompositions import PLAIN_FORMS
from jaxscan._primitives.taylor import taylor_rule
from jaxscan._runtime import notes
from jaxscan._runtime.backends import BACKENDS, lookup_lowered

Rule = Callable[..., Any]
SCOPES = ("x64", "site")


class Primitive(core.Primitive):
    """Its equations have the parameters in `SCOPES` too, which its rules do not see.

    JAX differentiates, batches and lowers a traced call later, when a `jax.enable_x64` around the
    call may have ended. `jnp` would then narrow every 64-bit array in the rules. So each rule runs
    with 64-bit types if its equation was bound with them. Likewise it runs at the `site` of the
    patched call that the equation came from, if there is one.
    """

    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        return super().bind(*args, **params | _scopes(**params))

    def stage(self, trace: Any, tracers: Sequence[Any], **params: Any) -> list[Any]:
        """In a rule for partial evaluation, leaves the whole equation for later."""
        return trace.default_process_primitive(self, tracers, params | _scopes())

    def def_evaluation(
        self,
        *,
        abstract: Rule,
        eager: Rule,
        lowered: Rule,
        plain: Rule,
        get_name: Callable[..., str] | None = None,
    ) -> None:
        """`abstract` returns the results' types and the effects. `plain` uses no kernel.

        `lowered` is a JAX function of a back end, the operands and the parameters. In place of the
        back end it may get why that cannot be used, or None if no kernel is expected.

        `checkify` checks each operation of `plain`. For a primitive that contains no user code,
        `get_name` maps the parameters to a name, and only the results are checked, under that name.
        """

        def lower(platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
            def function(*operands: Array) -> Any:
                try:
                    return lowered(lookup_lowered(platform, ctx), *operands, **params)
                except Exception as error:
                    if notes.site.value is None:
                        raise
                    # The program never asked for a kernel, so no fault of ours may stop it.
                    return lowered(f"jaxscan failed with {error!r}.", *operands, **params)

            return mlir.lower_fun(function, multiple_results=True)(ctx, *values)

        self.def_effectful_abstract_eval(_scoped(abstract))
        self.def_impl(_scoped(eager))
        PLAIN_FORMS[self.name] = _scoped(plain)
        _jax_compat.register_checkify_rule(self, _scoped(plain), get_name)
        for platform in (None, *BACKENDS):
            mlir.register_lowering(self, _scoped(functools.partial(lower, platform)), platform)

    def def_transforms(self, *, jvp: Rule, transpose: Rule, batch: Rule) -> None:
        def transpose_and_convert(cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
            """Gives each cotangent the dtype and weak type of its operand, as JAX's rules do."""
            results = transpose(cotangents, *operands, **params)
            return [
                _jax_compat.convert_like(result, x.aval) if isinstance(result, Array) else result
                for result, x in zip(results, operands, strict=True)
            ]

        ad.primitive_jvps[self] = _scoped(jvp)
        ad.primitive_transposes[self] = _scoped(transpose_and_convert)
        batching.fancy_primitive_batchers[self] = _scoped(batch)
        jet.jet_rules[self] = _scoped(functools.partial(taylor_rule, self))

    def def_splitting(
        self, *, partial: Rule, prune: Rule, jaxpr_parameter: str | None = None
    ) -> None:
        """These let JAX work out some results before the others, and drop the unused ones.

        A checkpoint policy applies inside the jaxpr that `jaxpr_parameter` names, if there is one.
        """
        _jax_compat.register_checkpoint_rule(self, jaxpr_parameter)
        partial_eval.custom_partial_eval_rules[self] = _scoped(partial)
        partial_eval.dce_rules[self] = _jax_compat.dce_rule(prune)


def _scopes(x64: bool = False, site: notes.Site | None = None, **_: Any) -> dict[str, Any]:
    """Joins an equation's scopes to those that are in force."""
    x64, site = x64 or bool(_jax_compat.setting("jax_enable_x64")), site or notes.site.value
    return {"x64": x64} | ({"site": site} if site else {})


@contextlib.contextmanager
def scope_of(**params: Any) -> Iterator[None]:
    """Within it, things are as they were when an equation with these parameters was bound."""
    scopes = _scopes(**params)
    with jax.enable_x64(scopes["x64"]), notes.site(scopes.get("site")):
        yield


def _scoped(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def scoped(*args: Any, **params: Any) -> Any:
        with scope_of(**params):
            return rule(*args, **{name: x for name, x in params.items() if name not in SCOPES})

    return scoped


def check_pure(jaxpr: core.Jaxpr, subject: str, call: str) -> None:
    """Raises Unsupported for effects that JAX must see, and would not inside a primitive."""
    if _jax_compat.is_impure(jaxpr):
        raise Unsupported(
            f"the {subject} has a side effect, such as printing, or names an axis of vmap",
            f"Do that before or after the {call}",
        )


def has_impure_derivative(jaxpr: core.Jaxpr) -> bool:
    """Whether a custom derivative rule in `jaxpr` has a side effect, or names an axis of `vmap`."""
    if not _has_custom_derivative(jaxpr):
        return False

    def compute_vjp(*operands: Array) -> Any:
        results, pullback = jax.vjp(core.jaxpr_as_fun(jaxpr), *operands)
        return pullback([zeros(jax.typeof(x).to_tangent_aval()) for x in results])

    try:
        derivative = jax.make_jaxpr(compute_vjp)(*jaxpr.in_avals)
    except NameError:  # The rule names an axis that is bound only around the backward pass.
        return True
    except (NotImplementedError, TypeError, ValueError):  # Not every input has a reverse mode.
        return False
    return _jax_compat.is_impure(derivative)


def _has_custom_derivative(jaxpr: core.Jaxpr) -> bool:
    return any(
        eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        or any(map(_has_custom_derivative, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def fall_back[T](
    plain: Callable[[], T], title: str, error: Unsupported, subject: object = None
) -> T:
    """Is like `notes.fall_back`, but does not warn where XLA is faster than a kernel would be."""
    if isinstance(error, SlowerThanXla):
        return notes.attach(plain(), notes.Fallback(title, str(error)))
    return notes.fall_back(plain, title, str(error), subject)


def run_compiled(title: str, jitted: Callable[[], list[Array]]) -> list[Array]:
    """Evaluates a primitive outside any trace.

    With jit off, or when `debug_nans` finds a NaN, `jitted` would call the primitive again.
    """
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jitted()
    for kind, test in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        if _jax_compat.setting(f"jax_debug_{kind}s") and any(test(x).any() for x in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in jaxscan's {title}")
    return results


def pruned(
    eqn: core.JaxprEqn, needed: list[bool], used: list[bool], **params: Any
) -> core.JaxprEqn:
    """Returns an equation with only the needed operands and used results, and new parameters."""
    return eqn.replace(
        invars=list(itertools.compress(eqn.invars, needed)),
        outvars=list(itertools.compress(eqn.outvars, used)),
        params=eqn.params | params,
    )


def zeros(aval: ShapedArray) -> Array:
    """Unlike `jnp.zeros`, it keeps all of a type: its weakness, its sharding and how it varies."""
    return ad.instantiate_zeros(ad.Zero(aval))


def zero_tangent(x: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())
