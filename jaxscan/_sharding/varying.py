"""Inside shard_map, the mesh axes along which a value may differ from shard to shard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array, lax

from jaxscan._operation import Names


def varying_axes(values: Iterable[Array]) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(x).mat.varying for x in values))


def make_varying(value: Array, axes: frozenset[Any]) -> Array:
    missing = tuple(axes - varying_axes([value]))
    return lax.pcast(value, missing, to="varying") if missing else value


def vary_alike(arrays: dict[Any, Array], shards: Names = ()) -> dict[Any, Array]:
    """Makes each array vary wherever any does, and from one of `shards` to the next."""
    axes = varying_axes([*arrays.values(), *([lax.axis_index(shards)] if shards else [])])
    return {name: make_varying(x, axes) for name, x in arrays.items()}
