"""Splits a loop into loops that run one after another, of which the first passes values as ys.

- A look-up `array[t]` moves before the loop, if no carry goes into `t`. Otherwise each problem
  would hold the whole array, and add to all of its cotangent at each step. So do random bits
  from a generator that kernels lack.
- So does costly work that needs no carry, if many problems would each repeat it.
- What follows a sum over many problems moves after the loop. Otherwise that sum would have to be
  complete within the step, which would make all those problems one.

A loop with no carry is left to XLA.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.loop.across.scalars import analyse_for_unrolling
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.passes.find_shared_values import find_shared_values
from jaxscan._compiler.passes.infer_batch_axes import find_separable_sums
from jaxscan._compiler.rules import RULES
from jaxscan._compiler.rules.evaluation import MAX_ARRAY
from jaxscan._compiler.tensor.decompositions import (
    find_decomposition,
    find_key_decomposition,
    unrolled_steps,
)
from jaxscan._compiler.tensor.interpreter import (
    equations_between,
    evaluate,
    is_plain_call,
    read,
    run_equation,
    variables,
)
from jaxscan._compiler.tensor.ir import Equation
from jaxscan._compiler.tensor.step import Loop, Name, Step, default_chunk
from jaxscan._jax_compat import get_constants
from jaxscan._primitives.loop.core import Arrays, bind
from jaxscan._primitives.loop.selection import affected_by, select
from jaxscan._sharding import explicit

_LOOK_UPS = ("dynamic_slice", "gather")
_SUMS = ("reduce_sum", "dot_general", "psum_invariant")
_MIN_TABLE_SIZE = 64  # A look-up in a smaller array costs a kernel little.
_MIN_STATE_SIZE = 257  # One problem can have a smaller state in registers, and sum it there.
_MAX_UNROLLED_LENGTH = 64  # Each sum in an inner loop becomes one array for each of its steps.
_MAX_EXTRA_BYTES = 16 << 20  # Intermediates may take this much more memory than the xs and ys.
# Under `vmap`, these have the values and derivatives that they have in a loop. That is not so of
# `custom_vjp`, `custom_vmap`, or random generators other than Threefry.
_VECTORISABLE = frozenset({*RULES, "jit", "custom_jvp_call", "iota"})


class _Cut(NamedTuple):
    """Two copies of a step. `producer` has some intermediates as more ys, `consumer` as more xs."""

    producer: Step
    consumer: Step
    is_prologue: bool  # The consumer then makes all the results, and not just those affected.
    is_optional: bool = False  # It gains only if the producer takes all its steps at once.


class Stage(NamedTuple):
    """A loop, with the names that its operands and results have among those of all stages."""

    loop: Loop
    operands: list[Name]
    results: list[Name]
    is_mapped: bool = False


def split_loop(loop: Loop) -> list[Stage]:
    """Returns stages that compute the results of `loop`, each with its own chunk length."""
    finders = _cut_look_ups, _cut_shared_values, _cut_sums
    return _split_stage(_select_stage(loop, loop.results, {}), 0, finders)


def run_stages(stages: Iterable[Stage], operands: Arrays) -> Arrays:
    """Returns the operands, and the results of every stage."""
    arrays = dict(operands)
    for loop, names, results, is_mapped in stages:
        values = [arrays[name] for name in names]
        if is_mapped:
            outputs: Iterable[Array] = _map_steps(loop, values)
        else:
            named = dict(zip(loop.operands, values, strict=True))
            outputs = bind(loop, named, loop.results).values()
        arrays |= zip(results, outputs, strict=True)
    return arrays


def _map_steps(loop: Loop, values: Sequence[Array]) -> list[Array]:
    parameters, _, xs = loop.step.split(values)
    if not _can_vectorise(loop):
        return lax.map(lambda x: loop.step(*parameters, *x), xs)
    return explicit.vmap(loop.step, (None,) * len(parameters) + (0,) * len(xs), 0)(*values)


def _can_vectorise(loop: Loop) -> bool:
    """Whether `vmap` can take all the steps at once, with no array much larger than the loop's."""
    step, eqns = loop.step, list(_walk_equations(loop.step.jaxpr))
    invariant = set(step.jaxpr.constvars + step.jaxpr.invars[: step.parameters])
    for eqn in step.jaxpr.eqns:
        if invariant.issuperset(variables(eqn.invars)):
            invariant.update(eqn.outvars)
    sizes = (_count_bytes([x]) for eqn in eqns for x in eqn.outvars if x not in invariant)
    extra_bytes = loop.length * (max(sizes, default=0) - _count_stream_bytes(step))
    return not step.carries and extra_bytes <= _MAX_EXTRA_BYTES and all(map(_is_vectorisable, eqns))


def _select_stage(loop: Loop, results: Collection[Name], renamed: dict[Name, Name]) -> Stage:
    loop, *groups = select(loop, results)
    chunk = (loop.schedule and loop.schedule.tile) or default_chunk(loop.step, loop.length)
    operands, results = ([renamed.get(x, x) for x in names] for names in groups)
    return Stage(loop.replace(chunk=min(chunk, loop.length)), operands, results)


def _split_stage(stage: Stage, depth: int, finders: Sequence[Callable[..., Any]]) -> list[Stage]:
    """Tries each function that finds a cut, in order. Those for sums may be applied repeatedly."""
    if not finders:
        return [stage]
    loop = stage.loop
    if (cut := finders[0](loop.step, loop.length)) is None:
        return _split_stage(stage, depth, finders[1:])
    count = len(cut.producer.outputs) - len(loop.step.outputs)
    ys, xs = cut.producer.outputs[-count:], cut.consumer.arguments[-count:]
    renamed = dict(zip(loop.operands + loop.results, stage.operands + stage.results, strict=True))
    for names in (ys, xs):
        renamed |= {name: (f"intermediate {depth}", i) for i, name in enumerate(names)}
    affected = affected_by(cut.consumer, xs)
    late = [name for name in loop.results if cut.is_prologue or name in affected]
    early = [name for name in loop.results if name not in late]

    producer = loop.replace(step=cut.producer, y_axes=loop.y_axes + (0,) * count)
    consumer = loop.replace(step=cut.consumer, x_axes=loop.x_axes + (0,) * count)
    first, second = (
        _select_stage(producer, early + ys, renamed),
        _select_stage(consumer, late, renamed),
    )
    if cut.is_prologue:
        if cut.is_optional and not _can_vectorise(first.loop):
            return _split_stage(stage, depth, finders[1:])
        first = first._replace(is_mapped=True)
    elif _can_vectorise(second.loop):
        return [first, second._replace(is_mapped=True)]
    return [first, *_split_stage(second, depth + 1, finders[cut.is_prologue :])]


@memoised
def _cut_look_ups(step: Step, length: int) -> _Cut | None:
    """An array that is much smaller than what all the steps read of it stays where it is."""

    def get_byte_limit(eqn: JaxprEqn) -> int:
        """Returns the memory that an equation's results may take, or 0 if it stays in the step."""
        if eqn.primitive.name in _LOOK_UPS and eqn.invars[0].aval.size >= _MIN_TABLE_SIZE:
            is_large = eqn.invars[0].aval.size > MAX_ARRAY
            return 2 * _count_bytes(eqn.invars[:1]) + _MAX_EXTRA_BYTES * is_large
        is_foreign = eqn.primitive.name == "random_bits" and not find_key_decomposition(eqn)
        return _MAX_EXTRA_BYTES * is_foreign

    step = _inline_calls(step, get_byte_limit)
    _, carries, xs = step.split(step.jaxpr.invars)
    carried, varying, hoisted = _find_dependents(step, carries), _find_dependents(step, xs), []
    for eqn in step.jaxpr.eqns:
        if varying.isdisjoint(eqn.outvars) or not carried.isdisjoint(eqn.outvars):
            continue
        reads_x = eqn.primitive.name in _LOOK_UPS and varying.intersection(
            variables(eqn.invars[:1])
        )
        if not reads_x and (limit := get_byte_limit(eqn)):
            hoisted += eqn.outvars * (0 < length * _count_bytes(eqn.outvars) <= limit)
    return _Cut(*_cut_step(step, hoisted), is_prologue=True) if hoisted else None


@memoised
def _cut_shared_values(step: Step, length: int) -> _Cut | None:
    if not _find_shared_values(step):
        return None
    step = _inline_calls(step, lambda _: True)
    _, carries, xs = step.split(step.jaxpr.invars)
    # An equation inside a call stands for that call, which may need more than the equation does.
    carried = _find_dependents(step, carries)
    results = (x for eqn in _find_shared_values(step) for x in eqn.calls[0].outvars)
    hoisted = [x for x in dict.fromkeys(results) if x not in carried]
    if not hoisted or length * (_count_bytes(hoisted) - _count_bytes(xs)) > _MAX_EXTRA_BYTES:
        return None
    return _Cut(*_cut_step(step, hoisted), is_prologue=True, is_optional=True)


@memoised
def _cut_sums(step: Step, length: int) -> _Cut | None:
    if not find_separable_sums(step, _MIN_STATE_SIZE):
        return None
    step = _inline_calls(step, lambda eqn: eqn.primitive.name in _SUMS, _MAX_UNROLLED_LENGTH)
    jaxpr, separable = step.jaxpr, find_separable_sums(step, _MIN_STATE_SIZE)
    sums = [eqn.calls[0] for eqn in separable if len(eqn.calls) == 1]
    downstream = _find_dependents(step, (eqn.outvars[0] for eqn in sums))
    totals = [eqn.outvars[0] for eqn in sums if downstream.isdisjoint(variables(eqn.invars))]
    downstream = _find_dependents(step, totals)

    # The consumer computes again whatever needs no carry, but reads the producer's other values.
    carried = _find_dependents(step, step.split(jaxpr.invars)[1])
    users = (eqn for eqn in jaxpr.eqns if not downstream.isdisjoint(eqn.outvars))
    used = (x for eqn in users if eqn.outvars[0] not in totals for x in variables(eqn.invars))
    intermediates = list(dict.fromkeys([*totals, *(x for x in used if x in carried - downstream)]))
    extra_bytes = length * (_count_bytes(intermediates) - _count_stream_bytes(step))
    checkpoint_bytes = math.isqrt(length) * _count_bytes(step.split(jaxpr.invars)[1])
    if not totals or extra_bytes > _MAX_EXTRA_BYTES + checkpoint_bytes:
        return None
    return _Cut(*_cut_step(step, intermediates), is_prologue=False)


def _find_shared_values(step: Step) -> list[Equation]:
    try:
        return find_shared_values(analyse_for_unrolling(step))
    except Unsupported:
        return []


def _count_bytes(atoms: Iterable[Any]) -> int:
    return sum(x.aval.size * x.aval.dtype.itemsize for x in atoms)


def _count_stream_bytes(step: Step) -> int:
    """Returns the size of one step of the xs and ys."""
    return _count_bytes([*step.split(step.jaxpr.invars)[2], *step.jaxpr.outvars[step.carries :]])


def _find_dependents(step: Step, sources: Iterable[Var]) -> set[Var]:
    """Returns the sources, and the variables that they reach over any number of steps."""
    found, size = set(sources), -1
    carries = list(zip(step.split(step.jaxpr.invars)[1], step.jaxpr.outvars, strict=False))
    while size < len(found):
        size = len(found)
        for eqn in step.jaxpr.eqns:
            if not found.isdisjoint(variables(eqn.invars)):
                found.update(eqn.outvars)
        found.update(old for old, new in carries if not found.isdisjoint(variables([new])))
    return found


def _is_vectorisable(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _VECTORISABLE or find_key_decomposition(eqn) is not None


def _walk_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for callee in jaxprs_in_params(eqn.params):
            yield from _walk_equations(callee)


def _inline_calls(
    step: Step, is_relevant: Callable[[JaxprEqn], object], max_length: int = 0
) -> Step:
    """Inlines each `jit`, `checkpoint` and loop of up to `max_length` steps, if it is relevant.

    The step can then be cut there. A backward kernel computes every value again in any case.
    """

    def expand(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
        is_short_loop = 0 < unrolled_steps(eqn) <= max_length
        if not (is_plain_call(eqn) or eqn.primitive.name == "remat2" or is_short_loop):
            return None
        if not any(map(is_relevant, _walk_equations(eqn.params["jaxpr"]))):
            return None

        def inline(*operands: Array) -> list[Any]:
            definition = find_decomposition(eqn)
            body = jax.make_jaxpr(definition)(*operands) if definition else eqn.params["jaxpr"]
            return evaluate(body, operands, expand)

        return inline

    if not any(map(expand, step.jaxpr.eqns)):
        return step
    return Step.trace(lambda *x: evaluate(step.jaxpr, x, expand), step.split(step.jaxpr.in_avals))


def _cut_step(step: Step, intermediates: Sequence[Var]) -> tuple[Step, Step]:
    jaxpr = step.jaxpr

    def evaluate_part(outputs: Sequence[Any], given: Sequence[Var], *arguments: Array) -> list[Any]:
        values = get_constants(jaxpr) | dict(zip([*jaxpr.invars, *given], arguments, strict=True))
        fixed = {x: values[x] for x in given}
        for eqn in equations_between(jaxpr, outputs, given):
            run_equation(eqn, values)
            values |= fixed
        return [read(values, x) for x in outputs]

    parameters, carries, xs = step.split(jaxpr.in_avals)
    produce = functools.partial(evaluate_part, [*jaxpr.outvars, *intermediates], ())
    consume = functools.partial(evaluate_part, jaxpr.outvars, intermediates)
    return (
        Step.trace(produce, (parameters, carries, xs)),
        Step.trace(consume, (parameters, carries, xs + [x.aval for x in intermediates])),
    )
