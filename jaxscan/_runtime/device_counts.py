"""Counts the devices of a program that is being lowered."""

from __future__ import annotations

import math
from typing import Any

import jax
from jax.interpreters import mlir


def count_all_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Counts the devices that the program being lowered runs on."""
    context = ctx.module_context.axis_context
    mesh = getattr(context, "mesh", None)
    return getattr(context, "num_devices", 1) if mesh is None else mesh.size


def count_automatic_devices(ctx: Any) -> int:
    """Counts the ways that XLA may still split an array of the program being lowered."""
    context = ctx.module_context.axis_context
    mesh = getattr(context, "mesh", None)
    meshes = [x.sharding.mesh for x in ctx.avals_in] + [jax.sharding.get_abstract_mesh()]
    known = {name: x.shape[name] for x in meshes for name in x.explicit_axes}
    if mesh is not None:
        known |= {name: mesh.shape[name] for name in context.manual_axes}
    return max(count_all_devices(ctx) // math.prod(known.values()), 1)
