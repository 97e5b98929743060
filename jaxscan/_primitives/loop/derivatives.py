"""Makes the loops that compute a loop's tangents and cotangents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaxscan._compiler.memo import memoised
from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.interpreter import has_custom_vjp
from jaxscan._compiler.tensor.markers import mark_cotangent
from jaxscan._compiler.tensor.step import Loop, Name, Step
from jaxscan._jax_compat import is_impure
from jaxscan._primitives.loop.core import Arrays
from jaxscan._primitives.loop.selection import affected_by, needed_for, restricted


class Derived(NamedTuple):
    """A loop that is made from another. Its arrays are some of the other's, and derivatives."""

    loop: Loop
    # Each maps a name in the other loop to the name here: of the same array, and of its derivative.
    same: dict[Name, Name]
    derivatives: dict[Name, Name]


def _numbers(names: Sequence[Name], role: str) -> list[int]:
    return [i for kind, i in names if kind == role]


def _named(role: str, names: Sequence[Name], first: int = 0) -> dict[Name, Name]:
    return {name: (role, i) for i, name in enumerate(names, first)}


def _of(role: str, names: Sequence[Name]) -> list[Name]:
    return [name for name in names if name[0] == role]


def dual(loop: Loop, active: frozenset[Name]) -> Derived:
    """Returns the loop of values with their tangents, of which only `active` operands have any.

    The values keep their names. A tangent that is always zero is left out.
    """
    step, tangents = _dual_step(loop.step, active)
    x_axes = (loop.x_axes[i] for i in _numbers(list(tangents), "x"))
    y_axes = (
        loop.y_axes[i] if role == "y" else 0 for role, i in tangents if tangents[role, i][0] == "y"
    )
    both = loop.replace(step=step, x_axes=(*loop.x_axes, *x_axes), y_axes=(*loop.y_axes, *y_axes))
    varied = affected_by(step, (tangents[name] for name in active))
    return Derived(
        both.replace(saved=()), {}, {x: dx for x, dx in tangents.items() if dx in varied}
    )


@memoised
def _dual_step(step: Step, active: frozenset[Name]) -> tuple[Step, dict[Name, Name]]:
    """If a carry that is not active gets a tangent, it becomes active, and the step is traced anew.

    To find that out, such a carry's tangent is returned among the ys.
    """
    avals = dict(zip(step.arguments, step.jaxpr.in_avals, strict=True))
    varied = [name for name in step.arguments if name in active]
    outputs = [
        x for x, aval in zip(step.outputs, step.jaxpr.out_avals, strict=True) if is_inexact(aval)
    ]
    carried = [("final", i) for i in _numbers(varied, "initial")]
    others = [name for name in outputs if name not in carried]
    groups = dict(zip(("parameter", "initial", "x"), step.split(step.arguments), strict=True))
    tangents = _named("final", carried, step.carries) | _named(
        "y", others, len(step.outputs) - step.carries
    )
    for role, names in groups.items():
        tangents |= _named(role, _of(role, varied), len(names))
    order = [
        x for role, names in groups.items() for x in (*names, *map(tangents.get, _of(role, varied)))
    ]

    def both(*arguments: Array) -> list[Array]:
        given = dict(zip(order, arguments, strict=True))

        def varying(*chosen: Array) -> tuple[list[Array], list[Array]]:
            arrays = given | dict(zip(varied, chosen, strict=True))
            results = dict(zip(step.outputs, step(*map(arrays.get, step.arguments)), strict=True))
            return [results[name] for name in carried + others], list(results.values())

        primals, directions = [given[x] for x in varied], [given[tangents[x]] for x in varied]
        _, changes, values = jax.jvp(varying, primals, directions, has_aux=True)
        carries, ys = values[: step.carries], values[step.carries :]
        return [*carries, *changes[: len(carried)], *ys, *changes[len(carried) :]]

    doubled = [
        [*map(avals.get, names), *(avals[x].to_tangent_aval() for x in _of(role, varied))]
        for role, names in groups.items()
    ]
    # A derivative may repeat a product of the step, which must not change how that is rounded.
    traced = Step.trace(both, doubled).mark_rounded_products(merges_equal=False)
    reached = affected_by(traced, (tangents[name] for name in varied))
    if more := {
        ("initial", i) for role, i in others if role == "final" and tangents[role, i] in reached
    }:
        return _dual_step(step, active | more)
    return traced, tangents


@memoised
def has_effects_in_derivatives(step: Step, active: frozenset[Name]) -> bool:
    """Whether a custom derivative in the step has a side effect, or names an axis of `vmap`."""
    both, tangents = _dual_step(step, active)
    if is_impure(both.jaxpr):
        return True
    if not has_custom_vjp(step.jaxpr):
        return False
    linear = frozenset(x for x in tangents.values() if x in both.arguments)
    reached = affected_by(both, linear)
    given = tuple(x for x in both.outputs if x in reached)
    try:
        return bool(given) and is_impure(_backward_step(both, linear, given)[0].jaxpr)
    except NameError:  # The rule names an axis that is bound only around the backward pass.
        return True


def transposed(loop: Loop, linear: frozenset[Name], given: tuple[Name, ...]) -> Derived:
    """Returns the backward loop, for cotangents of the results `given`.

    `linear` names the operands that the loop is linear in. The backward loop carries the sum of
    each such parameter's cotangents. `derivatives` names its operands and its results.
    """
    step, same, derivatives = _backward_step(loop.step, linear, given)

    def axes(names: Sequence[Name]) -> tuple[int, ...]:
        return tuple((loop.x_axes if role == "x" else loop.y_axes)[i] for role, i in names)

    backward = loop.replace(
        step=step,
        x_axes=axes([*_of("x", list(same)), *_of("y", list(derivatives))]),
        y_axes=axes(_of("x", list(derivatives))),
        saved=tuple(range(step.replayed)),
        kept=(),
        is_backward=True,
        cotangents=tuple(derivatives[name][1] for name in _of("y", list(derivatives))),
    )
    return Derived(backward, same, derivatives)


@memoised
def _backward_step(
    step: Step, linear: frozenset[Name], given: tuple[Name, ...]
) -> tuple[Step, dict[Name, Name], dict[Name, Name]]:
    avals = dict(zip(step.arguments, step.jaxpr.in_avals, strict=True))
    avals |= zip(step.outputs, step.jaxpr.out_avals, strict=True)
    needed = needed_for(step, given)
    unknown = affected_by(step, linear) & needed
    inputs = [x for x in step.arguments if x in unknown]
    outputs = [x for x in step.outputs if x in unknown]
    known = [x for x in step.arguments if x in needed - unknown]
    replayed, summed = _of("initial", known), _of("parameter", inputs)
    replays = needed_for(step, (("final", i) for _, i in replayed))
    forward, replay = restricted(step, needed), restricted(step, replays)

    # These are the names of the arrays that the backward step takes, or takes the cotangents of.
    parameters = _of("parameter", known)
    carries = [*replayed, *_of("final", outputs), *summed]
    xs = [*_of("x", known), *_of("y", outputs)]

    def backward(*arguments: Array) -> list[Array]:
        arrays = dict(zip(parameters + carries + xs, arguments, strict=True))
        arrays |= {x: mark_cotangent(arrays[x]) for x in outputs + summed}

        def linear_part(*chosen: Array) -> list[Array]:
            operands = arrays | dict(zip(inputs, chosen, strict=True))
            results = forward(*(operands[x] for x in step.arguments if x in needed))
            names = (x for x in step.outputs if x in needed)
            return [x for name, x in zip(names, results, strict=True) if name in unknown]

        pullback = jax.linear_transpose(linear_part, *map(avals.get, inputs))
        cotangents = dict(zip(inputs, pullback([arrays[x] for x in outputs]), strict=True))
        return [
            *replay(*(arrays[x] for x in step.arguments if x in replays)),
            *(cotangents[x] for x in _of("initial", inputs)),
            *(arrays[x] + cotangents[x].astype(arrays[x].dtype) for x in summed),
            *(cotangents[x] for x in _of("x", inputs)),
        ]

    avals_taken = avals | {name: _accumulator(avals[name]) for name in summed}
    groups = ([avals_taken[x] for x in names] for names in (parameters, carries, xs))
    traced = Step.trace(backward, groups, replayed=len(replayed))
    taken = _named("parameter", parameters) | _named("initial", carries) | _named("x", xs)
    made = _named("final", [*_of("initial", inputs), *summed], len(replayed))
    made |= _named("y", _of("x", inputs))
    return traced, {x: taken[x] for x in known}, {x: taken[x] for x in outputs} | made


def _accumulator(aval: ShapedArray) -> ShapedArray:
    """A sum of many 16-bit floats would soon stop growing."""
    return aval.update(dtype=jnp.promote_types(aval.dtype, jnp.float32), weak_type=False)


def as_forward_loops(loop: Loop, operands: Arrays, run: Callable[..., Arrays]) -> Arrays:
    """Evaluates a backward loop as two forward ones, of which the first stores every carry.

    `run` is like `bind`. JAX can transform this form, which gives the higher derivatives.
    """
    step = loop.step
    record, playback = _record_and_playback(step)
    replayed, count = range(step.replayed), len(loop.x_axes)
    plain = loop.replace(saved=(), is_backward=False, cotangents=())
    first = plain.replace(step=record, y_axes=(0,) * step.replayed)
    recorded = run(first, operands, [("y", i) for i in replayed])

    arrays = {name: x for name, x in operands.items() if name[0] in ("parameter", "x")}
    arrays |= {("x", count + i): x for (_, i), x in recorded.items()}
    for i in range(step.replayed, step.carries):
        arrays["initial", i - step.replayed] = operands["initial", i]
    second = plain.replace(
        step=playback, reverse=not loop.reverse, x_axes=(*loop.x_axes, *first.y_axes)
    )
    names = {(role, i - step.replayed * (role == "final")): (role, i) for role, i in loop.results}
    return {names[name]: x for name, x in run(second, arrays, names).items()}


@memoised
def _record_and_playback(step: Step) -> tuple[Step, Step]:
    parameters, carries, xs = step.split(step.jaxpr.in_avals)
    first, count = step.parameters, step.replayed

    def record(*arguments: Array) -> list[Array]:
        return [*step(*arguments)[: step.carries], *arguments[first : first + count]]

    def playback(*arguments: Any) -> list[Array]:
        rest = len(arguments) - count
        return step(*arguments[:first], *arguments[rest:], *arguments[first:rest])[count:]

    return (
        Step.trace(record, (parameters, carries, xs)),
        Step.trace(playback, (parameters, carries[count:], xs + carries[:count])),
    )
