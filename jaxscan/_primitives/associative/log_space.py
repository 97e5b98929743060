"""Differentiates a long scan in log space chunk by chunk, for the accuracy of a tree.

The derivative of such a combine takes the exponential of differences within a state. The scan's
own states grow with the length, and so does the rounding error of those differences. So each chunk
is scanned from no state, the chunks' totals are scanned in the same way, and one more combine
joins each result to the state before its chunk. A cotangent then meets few large states.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxscan._compiler.associative.scalars import has_halves, suits_loops
from jaxscan._operation import CustomScan, Leaves
from jaxscan._primitives.associative.core import AssociativeCall, Operands, bind
from jaxscan._primitives.associative.loops import LoopScan
from jaxscan._sharding.varying import make_varying, varying_axes
from jaxscan._tuning.schedule import hint

_CHUNK_LENGTH = 64
_OUTER_CHUNK_LENGTH = 16  # The totals are larger, so fewer of them go into one scan.
_MAX_DIRECT_LENGTH = 512  # Up to this length, the states' rounding error is near that of a tree.

_EXPONENTIALS = frozenset({"exp", "exp2", "expm1"})
_LOGARITHMS = frozenset({"log", "log1p", "log2"})


def needs_chunks(call: AssociativeCall, operands: Operands) -> bool:
    """Unrolled forward mode is a tree already, and a 16-bit result has more error of its own."""
    leaf: ShapedArray = operands.point["x", 0]
    if not (operands.cotangent or (operands.directions and suits_loops(call.combine))):
        return False
    if leaf.shape[call.batch + call.combine.axis] <= _MAX_DIRECT_LENGTH or has_halves(call.combine):
        return False
    primitives = _collect_primitives(call.combine.jaxpr)
    return bool(primitives & _EXPONENTIALS and primitives & _LOGARITHMS)


def replace_nonfinite(derivatives: Leaves, run_unchunked: Callable[[], Leaves]) -> Leaves:
    """Replaces NaN and infinite elements of `derivatives` with those of `run_unchunked()`.

    With -inf masks, a chunk scanned from no state can reach logaddexp(-inf, -inf), whose derivative
    is NaN, although no prefix of the whole scan does. `run_unchunked` executes only if needed.
    """
    axes = varying_axes(derivatives)
    derivatives = [make_varying(x, axes) for x in derivatives]
    is_finite = jnp.stack([jnp.isfinite(x).all() for x in derivatives]).all()

    def merge_unchunked(chunked: Leaves) -> Leaves:
        pairs = zip(chunked, run_unchunked(), strict=True)
        return [jnp.where(jnp.isfinite(x), x, unchunked) for x, unchunked in pairs]

    if not isinstance(is_finite, jax.core.Tracer):  # An eager `cond` would compile on every call.
        return derivatives if is_finite else merge_unchunked(derivatives)
    return lax.cond(is_finite, lambda chunked: chunked, merge_unchunked, derivatives)


def _collect_primitives(jaxpr: Jaxpr) -> set[str]:
    names = {eqn.primitive.name for eqn in jaxpr.eqns}
    bodies = (body for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
    return names.union(*map(_collect_primitives, bodies))


@dataclasses.dataclass(frozen=True)
class ChunkedScan:
    """Is like the reference's scan."""

    call: AssociativeCall
    loop_scan: LoopScan | None = None  # If given, it runs the chunks, with one in each lane.
    chunk_length: int = _CHUNK_LENGTH

    def __call__(
        self, closure: Leaves, leaves: Leaves, initial: Leaves | None, _: Leaves
    ) -> dict[str, Leaves]:
        axis, reverse = self.call.combine.axis, self.call.reverse
        length = leaves[0].shape[axis]
        if length <= self.chunk_length:
            return self.bind_scan(closure, leaves, initial)
        along = CustomScan(self.call.combine.on_steps(closure), axis, reverse, ()).along

        def take(arrays: Leaves, start: int, stop: int) -> Leaves:
            return [along(x).take(x, start, stop) for x in arrays]

        def concatenate(earlier: Array, later: Array) -> Array:
            return jnp.concatenate([later, earlier] if reverse else [earlier, later], axis)

        def map_chunks(function: Callable[..., Any], *arrays: Leaves) -> Any:
            results = jax.vmap(functools.partial(function, closure), axis, axis)(*arrays)
            return jax.tree.map(self.merge_axes, results)

        head_length = (length - 1) % self.chunk_length + 1
        chunk_count = (length - head_length) // self.chunk_length
        head = self.bind_scan(closure, take(leaves, 0, head_length), initial)
        chunks = self.split_axis(take(leaves, head_length, length), self.chunk_length)
        totals, local = map_chunks(self.scan_chunk, chunks)
        ends = ChunkedScan(self.call, None, _OUTER_CHUNK_LENGTH)(closure, totals, head["final"], [])
        starts = list(map(concatenate, head["final"], take(ends["out"], 0, chunk_count - 1)))
        out = map_chunks(
            self.join_chunk, self.split_axis(local, self.chunk_length), self.split_axis(starts, 1)
        )
        return {"out": list(map(concatenate, head["out"], out)), "final": ends["final"]}

    def split_axis(self, arrays: Leaves, step_count: int) -> Leaves:
        axis = self.call.combine.axis
        return [x.reshape(*x.shape[:axis], -1, step_count, *x.shape[axis + 1 :]) for x in arrays]

    def merge_axes(self, x: Array) -> Array:
        return lax.collapse(x, self.call.combine.axis, self.call.combine.axis + 2)

    def scan_chunk(self, closure: Leaves, chunk: Leaves) -> tuple[Leaves, Leaves]:
        """Returns the chunk's total, and its results from no state."""
        if self.loop_scan is None:
            results = self.bind_scan(closure, chunk, None)
        else:
            results = self.loop_scan(closure, chunk, None, [])
        return results["final"], results["out"]

    def join_chunk(self, closure: Leaves, chunk: Leaves, start: Leaves) -> Leaves:
        """Combines `start` with each step. Without a loop, each is a scan of one step."""
        axis = self.call.combine.axis
        if self.loop_scan is not None:
            state = [x.squeeze(axis) for x in start]
            return self.loop_scan.in_order(closure, chunk, state, updates_state=False)[1]
        join_steps = jax.vmap(lambda step: self.bind_scan(closure, step, start)["out"], axis, axis)
        return list(map(self.merge_axes, join_steps(self.split_axis(chunk, 1))))

    def bind_scan(
        self, closure: Leaves, leaves: Leaves, initial: Leaves | None
    ) -> dict[str, Leaves]:
        groups = {"closure": closure, "x": leaves, "initial": initial or []}
        point = {(role, i): x for role, arrays in groups.items() for i, x in enumerate(arrays)}
        names = {role: [(role, i) for i in range(len(leaves))] for role in ("out", "final")}
        call = self.call.replace(
            results=(*names["out"], *names["final"]), batch=0, schedule=hint(self.call.schedule)
        )
        results = bind(call, Operands(point))
        return {role: [results[name] for name in names[role]] for role in names}
