"""Lowers a region: a generated kernel for each root that gains by one, and XLA for the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval

from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.scalar.graph import F32, F64
from jaxscan._compiler.tensor.interpreter import Values, evaluate, read, run_equation, variables
from jaxscan._fusion import builtin as builtin_job
from jaxscan._fusion.absorb import Read, absorb
from jaxscan._fusion.plan import FusionPlan
from jaxscan._fusion.regions import inline_calls, region_p, trace
from jaxscan._jax_compat import high_level_definition
from jaxscan._operation import Engine
from jaxscan._operators.base import decomposing
from jaxscan._operators.sum import Sum
from jaxscan._primitives import builtin
from jaxscan._primitives.associative import job as associative_job
from jaxscan._primitives.base import SCOPES, scope_of
from jaxscan._primitives.builtin import builtin_p
from jaxscan._runtime import notes
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.toolchains import BuildFailure
from jaxscan._sharding import explicit
from jaxscan._sharding.builtin import scan_across_shards
from jaxscan._tuning.schedule import IllegalSchedule


def _expand(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
    """No derivative is taken any more, so what hides a kernel's work can be opened."""
    if function := high_level_definition(eqn):
        return lambda *operands: evaluate(jax.make_jaxpr(function)(*operands), operands, _expand)
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call", "jit"):
        body = eqn.params.get("call_jaxpr") or (inline_calls(eqn) and eqn.params["jaxpr"])
        return body and (lambda *operands: evaluate(body, operands, _expand))
    if eqn.primitive is not builtin_p:
        return None
    scan, names = eqn.params["operation"], eqn.params["names"]
    engine: Engine = functools.partial(scan_across_shards, builtin.run)
    if not scan.has_kernel:
        engine = decomposing(engine)
    elif not scan.shards:
        return None
    return lambda *operands: list(engine(scan, dict(zip(names, operands, strict=True))).values())


def _take(values: Values, part: Read) -> Array:
    x = read(values, part.atom)
    is_whole = part.limits == list(part.atom.aval.shape) and not any(part.starts)
    return lax.reshape(x if is_whole else lax.slice(x, part.starts, part.limits), part.shape)


def _run_root(
    backend: Backend, plan: FusionPlan, root: int, eqn: JaxprEqn, values: Values
) -> Values:
    """Returns the values that its kernels store. Raises Unsupported or IllegalSchedule."""
    params = {name: value for name, value in eqn.params.items() if name not in SCOPES}
    make_job = (builtin_job if eqn.primitive is builtin_p else associative_job).make_job
    job, reads, results = absorb(plan, root, eqn, make_job([x.aval for x in eqn.invars], **params))
    operands = [*(read(values, x) for x in eqn.invars), *(_take(values, part) for part in reads)]
    outputs = job.run(backend, operands)
    return {x: job.conform(outputs.get(name), x.aval) for x, name in results.items()}


def _sum_on_kernel(backend: Backend, plan: FusionPlan, eqn: JaxprEqn) -> Callable[..., Any] | None:
    """The gradient of a broadcast operand is a sum of what a kernel stores.

    On the CPU, XLA can take longer over that than the kernel did.
    """
    if eqn.primitive.name != "reduce_sum" or backend.platform != "cpu":
        return None
    if backend.devices > 1:  # XLA may have sharded the axes, and would gather them for a kernel.
        return None
    (x,), (total,), axes = eqn.invars, eqn.outvars, eqn.params["axes"]
    if not (axes and plan.epilogues.keys() & variables([x]) and x.aval.dtype in (F32, F64)):
        return None
    reduction = Sum(
        reduces=True, axes=tuple(sorted(d - x.aval.ndim for d in axes)), accumulator=x.aval.dtype
    ).replace({"final": x.aval.dtype})
    return lambda x: [
        explicit.like(builtin.run(reduction, {"x": x})["final"].squeeze(axes), total.aval)
    ]


def _unfused(*operands: Array, jaxpr: Jaxpr) -> list[Array]:
    """`fuse` always compiles, so this runs eagerly only while JAX looks for the source of a NaN."""
    return evaluate(jaxpr, operands)


def _lowered(backend: Backend | str | None, *operands: Array, jaxpr: Jaxpr) -> list[Array]:
    if not isinstance(backend, Backend):
        return evaluate(jaxpr, operands)
    opened, inputs, _ = trace(functools.partial(evaluate, jaxpr, operands), expand=_expand)
    jaxpr, _ = partial_eval.dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=True)
    plan = FusionPlan(jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    # Every equation that can run does. XLA drops those that a kernel has made needless.
    for number, eqn in plan.order:
        if plan.is_profitable(number, eqn):
            try:
                with eqn.ctx.manager, scope_of(**eqn.params):
                    values |= _run_root(backend, plan, number, eqn, values)
                continue
            except (Unsupported, IllegalSchedule) as error:  # The call may still run unfused.
                if isinstance(error, BuildFailure) and eqn.primitive is builtin_p:
                    notes.warn_once(
                        f"jaxscan.fuse leaves the elementwise work to XLA, because {error}"
                    )
        is_made = any(x in values for x in eqn.outvars)
        if not is_made and all(x in values for x in variables(eqn.invars)):
            run_equation(eqn, values, _sum_on_kernel(backend, plan, eqn))
    return [read(values, x) for x in jaxpr.outvars]


region_p.def_evaluation(
    abstract=lambda *_, jaxpr: ([x.aval for x in jaxpr.outvars], jaxpr.effects),
    eager=_unfused,
    lowered=_lowered,
    plain=_unfused,
)
