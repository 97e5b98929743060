"""Runs the primitive: on generated kernels, or else in plain JAX."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import no_effects

from jaxscan._compiler.associative.program import Group
from jaxscan._compiler.associative.scalars import has_halves
from jaxscan._compiler.errors import SlowerThanXla, Subject, Unsupported
from jaxscan._compiler.scalar.dtypes import held_in
from jaxscan._operation import CustomScan, Leaves
from jaxscan._primitives.associative import log_space, loops
from jaxscan._primitives.associative.core import (
    AssociativeCall,
    GroupNames,
    Operands,
    associative_p,
)
from jaxscan._primitives.associative.job import SuitsLoops, make_job, unroll
from jaxscan._primitives.base import fall_back, run_compiled
from jaxscan._primitives.generated import Job
from jaxscan._reference import custom as plain_jax
from jaxscan._runtime import notes
from jaxscan._runtime.backends import Backend, lookup_eager
from jaxscan._runtime.toolchains import BuildFailure

# This maps the closure, the leaves and any initial state to the leaves of "out" and "final". Its
# last argument has the leaves of "out" that are known already, which can only save it work.
Scanner = Callable[[Leaves, Leaves, Leaves | None, Leaves], dict[str, Leaves]]


def _tree(
    call: AssociativeCall, closure: Leaves, leaves: Leaves, initial: Leaves | None, _: Leaves
) -> Any:
    combine, axis = call.combine.on_steps(closure), call.combine.axis

    def combine_nonempty(earlier: Leaves, later: Leaves) -> Leaves:
        """The tree also combines zero steps, for which `checkify` cannot check an index."""
        return later if later[0].shape[axis] == 0 else combine(earlier, later)

    scan = CustomScan(combine_nonempty, axis, call.reverse, ("out", "final"))
    return plain_jax.run(scan, leaves, initial, None)


def _scan(scanner: Scanner, saved: Group, point: Group) -> Group:
    closure, leaves, initial = (
        [x for name, x in sorted(point.items()) if name[0] == role]
        for role in ("closure", "x", "initial")
    )
    results = scanner(closure, leaves, initial or None, [saved[name] for name in sorted(saved)])
    return {(role, i): x for role, arrays in results.items() for i, x in enumerate(arrays)}


def _along(
    call: AssociativeCall, function: Callable[[Group], Group], direction: Group, point: Group
) -> Group:
    def vary(chosen: Group) -> tuple[Group, None]:
        results = function(point | chosen)
        return {n: x for n, x in results.items() if jnp.issubdtype(x.dtype, jnp.inexact)}, None

    return call.combine.jvp(vary, ({name: point[name] for name in direction},), (direction,))[1]


def in_plain_jax(*values: Array, call: AssociativeCall, names: GroupNames) -> list[Array]:
    return _evaluate(functools.partial(_tree, call), *values, call=call, names=names)


def _evaluate(
    scanner: Scanner, *values: Array, call: AssociativeCall, names: GroupNames
) -> list[Array]:
    """Has JAX transform the scan itself, for the batch axes and the derivatives."""
    if call.batch:
        (size, *_) = call.batch_shape(values)
        axes = [0 if len(x) == size else None for x in values]
        inner = call.replace(batch=call.batch - 1)
        mapped = jax.vmap(functools.partial(_evaluate, scanner, call=inner, names=names), axes)
        return mapped(*(x if a == 0 else x[0] for x, a in zip(values, axes, strict=True)))
    operands = Operands.of(names, values)
    function: Callable[[Group], Group] = functools.partial(_scan, scanner, operands.saved)
    for direction in operands.directions:
        function = functools.partial(_along, call, function, direction)
    if operands.cotangent:

        def paired(chosen: Group) -> Group:
            results = function(operands.point | chosen)
            return {name: results[name] for name in operands.cotangent}

        _, pullback = jax.vjp(paired, {name: operands.point[name] for name in call.results})
        (results,) = pullback(operands.cotangent)
    else:
        results = function(operands.point)
    return [results[name] for name in call.results]


def _make_loop_scan(
    backend: Backend, values: Sequence[Array], call: AssociativeCall, names: GroupNames
) -> loops.LoopScan:
    operands = Operands.of(names, values)
    has_derivatives = bool(operands.directions or operands.cotangent)
    batch, title = math.prod(call.batch_shape(values)), call.title(operands).split(",")[0]
    return loops.LoopScan(call, backend.platform, batch, has_derivatives, title)


def _on_kernels(
    backend: Backend, values: Sequence[Array], call: AssociativeCall, names: GroupNames
) -> list[Array]:
    """Raises Unsupported."""
    run_unchunked = functools.partial(_run_unchunked, backend, values, call, names)
    if not log_space.needs_chunks(call, Operands.of(names, values)):
        return run_unchunked()
    return log_space.replace_nonfinite(_run_chunked(backend, values, call, names), run_unchunked)


def _run_chunked(
    backend: Backend, values: Sequence[Array], call: AssociativeCall, names: GroupNames
) -> list[Array]:
    evaluate = functools.partial(_evaluate, call=call, names=names)
    if backend.platform == "cpu" and call.schedule is None:  # Loops take a third of the time.
        with contextlib.suppress(Unsupported):
            scanner = log_space.ChunkedScan(call, _make_loop_scan(backend, values, call, names))
            return loops.run(backend, functools.partial(evaluate, scanner), values)
    return evaluate(log_space.ChunkedScan(call), *values)


def _run_unchunked(
    backend: Backend, values: Sequence[Array], call: AssociativeCall, names: GroupNames
) -> list[Array]:
    """Tries the form that suits the call, and then the other. Raises Unsupported."""
    avals = list(map(jax.typeof, values))

    def unrolled(make: Callable[..., Job]) -> list[Array]:
        job = make(avals, call, names)
        made = map(job.run(backend, values).get, job.results)
        return list(map(job.conform, made, call.result_avals(names, avals)))

    try:
        return unrolled(make_job)
    except Unsupported as error:
        if isinstance(error, BuildFailure):
            raise
        if has_halves(call.combine):
            hint = "A large combine, or one with `qr`, needs 32-bit elements"
            raise dataclasses.replace(error, hint=hint) from None
        may_unroll = isinstance(error, SuitsLoops)
    try:
        scanner = _make_loop_scan(backend, values, call, names)
        evaluate = functools.partial(_evaluate, scanner, call=call, names=names)
        return loops.run(backend, evaluate, values)
    except Unsupported as error:
        if may_unroll and not isinstance(error, SlowerThanXla | BuildFailure):
            with contextlib.suppress(Unsupported):
                return unrolled(unroll)
        # If a leaf's type is the cause, say so by the user's name for it, and not by the loop's.
        for name, leaf in zip(call.combine.names, call.combine.leaves, strict=False):
            if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                held_in(leaf.dtype, Subject(name))
        raise


def _lowered(
    backend: Backend | str | None, *values: Array, call: AssociativeCall, names: GroupNames
) -> list[Array]:
    plain = functools.partial(in_plain_jax, *values, call=call, names=names)
    if 0 in call.batch_shape(values):
        return plain()
    title = call.title(Operands.of(names, values))
    if not isinstance(backend, Backend):
        return notes.fall_back(plain, title, backend, call.combine)
    try:
        return _on_kernels(backend, values, call, names)
    except Unsupported as error:
        # The combine's derivatives may fail in other words, but one warning about it is enough.
        return fall_back(plain, title, error, call.combine)


def _eager(*values: Array, **params: Any) -> list[Array]:
    if any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in values):
        jitted = jax.jit(functools.partial(associative_p.bind, **params))
        return run_compiled("associative_scan", lambda: jitted(*values))
    # Each call has a new combine, so a jit would compile each. These operations are cached singly.
    return _lowered(lookup_eager(values), *values, **params)


associative_p.def_evaluation(
    abstract=lambda *avals, call, names: (call.result_avals(names, avals), no_effects),
    eager=_eager,
    lowered=_lowered,
    plain=in_plain_jax,
)
