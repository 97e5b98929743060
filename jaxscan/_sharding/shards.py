"""The pieces of a line that is cut along mesh axes, and how states pass between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._operation import Leaves, Names, Operation

# It combines an earlier state and a later one, but gives the later alone where the mask is true.
type MaskedCombine[T] = Callable[[T, T, Array], T]


@dataclasses.dataclass(frozen=True)
class Shards:
    """The shards of a line, as seen from one of them inside shard_map, in scan order."""

    names: Names
    reverse: bool = False

    @staticmethod
    def of(scan: Operation) -> Shards:
        return Shards(scan.shards, scan.reverse)

    @property
    def count(self) -> int:
        return lax.axis_size(self.names)

    @property
    def index(self) -> Array:
        return lax.axis_index(self.names)

    @property
    def position(self) -> Array:
        return self.count - 1 - self.index if self.reverse else self.index

    def each[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Applies `function` to each shard's arguments."""
        return function

    def shift[T](self, state: T, span: int = 1) -> T:
        """Returns the state of the shard `span` before this, wrapping round at the start."""
        # ppermute numbers the shards in the mesh's order, whatever the order of the names.
        mesh = jax.sharding.get_abstract_mesh().axis_names
        names = sorted(self.names, key=mesh.index) if len(self.names) > 1 else self.names
        numbers = np.arange(self.count).reshape([lax.axis_size(name) for name in names])
        numbers = numbers.transpose([names.index(name) for name in self.names]).ravel()
        targets = np.roll(numbers, span if self.reverse else -span)
        pairs = list(zip(numbers.tolist(), targets.tolist(), strict=True))
        return lax.ppermute(state, tuple(names), pairs)

    def only_last[T](self, state: T) -> T:
        """Keeps the last shard's state, and gives zeros on every other shard."""
        return select(self.position != self.count - 1, jax.tree.map(_exact_zero, state), state)

    def share[T](self, state: T) -> T:
        """Sums over the shards, so that after `only_last` all have the last shard's state."""
        return jax.tree.map(lambda x: lax.psum(x, self.names).astype(x.dtype), state)

    def carries[T](self, combine: MaskedCombine[T], totals: T, initial: T | None) -> T:
        """Returns the state that enters each shard. The first one's is junk without `initial`."""
        entering = self.shift(totals)
        if initial is None:
            return self.prefixes(combine, entering, start=1)
        return self.prefixes(combine, select(self.position == 0, initial, entering))

    def prefixes[T](self, combine: MaskedCombine[T], states: T, start: int = 0) -> T:
        """Scans inclusively over the shards from `start` on, in about log2(count) exchanges."""
        span = 1
        while start + span < self.count:
            alone = self.position < start + span
            states = self.each(combine)(self.shift(states, span), states, alone)
            span *= 2
        return states


def masked_combine[T](combine: Callable[[T, T], T]) -> MaskedCombine[T]:
    """Adds a mask to a combine. What it makes where it is masked sends no NaN gradient back."""

    def guarded(earlier: T, later: T, alone: Array) -> T:
        inert = jax.tree.map(
            lambda x: frozen(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x, later
        )
        joined = combine(select(alone, inert, earlier), select(alone, inert, later))
        return select(alone, later, joined)

    return guarded


def segmented(combine: Callable[[Leaves, Leaves], Leaves]) -> Callable[[Leaves, Leaves], Leaves]:
    """Returns the combine of states that have a reset flag as one more leaf, the last."""

    def flagged(earlier: Leaves, later: Leaves) -> Leaves:
        joined = masked_combine(combine)(earlier[:-1], later[:-1], later[-1])
        return [*joined, earlier[-1] | later[-1]]

    return flagged


@jax.custom_jvp
def frozen(x: Array) -> Array:
    """Acts as `stop_gradient`, but can be transposed."""
    return x


frozen.defjvp(lambda primals, tangents: (primals[0], jnp.zeros_like(tangents[0])))


def align(leading: Array, like: Array) -> Array:
    """Adds axes at the end, to broadcast against the leading axes of `like`."""
    return jnp.expand_dims(leading, range(leading.ndim, like.ndim))


def select[T](mask: Array, yes: T, no: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(align(mask, y), x, y), yes, no)


def _exact_zero(x: Array) -> np.ndarray | bool:
    """Returns the zero that leaves every bit of a sum as it is."""
    return np.negative(np.zeros((), x.dtype)) if x.dtype != np.bool_ else False
