"""The first step of a scan and the step before each, which may be on another shard."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxscan._operation import Arrays, Operation, Shape
from jaxscan._sharding import explicit
from jaxscan._sharding.shards import Shards


def is_first(scan: Operation, shape: Shape) -> Array:
    """Is true at the first step in scan order, and shaped to broadcast against `shape`."""
    first = Shards.of(scan).position == 0 if scan.shards else True
    return previous(scan.replace(shards=()), jnp.zeros(scan.steps_shape(shape), bool), first)


def prepend(scan: Operation, first: ArrayLike, steps: Array) -> Array:
    """Returns `steps` with one more step before them in scan order."""
    first = jnp.broadcast_to(jnp.asarray(first, steps.dtype), scan.line_shape(steps.shape))
    first = explicit.like(first, steps)
    return jnp.concatenate([steps, first] if scan.reverse else [first, steps], scan.axis)


def entering(scan: Operation, steps: Array, first: ArrayLike) -> ArrayLike:
    """Returns the value at the step before this shard, or `first` if there is none."""
    if not scan.shards:
        return first
    ring, length = Shards.of(scan), steps.shape[scan.axis]
    last = scan.take(steps, length - 1, length)
    return jnp.where(ring.position == 0, jnp.asarray(first, steps.dtype), ring.shift(last))


def previous(scan: Operation, steps: Array, first: ArrayLike) -> Array:
    """Returns, at each step, the value at the step before it."""
    mesh, spec = explicit.mesh_of([steps]), explicit.spec_of(steps)
    if mesh is None:
        joined = prepend(scan, entering(scan, steps, first), steps)
        return scan.take(joined, 0, steps.shape[scan.axis])

    def local(shards: Arrays) -> Arrays:
        names = explicit.without_unit_axes(mesh, spec)[scan.axis]
        return {"steps": previous(scan.replace(shards=scan.shards + names), **shards)}

    first = jnp.asarray(first)
    arrays = {"steps": steps, "first": jnp.expand_dims(first, range(steps.ndim - first.ndim))}
    return explicit.on_shards(local, mesh, explicit.alike(arrays), {"steps": spec})["steps"]


def segment_starts(scan: Operation, ids: Array, length: int) -> Array:
    """Is true where an id differs from that of the step before it in scan order."""
    shape = list(ids.shape)
    shape[scan.axis] = length
    ids = jnp.broadcast_to(ids, shape)
    if length == 0:
        return jnp.zeros_like(ids, bool)
    return (ids != previous(scan, ids, 0)) & ~is_first(scan, ids.shape)
