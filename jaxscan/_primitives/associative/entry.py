"""The engine of the public functions, which goes from a combine function to primitives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxscan._compiler.associative.combine import trace
from jaxscan._compiler.associative.scalars import fits_in_state
from jaxscan._compiler.errors import Unsupported
from jaxscan._operation import CustomScan, Leaves
from jaxscan._primitives.associative import recognition
from jaxscan._primitives.associative.core import AssociativeCall, Operands, bind
from jaxscan._primitives.base import check_pure
from jaxscan._reference import custom as plain_jax
from jaxscan._runtime import notes
from jaxscan._sharding.varying import make_varying, varying_axes


def run(
    scan: CustomScan, leaves: Leaves, initial: Leaves | None, resets: Array | None
) -> dict[str, Leaves]:
    if any(x.size == 0 for x in leaves):
        return _run_without_empty_leaves(scan, leaves, initial, resets)
    # In shard_map, the state varies wherever anything that goes into it does.
    varying = varying_axes(jax.tree.leaves((leaves, initial, resets)))
    leaves, initial, resets = jax.tree.map(
        lambda x: make_varying(x, varying), (leaves, initial, resets)
    )
    try:
        return _run_traced(scan, leaves, initial, resets, varying)
    except Unsupported as error:
        plain = functools.partial(plain_jax.run, scan, leaves, initial, resets)
        return notes.fall_back(plain, "associative_scan", str(error))


def _run_traced(
    scan: CustomScan,
    leaves: Leaves,
    initial: Leaves | None,
    resets: Array | None,
    varying: frozenset[Hashable],
) -> dict[str, Leaves]:
    """Raises Unsupported for a combine that cannot even be held by the primitive."""
    combine, closure = trace(scan.combine, leaves, scan.axis, scan.names, fits_in_state)
    if more := frozenset().union(*(x.mat.varying for x in combine.jaxpr.out_avals)) - varying:
        return run(scan, [make_varying(x, more) for x in leaves], initial, resets)

    check_pure(combine.jaxpr, "combine", "scan")
    if matches := recognition.recognise(combine):
        return recognition.run_builtins(scan, combine, matches, leaves, initial, resets)
    count = len(leaves)
    if resets is not None:
        traced = scan.replace(combine=lambda earlier, later: combine(closure, earlier, later))
        scan, leaves, initial = plain_jax.with_reset_leaf(traced, leaves, initial, resets)
        initial = initial and [make_varying(x, varying) for x in initial]
        combine, closure = trace(scan.combine, leaves, scan.axis, scan.names, fits_in_state)
        combine = dataclasses.replace(combine, flag=count)

    groups = {"closure": closure, "x": leaves, "initial": initial or []}
    point = {(role, i): x for role, arrays in groups.items() for i, x in enumerate(arrays)}
    wanted = tuple((role, i) for role in scan.roles for i in range(count))
    results = bind(
        AssociativeCall(combine, scan.reverse, wanted, schedule=scan.schedule), Operands(point)
    )
    return {role: [results[role, i] for i in range(count)] for role in scan.roles}


def _run_without_empty_leaves(
    scan: CustomScan, leaves: Leaves, initial: Leaves | None, resets: Array | None
) -> dict[str, Leaves]:
    """A kernel takes no empty array. The combine still gets one in the place of each."""
    kept = [i for i, x in enumerate(leaves) if x.size]

    def take(items: Any) -> Any:
        return items and [items[i] for i in kept if i < len(items)]

    def put(arrays: Leaves, others: Leaves) -> Leaves:
        return list((dict(enumerate(others)) | dict(zip(kept, arrays, strict=True))).values())

    def combine(earlier: Leaves, later: Leaves) -> Leaves:
        steps = later[0].shape[scan.axis]
        shapes = [(*x.shape[: scan.axis], steps, *x.shape[scan.axis + 1 :]) for x in leaves]
        empty = [jnp.zeros(shape, x.dtype) for shape, x in zip(shapes, leaves, strict=True)]
        return take(scan.combine(put(earlier, empty), put(later, empty)))

    smaller = scan.replace(combine=combine, names=tuple(take(scan.names)))
    results = run(smaller, take(leaves), take(initial), resets)
    others = {"out": leaves, "final": [lax.slice_in_dim(x, 0, 1, axis=scan.axis) for x in leaves]}
    return {role: put(arrays, others[role]) for role, arrays in results.items()}
