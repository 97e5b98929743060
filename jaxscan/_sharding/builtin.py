"""Runs a built-in scan or reduction across shards, on an engine that knows of none.

A scan reduces each shard, exchanges one state for each line, and then scans each shard from its
carry. A reduction stops after the exchange.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._operation import LINE_RESULTS, Arrays, Engine, Leaves, Names, Shape, common_shape
from jaxscan._sharding import explicit
from jaxscan._sharding.shards import Shards, masked_combine, segmented, select
from jaxscan._sharding.steps import is_first
from jaxscan._sharding.varying import vary_alike
from jaxscan._tuning.schedule import hint

if TYPE_CHECKING:
    from jaxscan._operators.base import Operator


def result_spec(operation: Operator, name: str, spec: explicit.Spec) -> explicit.Spec:
    whole = operation.axes if name in LINE_RESULTS else ()
    return [() if d in whole else names for d, names in enumerate(spec, -len(spec))]


def on_mesh(engine: Engine, operation: Operator, operands: Arrays) -> Arrays:
    """Turns the shardings in the operands' types into a shard_map around `engine`."""
    mesh = explicit.mesh_of(operands.values())
    if mesh is None:
        return engine(operation, operands)
    operands = explicit.alike(operands)
    spec = explicit.common_spec(operands.values())
    specs = {name: result_spec(operation, name, spec) for name in operation.dtypes}

    def unsharded(operands: Arrays) -> list[Array]:
        whole = {name: explicit.gather(x, range(x.ndim)) for name, x in operands.items()}
        results = engine(operation, whole)
        return [explicit.reshard(results[name], mesh, specs[name]) for name in specs]

    # There is no work to share, and jaxlib 0.11.2 can crash on a shard_map of an empty array.
    if 0 in common_shape(operands.values()):
        return dict(zip(specs, explicit.staged(unsharded, operands), strict=True))
    names = explicit.without_unit_axes(mesh, [spec[d] for d in operation.axes])

    def local(shards: Arrays) -> Arrays:
        if operation.reduces:
            return _reduce_across_shards(engine, operation, names, shards)
        scan = operation.replace(shards=operation.shards + names[0])
        return share_final(names[0], engine(scan, shards))

    return explicit.on_shards(local, mesh, operands, specs)


def _finals(results: Arrays) -> Arrays:
    return {name: results[name] for name in LINE_RESULTS if name in results}


def share_final(names: Names, results: Arrays) -> Arrays:
    """Returns the results, with the last shard's final state on every shard."""
    return results | Shards(names).share(_finals(results)) if names else results


def scan_across_shards(engine: Engine, scan: Operator, operands: Arrays) -> Arrays:
    """Runs an operation that may have `shards`."""
    if not scan.shards:
        return engine(scan, operands)
    # This comes before any broadcast, or the reference's gradients would be summed at full size.
    operands, ring = vary_alike(operands, scan.shards), Shards.of(scan)
    if ring.count > 1 and 0 not in common_shape(operands.values()):
        operands = _continue_from_carry(engine, scan, operands)
    results = engine(scan.replace(shards=()), operands)
    return results | ring.only_last(_finals(results))


def _continue_from_carry(engine: Engine, scan: Operator, operands: Arrays) -> Arrays:
    """Returns the operands with which each shard's scan continues that of the shard before it."""
    shape, names = common_shape(operands.values()), ["initial"]
    if scan.index_type is not None:
        names.append("initial_index")
        start = Shards.of(scan).index.astype(scan.index_type) * shape[scan.axis]
        start = jnp.expand_dims(start, range(len(shape)))
        operands = operands | {"index_offset": operands.get("index_offset", 0) + start}
    carries = _carries(scan, operands, _totals(engine, scan, operands, shape))
    continued = operands | dict(zip(names, [scan.get_value(carries), *carries[1:]], strict=False))

    # The first shard runs the same program, so it has a carry too, which is the identity. Where
    # that could change a result, a reset drops it.
    if "initial" not in operands and not scan.has_exact_identity():
        continued["resets"] = operands.get("resets", False) | is_first(scan, shape)
    return continued | scan.shard_boundary(operands)


def _totals(engine: Engine, scan: Operator, operands: Arrays, shape: Shape) -> Leaves:
    """Returns the state that combines all the steps of this shard."""
    names = (*scan.operands, "resets")
    steps = {name: operands[name] for name in names if name in operands}
    if common_shape(steps.values())[scan.axis] != shape[scan.axis]:
        steps["resets"] = steps.get("resets", False) | jnp.zeros(scan.steps_shape(shape), bool)
    local = scan.replace({"final": scan.accumulator}, shards=(), schedule=hint(scan.schedule))
    if scan.index_type is not None:
        local = local.replace(local.dtypes | {"final_index": scan.index_type})
        steps["index_offset"] = operands["index_offset"]
    return scan.complete_shard_total(list(engine(local, steps).values()), operands)


def _carries(scan: Operator, operands: Arrays, totals: Leaves) -> Leaves:
    """Returns the state that enters this shard."""
    ring, initial = Shards.of(scan), scan.initial(operands)
    start = initial or scan.identity()
    if "resets" in operands:
        totals = [*totals, operands["resets"].any(scan.axis, keepdims=True)]
        start = [*start, jnp.asarray(False)]
    masked = masked_combine(segmented(scan.combine) if "resets" in operands else scan.combine)
    carries = ring.carries(masked, totals, None if initial is None else start)
    return select(ring.position == 0, start, carries)[: -1 if "resets" in operands else None]


def _reduce_across_shards(
    engine: Engine, reduction: Operator, names: list[Names], operands: Arrays
) -> Arrays:
    """`names` has the mesh axes of each reduced axis."""
    ring, x = Shards(sum(names, ())), operands["x"]
    if not ring.names:
        return engine(reduction, operands)

    def reduce_shard(reduction: Operator) -> Arrays:
        totals = engine(reduction, operands)
        if "final_index" in totals:
            totals["final_index"] = _global_index(totals["final_index"], reduction, names, x.shape)
        return totals

    return reduction.all_reduce(ring, reduce_shard, x)


def _global_index(index: Array, reduction: Operator, names: list[Names], shape: Shape) -> Array:
    """Converts a flat index within a shard into one within the whole array."""
    result, weight = jnp.zeros_like(index), 1
    for d, mesh_axes in reversed(list(zip(reduction.axes, names, strict=True))):
        index, place = jnp.divmod(index, np.asarray(shape[d], index.dtype))
        if mesh_axes:
            place += lax.axis_index(mesh_axes).astype(index.dtype) * shape[d]
        result += place * weight
        weight *= shape[d] * (lax.axis_size(mesh_axes) if mesh_axes else 1)
    return result
