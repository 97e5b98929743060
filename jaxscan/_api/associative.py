"""The public scan and reduction for any combine function."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from jax import Array

from jaxscan._api import arguments
from jaxscan._api.elements import CombineFunction, Elements
from jaxscan._operation import CustomEngine, CustomScan, Leaves, Names
from jaxscan._reference import custom as plain_jax
from jaxscan._sharding import custom, explicit
from jaxscan._sharding.shards import Shards, select
from jaxscan._sharding.steps import prepend
from jaxscan._tuning.schedule import Schedule


def associative_scan(
    fn: CombineFunction,
    elems: Any,
    reverse: bool = False,
    axis: int = 0,
    *,
    identity: Any = None,
    exclusive: bool = False,
    initial: Any = None,
    resets: Any = None,
    segment_ids: Any = None,
    return_final: bool = False,
    axis_name: Hashable = None,
    schedule: Schedule | None = None,
) -> Any:
    """out[t] = fn(out[t-1], elems[t]), for an associative `fn`, as `lax.associative_scan`.

    Args:
        fn: Combines an earlier pytree with a later one, in scan order. Both have `axis`, at any
            length. It may mix the other axes, and close over traced arrays.
        elems: A pytree of arrays that are equally long along `axis`.
        reverse: Scan from the last element to the first.
        axis: The axis to scan. A negative one counts from the end of the first leaf.
        identity: What stands where there is no state: `elems` without `axis`. It is needed only
            by `exclusive`, and for the `final` of no elements.
        exclusive: Give the state before each step.
        initial: The state to start from: `elems` without `axis`. Its leaves broadcast.
        resets: Booleans. The state is dropped just before each True. They are 1-D along `axis`,
            or have the leaves' shape up to and including it, and perhaps axes of 1 after it.
        segment_ids: Integers, in place of `resets` and shaped alike. The state is dropped
            wherever the id changes, in either direction of scan.
        return_final: Also return the last state, to continue from as `initial`.
        axis_name: Inside `shard_map`, a mesh axis or a tuple of them. The scan is then that of
            the shards joined in `axis_index` order, and `final` is the same on all.
        schedule: How the work is cut among workers. By default, as tuned or else as planned.

    Returns:
        `out`, or `(out, final)` with `return_final`. `final` has no `axis`.
    """
    name = "associative_scan"
    elements = Elements.of(name, fn, elems, axis)
    exclusive = arguments.flag(name, "exclusive", exclusive)
    return_final = arguments.flag(name, "return_final", return_final)
    scan = CustomScan(
        elements.combine,
        elements.axis,
        reverse=arguments.flag(name, "reverse", reverse),
        roles=("out", "final") if return_final else ("out",),
        exclusive=exclusive,
        schedule=arguments.schedule(name, schedule),
        names=elements.names,
    )
    initial, identity = elements.state("initial", initial), elements.state("identity", identity)
    shards = arguments.mesh_axes(name, axis_name)
    resets = elements.resets(resets, segment_ids, scan.reverse, shards)
    empty = elements.length == 0
    if identity is None and exclusive and not empty and (initial is None or resets is not None):
        raise ValueError(
            f"{name}: an exclusive scan needs identity, for steps with no state before them."
        )
    if empty and return_final and not (initial or identity):
        raise ValueError(f"{name}: the final state of no elements needs initial or identity.")

    def finish(engine: CustomEngine) -> Any:
        if empty:
            results = {"out": elements.leaves, "final": initial or identity}
        else:
            results = _execute(engine, scan, shards, elements.leaves, initial, resets, identity)
        out = elements.tree.unflatten(results["out"])
        return (out, elements.without_axis(results["final"])) if return_final else out

    return finish


def associative_reduce(
    fn: CombineFunction,
    elems: Any,
    axis: int = 0,
    *,
    initial: Any = None,
    axis_name: Hashable = None,
    schedule: Schedule | None = None,
) -> Any:
    """The last result of `associative_scan`, with nothing else stored.

    Args:
        fn: As for `associative_scan`. It need not commute.
        elems: A pytree of arrays that are equally long along `axis`.
        axis: The axis to reduce.
        initial: The state to start from. It is needed if there are no elements.
        axis_name: As for `associative_scan`. The result is the same on all shards.
        schedule: As for `associative_scan`.

    Returns:
        The pytree without `axis`.
    """
    elements = Elements.of("associative_reduce", fn, elems, axis)
    initial = elements.state("initial", initial)
    shards = arguments.mesh_axes("associative_reduce", axis_name)
    request = arguments.schedule("associative_reduce", schedule)
    if elements.length == 0:
        if initial is None:
            raise ValueError("associative_reduce: there are no elements, so it needs initial.")
        return lambda _: elements.without_axis(initial)
    scan = CustomScan(
        elements.combine, elements.axis, False, ("final",), False, request, elements.names
    )
    return lambda engine: elements.without_axis(
        _execute(engine, scan, shards, elements.leaves, initial, None, None)["final"]
    )


def _execute(engine: CustomEngine, scan: CustomScan, shards: Names, *arrays: Any) -> dict[str, Any]:
    def scan_all(leaves: Leaves, initial: Any, resets: Any, identity: Any) -> dict[str, Leaves]:
        initial, identity = (x and list(map(explicit.like, x, leaves)) for x in (initial, identity))
        on_one_shard = functools.partial(_on_one_shard, engine, identity)
        local = functools.partial(custom.on_mesh, on_one_shard)
        if not shards:
            return local(scan, leaves, initial, resets)
        ring = Shards(shards, scan.reverse)
        return custom.scan_across_shards(ring, local, scan, leaves, initial, resets)

    return explicit.staged(scan_all, *arrays)


def _on_one_shard(
    engine: CustomEngine,
    identity: Any,
    scan: CustomScan,
    leaves: Leaves,
    initial: Leaves | None,
    resets: Array | None,
) -> dict[str, Leaves]:
    engine = plain_jax.run if all(0 in x.shape for x in leaves) else engine
    results = engine(scan.replace(exclusive=False), leaves, initial, resets)
    if scan.exclusive and "out" in results:
        out = list(map(functools.partial(_shift, scan), initial or identity, results["out"]))
        if resets is not None:
            out = select(resets, list(map(explicit.like, identity, out)), out)
        results["out"] = out
    return results


def _shift(scan: CustomScan, first: Array, steps: Array) -> Array:
    along = scan.along(steps)
    return prepend(along, first, along.take(steps, 0, steps.shape[scan.axis] - 1))
