"""Runs a scan with a user's combine across shards, in the way that builtin.py describes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxscan._operation import CustomEngine, CustomScan, Leaves, Names
from jaxscan._sharding import explicit
from jaxscan._sharding.shards import Shards
from jaxscan._tuning.schedule import hint

Results = dict[str, Leaves]
State = tuple[Leaves, Any]  # The second says whether it holds a reset, or is None with no resets.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Stacked(Shards):
    """The shards as seen from outside shard_map, along a leading axis of every array.

    A combine's shapes and closures are those of whole arrays, so it cannot be called inside.
    """

    mesh: AbstractMesh

    @property
    def count(self) -> int:
        return explicit.count(self.mesh, self.names)

    @property
    def index(self) -> Array:
        sharding = NamedSharding(self.mesh, explicit.partition([self.names]))
        return lax.broadcasted_iota(jnp.int32, (self.count,), 0, out_sharding=sharding)

    def each[T](self, function: Callable[..., T]) -> Callable[..., T]:
        return jax.vmap(function)

    def shift[T](self, state: T, span: int = 1) -> T:
        leaves, tree = jax.tree.flatten(state)
        arrays = dict(enumerate(leaves))
        inside = Shards(explicit.without_unit_axes(self.mesh, [self.names])[0], self.reverse)
        specs: dict[int, Any] = {i: explicit.spec_of(x) for i, x in arrays.items()}
        shifted = explicit.on_shards(lambda x: inside.shift(x, span), self.mesh, arrays, specs)
        return jax.tree.unflatten(tree, shifted.values())

    def share[T](self, state: T) -> T:
        return jax.tree.map(lambda x: x.sum(0).astype(x.dtype), state)


def on_mesh(
    engine: CustomEngine,
    scan: CustomScan,
    leaves: Leaves,
    initial: Leaves | None,
    resets: Array | None,
) -> Results:
    """Gives `engine` leaves whose types have no sharding along the axis."""
    axis, mesh = scan.axis, explicit.mesh_of(jax.tree.leaves((leaves, resets)))
    if mesh is not None and resets is not None:
        *leaves, resets = explicit.alike_before(axis, [*leaves, resets])
        initial = initial and list(map(explicit.like, initial, leaves))
    names = next(filter(None, (explicit.spec_of(x)[axis] for x in leaves)), ())
    if mesh is None or not names:
        resets = None if resets is None else explicit.gather(resets, [axis])
        return engine(scan, leaves, initial, resets)
    ring = _Stacked(names, scan.reverse, mesh=mesh)

    def others(x: Array) -> list[Names]:
        spec = [tuple(n for n in axes if n not in names) for axes in explicit.spec_of(x)]
        return [*spec[:axis], (), *spec[axis + 1 :]]

    def split(x: Array) -> Array:
        shape, spec = list(x.shape), others(x)
        shape[axis : axis + 1] = ring.count, shape[axis] // ring.count
        spec.insert(axis, names)
        return jnp.moveaxis(explicit.reshape(x, tuple(shape), mesh, spec), axis, 0)

    def repeat(x: Array) -> Array:
        sharding = NamedSharding(mesh, explicit.partition([names, *others(x)]))
        x = explicit.reshard(x, mesh, others(x))
        return jnp.broadcast_to(x[None], (ring.count, *x.shape), out_sharding=sharding)

    def join(x: Array, leaf: Array) -> Array:
        spec = others(leaf)
        spec[axis] = names
        return explicit.reshape(jnp.moveaxis(x, 0, axis), leaf.shape, mesh, spec)

    pieces, flags = jax.tree.map(split, (leaves, resets))
    results = scan_across_shards(ring, engine, scan, pieces, jax.tree.map(repeat, initial), flags)
    return results | ({"out": list(map(join, results["out"], leaves))} if "out" in results else {})


def scan_across_shards(
    ring: Shards,
    engine: CustomEngine,
    scan: CustomScan,
    leaves: Leaves,
    initial: Leaves | None,
    resets: Array | None,
) -> Results:
    def local(role: str, *operands: Any) -> Results:
        serving = scan.replace(roles=(role,), schedule=hint(scan.schedule))
        chosen = scan if role == scan.roles[0] else serving
        return ring.each(functools.partial(engine, chosen))(*operands)

    def finished(results: Results) -> Results:
        finals = {"final": results["final"]} if "final" in results else {}
        return results | ring.share(ring.only_last(finals))

    if ring.count == 1:
        return finished(local(scan.roles[0], leaves, initial, resets))

    def combine(earlier: State, later: State, alone: Array) -> State:
        """Runs as a scan of one step, so that it is a kernel too, with the same derivatives."""
        alone = jnp.expand_dims(alone, range(scan.axis + 1))
        restarts = alone if resets is None else alone | later[1]
        step = scan.replace(roles=("final",), schedule=None)
        final = engine(step, later[0], earlier[0], restarts)["final"]
        return final, None if resets is None else later[1] | (earlier[1] & ~alone)

    flags = None if resets is None else resets.any(-1, keepdims=True)
    totals: State = local("final", leaves, None, resets)["final"], flags
    start = None if initial is None else (initial, jax.tree.map(jnp.zeros_like, flags))
    if "out" not in scan.roles:
        if start is not None:
            totals = ring.each(combine)(start, totals, ring.position > 0)
        return finished({"final": ring.prefixes(combine, totals)[0]})

    carries, _ = ring.carries(combine, totals, start)
    if initial is None:
        # The first shard runs the same program, so it has a carry too. A reset drops it.
        def drop(position: Array, leaf: Array, resets: Array | None) -> Array:
            length = leaf.shape[scan.axis]
            first = (jnp.arange(length) == (length - 1) * scan.reverse) & (position == 0)
            first = jnp.expand_dims(first, range(scan.axis))
            return first if resets is None else first | resets

        resets = ring.each(drop)(ring.position, leaves[0], resets)
    return finished(local("out", leaves, carries, resets))
