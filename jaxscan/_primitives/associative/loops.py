"""Runs a large combine as loops, whose kernels work along its arrays and do not unroll them.

On the CPU that is one combine for each step. A GPU would be nearly idle on a few lines, so there
they are cut into chunks: one loop reduces each chunk, the totals are scanned, and another loop runs
each chunk from the state before it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import partial_eval

from jaxscan._compiler.associative.scalars import analyse
from jaxscan._compiler.errors import SlowerThanXla
from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.step import Loop, Step, default_chunk, unstacked
from jaxscan._operation import Leaves
from jaxscan._primitives.associative.core import AssociativeCall
from jaxscan._primitives.loop import kernels
from jaxscan._primitives.loop.core import bind, loop_p
from jaxscan._runtime.backends import Backend
from jaxscan._sharding.shards import frozen

_GPU_BLOCKS = 1024  # This many blocks keep a GPU busy.
_MIN_CHUNK, _MIN_CHUNKS = 16, 8


def run(
    backend: Backend, function: Callable[..., list[Array]], values: Sequence[Array]
) -> list[Array]:
    """Calls a function that uses `scan`, once its loops have kernels. Raises Unsupported.

    On the CPU, a loop that XLA runs faster is left to it, for that is half the work of a tree.
    """
    closed = jax.make_jaxpr(function)(*values)
    jaxpr, _ = partial_eval.dce_jaxpr(closed, [True] * len(closed.out_avals), instantiate=True)
    try:
        kernels.prepare(backend, [x.params["loop"] for x in jaxpr.eqns if x.primitive is loop_p])
    except SlowerThanXla:
        if backend.platform != "cpu":
            raise
    return jax.core.eval_jaxpr(jaxpr, closed.consts, *values)


class LoopScan:
    """Is like the reference's scan. A state here has no axis of steps, unlike `initial`."""

    def __init__(
        self, call: AssociativeCall, platform: str, batch: int, has_derivatives: bool, name: str
    ) -> None:
        """vmap will make `batch` copies of the scan."""
        self.combine, self.axis, self.reverse = call.combine, call.combine.axis, call.reverse
        self.has_derivatives, self.name = has_derivatives, name
        self.lines = batch * analyse(call.combine).problems if platform == "cuda" else _GPU_BLOCKS

    def __call__(
        self, closure: Leaves, leaves: Leaves, initial: Leaves | None, known: Leaves
    ) -> dict[str, Leaves]:
        state = initial and [
            jnp.broadcast_to(x, self.take(leaf, 0, 1).shape).squeeze(self.axis)
            for x, leaf in zip(initial, leaves, strict=True)
        ]
        final, out = self.in_chunks(closure, leaves, state, known)
        return {"out": out, "final": [jnp.expand_dims(x, self.axis) for x in final]}

    def take(self, x: Array, start: int, stop: int) -> Array:
        """Returns some steps, counted in the direction of the scan."""
        length = x.shape[self.axis]
        start, stop = (length - stop, length - start) if self.reverse else (start, stop)
        return lax.slice_in_dim(x, start, stop, axis=self.axis)

    def join(self, earlier: Array, later: Array) -> Array:
        return jnp.concatenate([later, earlier] if self.reverse else [earlier, later], self.axis)

    def in_chunks(
        self, closure: Leaves, leaves: Leaves, state: Leaves | None, known: Sequence[Array] = ()
    ) -> tuple[Leaves, Leaves]:
        axis, length = self.axis, leaves[0].shape[self.axis]
        size = max(length * self.lines // _GPU_BLOCKS, _MIN_CHUNK)
        # The steps that are left over go first. There is one at least, unless a state is given.
        count = (length - (state is None)) // size
        if count < _MIN_CHUNKS:
            return self.in_order(closure, leaves, state, known)
        rest, head = length - count * size, None
        if rest:
            state, head = self.in_order(closure, [self.take(x, 0, rest) for x in leaves], state)
        assert state is not None
        chunks = [
            self.take(x, rest, length).reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
            for x in leaves
        ]
        each = jax.vmap(functools.partial(self.in_order, closure), axis, axis)
        final, ends = self.in_chunks(closure, each(chunks, None)[0], state)
        starts = [
            self.join(jnp.expand_dims(first, axis), self.take(x, 0, count - 1))
            for first, x in zip(state, ends, strict=True)
        ]
        out = [lax.collapse(x, axis, axis + 2) for x in each(chunks, starts)[1]]
        return final, list(map(self.join, head, out)) if head else out

    def in_order(
        self,
        closure: Leaves,
        leaves: Leaves,
        state: Leaves | None,
        known: Sequence[Array] = (),
        *,
        updates_state: bool = True,
    ) -> tuple[Leaves, Leaves]:
        """With no state, a flag has the first step copy its element, for there is no identity.

        Unless `updates_state`, each result combines the given `state` with one element alone.
        """
        count, has_flag = len(leaves), state is None
        first = [self.take(x, 0, 1).squeeze(self.axis) for x in leaves] if has_flag else []
        carries = state or [*map(lax.stop_gradient, first), jnp.asarray(False)]

        def step(*arguments: Array) -> list[Array]:
            shared, rest = list(arguments[: len(closure)]), arguments[len(closure) :]
            earlier, later = list(rest[:count]), list(rest[-count:])
            if not has_flag:
                states = self.combine.without_axis(shared, earlier, later)
                return [*(states if updates_state else earlier), *states]
            select = functools.partial(lax.select, rest[count])
            operands = [shared, earlier, later]
            if self.has_derivatives:  # The unused combine's may be NaN, and 0 times that is no 0.
                operands = jax.tree.map(
                    lambda x: select(x, frozen(x)) if is_inexact(x) else x, operands
                )
            states = list(map(select, self.combine.without_axis(*operands), later))
            return [*states, jnp.asarray(True), *states]

        xs = [unstacked(jax.typeof(x), self.axis) for x in leaves]
        groups = [list(map(jax.typeof, x)) for x in (closure, carries)]
        traced = Step.trace(step, (*groups, xs)).mark_rounded_products()
        length, axes = leaves[0].shape[self.axis], (self.axis,) * count
        chunk = min(default_chunk(traced, length), length)
        loop = Loop(
            traced, length, self.reverse, chunk, axes, axes, tuple(range(count)), name=self.name
        )
        operands = [*closure, *carries, *leaves]
        if len(known) == count:
            flags = [jnp.arange(loop.chunks) > 0] * has_flag
            operands += [*map(functools.partial(self.checkpoints, chunk), carries, known), *flags]
            loop = loop.replace(saved=tuple(range(len(carries))))
        results = bind(loop, dict(zip(loop.operands, operands, strict=True)), loop.results)
        return [results["final", i] for i in range(count)], [results["y", i] for i in range(count)]

    def checkpoints(self, chunk: int, first: Array, out: Array) -> Array:
        """Returns the state before each chunk."""
        length = out.shape[self.axis]
        later = (length - 1) // chunk
        start = length - later * chunk if self.reverse else chunk - 1
        ends = lax.slice_in_dim(out, start, min(start + later * chunk, length), chunk, self.axis)
        ends = jnp.moveaxis(ends, self.axis, 0)[:: -1 if self.reverse else 1]
        return lax.stop_gradient(jnp.concatenate([first[None], ends]))
