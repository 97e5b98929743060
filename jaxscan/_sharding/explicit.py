"""Shardings that are part of an array's type, as on a mesh with explicit axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxscan._jax_compat import flatten_axes
from jaxscan._operation import Names, Shape

Typed = Array | ShapedArray
Spec = Sequence[Names]  # It has the mesh axes of each axis of an array.


def _sharding(x: Typed) -> NamedSharding:
    return (x if isinstance(x, ShapedArray) else jax.typeof(x)).sharding


def spec_of(x: Typed) -> list[Names]:
    spec = _sharding(x).spec
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec]


def mesh_of(arrays: Iterable[Typed]) -> AbstractMesh | None:
    """Returns the arrays' mesh, or None unless one of them is sharded."""
    return next((_sharding(x).mesh.abstract_mesh for x in arrays if any(spec_of(x))), None)


def count(mesh: Any, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def without_unit_axes(mesh: AbstractMesh, spec: Spec) -> list[Names]:
    """Leaves out the mesh axes of size 1, because XLA fails on a sum over those alone."""
    return [tuple(name for name in names if mesh.shape[name] > 1) for names in spec]


def partition(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in spec))


def reshard(x: Array, mesh: AbstractMesh, spec: Spec) -> Array:
    sharding = NamedSharding(mesh, partition(spec))
    return x if _sharding(x) == sharding else jax.sharding.reshard(x, sharding)


def reshape(x: Array, shape: Shape, mesh: AbstractMesh, spec: Spec) -> Array:
    reshaped = lax.reshape(x, shape, out_sharding=NamedSharding(mesh, partition(spec)))
    return reshard(reshaped, mesh, spec)


def gather(x: Array, axes: Iterable[int]) -> Array:
    """Makes `x` whole along these axes."""
    mesh, whole = mesh_of([x]), {d % x.ndim for d in axes}
    spec = [() if d in whole else names for d, names in enumerate(spec_of(x))]
    return x if mesh is None else reshard(x, mesh, spec)


def like(x: Array, other: Typed) -> Array:
    """Shards `x` as `other` is sharded, along the axes where it is as long."""
    mesh = mesh_of([other, x])
    return x if mesh is None else reshard(x, mesh, _fit(spec_of(other), other.shape, x.shape))


def _fit(spec: Spec, full: Shape, shape: Shape) -> list[Names]:
    return [
        names if n == extent else () for names, n, extent in zip(spec, full, shape, strict=True)
    ]


def grant_claims(claims: Iterable[tuple[Any, Names]]) -> dict[Any, Names]:
    """Grants each claim that some mesh axes shard a thing, unless an earlier one conflicts."""
    granted: dict[Any, Names] = {}
    for thing, names in claims:
        taken = {name for entry in granted.values() for name in entry}
        if names and thing not in granted and taken.isdisjoint(names):
            granted[thing] = names
    return granted


def common_spec(arrays: Collection[Typed]) -> list[Names]:
    """Finds a spec for arrays of one rank that broadcast together. The fullest decide."""
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    fullest_first = sorted(arrays, key=lambda x: sum(n == 1 for n in x.shape))
    granted = grant_claims(
        claim for x in fullest_first for claim in enumerate(_fit(spec_of(x), x.shape, shape))
    )
    return [granted.get(d, ()) for d in range(len(shape))]


def alike(arrays: dict[str, Array]) -> dict[str, Array]:
    """Gives such arrays their common sharding, wherever they do not broadcast."""
    mesh = mesh_of(arrays.values())
    if mesh is None:
        return arrays
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    spec = common_spec(arrays.values())
    return {name: reshard(x, mesh, _fit(spec, shape, x.shape)) for name, x in arrays.items()}


def alike_before(axis: int, arrays: Sequence[Array]) -> list[Array]:
    """Shards arrays of any ranks alike, along the leading axes that the last one has."""
    mesh: Any = mesh_of(arrays)
    spans = [[d for d in range(axis) if x.shape[d] > 1] for x in arrays]
    shared = grant_claims((d, spec_of(x)[d]) for x in arrays for d in spans[-1])

    def conform(x: Array, leading: list[int]) -> Array:
        granted = grant_claims([*((d, shared.get(d, ())) for d in leading), *enumerate(spec_of(x))])
        whole = [d for d in spans[-1] if d not in shared]
        return reshard(x, mesh, [() if d in whole else granted.get(d, ()) for d in range(x.ndim)])

    return list(map(conform, arrays, spans))


def vmap[T](
    function: Callable[..., T], in_axes: tuple[Any, ...], out_axes: Any
) -> Callable[..., T]:
    """Is `jax.vmap`, but first shards the mapped axes alike, where that would refuse them."""
    mapped = jax.vmap(function, in_axes, out_axes)

    def aligned(*arguments: Any) -> T:
        arrays, tree = jax.tree.flatten(arguments)
        if (mesh := mesh_of(arrays)) is None:
            return mapped(*arguments)
        axes = flatten_axes("vmap in_axes", tree, in_axes)
        pairs = list(zip(arrays, axes, strict=True))
        shared = max((spec_of(x)[axis] for x, axis in pairs if axis is not None), key=len)

        def conform(x: Array, axis: int | None) -> Array:
            granted = grant_claims([(axis, shared), *enumerate(spec_of(x))])
            return reshard(x, mesh, [granted.get(d, ()) for d in range(x.ndim)])

        with jax.sharding.use_abstract_mesh(mesh):
            return mapped(*jax.tree.unflatten(tree, [conform(*pair) for pair in pairs]))

    return aligned


def staged[T](function: Callable[..., T], *trees: Any) -> T:
    """Calls `function`, under jit if an array is sharded: only that can find a mesh's devices."""
    mesh = mesh_of(jax.tree.leaves(trees))
    if mesh is None:
        return function(*trees)

    def on_mesh(*trees: Any) -> T:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*trees)

    return jax.jit(on_mesh, inline=True)(*trees)


def on_shards(
    function: Callable[..., dict[Any, Array]],
    mesh: AbstractMesh,
    arrays: dict[Any, Array],
    results: Mapping[Any, Spec],
) -> dict[Any, Array]:
    """Runs `function` on each shard. Other mesh axes stay as they are, as vmap may be using one."""
    specs = [without_unit_axes(mesh, spec_of(x)) for x in arrays.values()]
    used = {name for spec in specs for names in spec for name in names}

    def local(*values: Array) -> list[Array]:
        made = function(dict(zip(arrays, values, strict=True)))
        return [made[key] for key in results]

    def whole(*values: Array) -> list[Array]:
        mapped = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=tuple(map(partition, specs)),
            out_specs=[partition(without_unit_axes(mesh, spec)) for spec in results.values()],
            axis_names=used,
        )
        operands = (reshard(x, mesh, spec) for x, spec in zip(values, specs, strict=True))
        made = (mapped if used else local)(*operands)
        return [reshard(x, mesh, spec) for x, spec in zip(made, results.values(), strict=True)]

    return dict(zip(results, staged(whole, *arrays.values()), strict=True))
