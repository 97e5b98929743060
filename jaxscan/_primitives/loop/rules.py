"""The loop primitive's rules for JAX's transforms."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, batching

from jaxscan._compiler.memo import memoised
from jaxscan._compiler.tensor.step import Loop, Name, Step, unstacked
from jaxscan._jax_compat import AxisData, is_named_axis
from jaxscan._primitives.base import pruned, zero_tangent, zeros
from jaxscan._primitives.loop import derivatives, lowering
from jaxscan._primitives.loop.core import Arrays, bind, loop_p
from jaxscan._primitives.loop.selection import affected_by, needed_for, output_of, select
from jaxscan._runtime import notes


def _by_name(names: Sequence[Name], values: Sequence[Any], but: Any = ()) -> dict[Name, Any]:
    """Leaves out the values whose type is `but`."""
    return {name: x for name, x in zip(names, values, strict=True) if not isinstance(x, but)}


def _unfused(loop: Loop, operands: Arrays) -> Callable[[Arrays], Arrays]:
    """Returns a backward loop as a function of some of its operands, for JAX to transform."""
    return lambda chosen: derivatives.as_forward_loops(loop, operands | chosen, bind)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, loop: Loop) -> tuple[Any, Any]:
    """Binds the values and the tangents apart, so that the values are known before the tangents."""
    operands = _by_name(loop.operands, primals)
    given = _by_name(loop.operands, tangents, but=ad.Zero)
    given = {name: x for name, x in given.items() if name[0] != "saved"}
    if not given:
        results, changes = bind(loop, operands, loop.results), {}
    elif loop.is_backward:
        point = {name: operands[name] for name in given}
        results, changes = jax.jvp(_unfused(loop, operands), (point,), (given,))
    elif derivatives.has_effects_in_derivatives(loop.step, frozenset(given)):
        results, changes = _jvp_in_plain_jax(loop, operands, given)
    else:
        both, _, tangent_of = derivatives.dual(loop, frozenset(given))
        wanted = {tangent_of[name]: name for name in loop.results if name in tangent_of}
        needed = needed_for(both.step, wanted)
        carries = tuple(i for i in range(loop.step.carries) if ("initial", i) in needed)
        unsaved = [i for i in carries if ("saved", i) not in operands]
        results = bind(both, operands, {*loop.results, *(("kept", i) for i in unsaved)})
        operands |= {("saved", i): results["kept", i] for i in unsaved}
        for name in tangent_of.keys() & operands.keys():
            aval = jax.typeof(operands[name]).to_tangent_aval()
            operands[tangent_of[name]] = given[name] if name in given else zeros(aval)
        made = bind(both.replace(saved=carries), operands, wanted)
        changes = {wanted[name]: x for name, x in made.items()}
    values = [results[name] for name in loop.results]
    return values, [changes[x] if x in changes else zero_tangent(results[x]) for x in loop.results]


def _jvp_in_plain_jax(loop: Loop, operands: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
    """A kernel would drop a side effect, and a loop that is computed again would repeat it."""

    def plain(chosen: Arrays) -> Arrays:
        cause = "a derivative in the step has a side effect, or names an axis of vmap."
        run = functools.partial(lowering.scan, loop, operands | chosen, loop.results)
        return notes.fall_back(run, loop.title, cause)

    return jax.jvp(plain, ({name: operands[name] for name in given},), (given,))


def _transpose(cts: Sequence[Any], *values: Any, loop: Loop) -> list[Any]:
    operands = _by_name(loop.operands, values, but=ad.UndefinedPrimal)
    linear = {
        name: x.aval
        for name, x in zip(loop.operands, values, strict=True)
        if name not in operands and name[0] != "saved"
    }
    reached = affected_by(loop.step, linear)
    given = {x: ct for x, ct in _by_name(loop.results, cts, but=ad.Zero).items() if x in reached}
    if not given:
        found: Arrays = {}
    elif loop.is_backward:
        unfused = _unfused(loop, operands)
        pullback = jax.linear_transpose(lambda xs: {x: unfused(xs)[x] for x in given}, linear)
        (found,) = pullback(given)
    else:
        found = _backward(loop, operands, linear, given)
    return [found.get(name) for name in loop.operands]


def _backward(
    loop: Loop, operands: Arrays, linear: dict[Name, ShapedArray], given: Arrays
) -> Arrays:
    backward, same, cotangent_of = derivatives.transposed(loop, frozenset(linear), tuple(given))
    wanted = {cotangent_of[name]: name for name in linear if name in cotangent_of}
    needed = needed_for(backward.step, wanted)
    arrays = {new: operands[name] for name, new in same.items()}
    arrays |= {cotangent_of[name]: x for name, x in given.items() if name in cotangent_of}
    avals = _by_name(backward.step.arguments, backward.step.jaxpr.in_avals)
    arrays |= {x: zeros(avals[x]) for x in avals if x in needed and x not in arrays}

    replayed = {
        name[1]: new[1] for name, new in same.items() if new in needed and new[0] == "initial"
    }
    # A loop that is linear as the user wrote it has had no JVP to make its checkpoints.
    kept = bind(loop, operands, [("kept", i) for i in replayed if ("saved", i) not in operands])
    for old, new in replayed.items():
        arrays["saved", new] = kept.get(("kept", old), operands.get(("saved", old)))  # type: ignore[assignment]
    results = bind(backward, arrays, wanted)
    return {name: results[new] for new, name in wanted.items()}


def _partial_eval(trace: Any, *tracers: Any, loop: Loop) -> list[Any]:
    """A result that no unknown reaches is known, so that a later loop can be linear in the rest."""
    operands = _by_name(loop.operands, tracers)
    known = {name: x.pval.get_known() for name, x in operands.items() if x.pval.is_known()}
    reached = affected_by(loop.step, operands.keys() - known.keys())
    early = [name for name in loop.results if output_of(name) not in reached]
    if not early or not known.keys() >= set(select(loop, early).operands):
        return loop_p.stage(trace, tracers, loop=loop)
    results = bind(loop, known, early)
    if late := [name for name in loop.results if name not in early]:
        rest = select(loop, late)
        staged = loop_p.stage(trace, [operands[name] for name in rest.operands], loop=rest.loop)
        results |= _by_name(rest.results, staged)
    return [results[name] for name in loop.results]


def _prune(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn]:
    loop = eqn.params["loop"]
    part = select(loop, list(itertools.compress(loop.results, used)))
    needed = [name in part.operands for name in loop.operands]
    smaller = pruned(eqn, needed, used, loop=part.loop)
    return needed, smaller.replace(effects=part.loop.step.jaxpr.effects)


def _batch(
    axis_data: AxisData, values: Sequence[Array], dims: Sequence[int | None], *, loop: Loop
) -> tuple[list[Array], list[int | None]]:
    """Maps the step. No x is moved, and a y gets the new axis where the largest x has it."""
    step, operands = loop.step, _by_name(loop.operands, values)
    where: dict[Name, int] = _by_name(loop.operands, dims, but=type(None))
    # A custom derivative in the step may name the axis, even if no operand is mapped.
    if not (where or is_named_axis(axis_data)):
        return loop_p.bind(*values, loop=loop), [None] * len(loop.results)
    reached = affected_by(step, (("initial" if r == "saved" else r, i) for r, i in where))
    for i in (i for i in range(step.carries) if ("initial", i) in reached):
        place = where["final", i] = where.get(("initial", i), 0)
        where["kept", i] = place + 1
        for name, axis in ((("initial", i), place), (("saved", i), place + 1)):
            if name in operands:
                operands[name] = _moved(axis_data, operands[name], where.get(name), axis)
                where[name] = axis
    mapped_xs = [name for name in where if name[0] == "x"]
    lead = where[max(mapped_xs, key=lambda name: operands[name].size)] if mapped_xs else 0
    for name, aval in zip(step.outputs, step.jaxpr.out_avals, strict=True):
        if name[0] == "y" and name in reached:
            where[name] = min(lead, aval.ndim + 1)

    # In each array of steps, the new axis and that of the steps may each shift the other.
    within, axes = dict(where), {"x": list(loop.x_axes), "y": list(loop.y_axes)}
    for role, i in (name for name in where if name[0] in axes):
        within[role, i] -= where[role, i] > axes[role][i]
        axes[role][i] += where[role, i] <= axes[role][i]
    avals = {name: jax.typeof(x) for name, x in operands.items()}
    avals |= {("x", i): unstacked(avals["x", i], d) for i, d in enumerate(axes["x"])}
    mapped = _mapped_step(
        step,
        tuple(avals[name] for name in step.arguments),
        *(tuple(map(within.get, names)) for names in (step.arguments, step.outputs)),
        (axis_data.name, axis_data.size, axis_data.spmd_name),
    )
    batched = loop.replace(step=mapped, x_axes=tuple(axes["x"]), y_axes=tuple(axes["y"]))
    return loop_p.bind(*operands.values(), loop=batched), list(map(where.get, loop.results))


def _moved(axis_data: AxisData, x: Array, dim: int | None, axis: int) -> Array:
    if dim is None:
        x, dim = batching.bdim_at_front(x, None, axis_data.size, axis_data.explicit_mesh_axis), 0
    return jnp.moveaxis(x, dim, axis)


@memoised
def _mapped_step(step: Step, avals: Any, in_axes: Any, out_axes: Any, axis: Any) -> Step:
    name, size, spmd_name = axis
    mapped = jax.vmap(step, in_axes, list(out_axes), name, size, spmd_name)
    return Step.trace(mapped, step.split(avals), replayed=step.replayed)


loop_p.def_transforms(jvp=_jvp, transpose=_transpose, batch=_batch)
loop_p.def_splitting(partial=_partial_eval, prune=_prune)
