"""A scan with any combine function, on `lax.associative_scan`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._operation import CustomScan, Leaves
from jaxscan._reference.doubling import scan_any_length
from jaxscan._sharding import explicit
from jaxscan._sharding.shards import segmented


def with_reset_leaf(
    scan: CustomScan, leaves: Leaves, initial: Leaves | None, resets: Array
) -> tuple[CustomScan, Leaves, Leaves | None]:
    """Returns the same scan with its resets as one more leaf, the last."""
    initial = initial and [*initial, jnp.zeros_like(resets[..., :1])]
    return scan.replace(combine=segmented(scan.combine)), [*leaves, resets], initial


def run(
    scan: CustomScan, leaves: Leaves, initial: Leaves | None, resets: Array | None
) -> dict[str, Leaves]:
    if resets is not None:
        results = run(*with_reset_leaf(scan, leaves, initial, resets), None)
        return {role: states[:-1] for role, states in results.items()}

    def join(first: Array, rest: Array) -> Array:
        # Under vmap of an explicit axis, JAX cannot concatenate an array that is on no mesh.
        room = (0, 1, 0) if scan.reverse else (1, 0, 0)
        others = [d for d in range(rest.ndim) if d != scan.axis]
        padding = [(0, 0, 0) if d in others else room for d in range(rest.ndim)]
        rest = lax.pad(rest, np.zeros((), rest.dtype), padding)
        length = rest.shape[scan.axis]
        is_first = jnp.arange(length) == (length - 1 if scan.reverse else 0)
        return jnp.where(jnp.expand_dims(is_first, others), explicit.like(first, rest), rest)

    if initial is not None:
        leaves = jax.tree.map(join, initial, leaves)
    states = scan_any_length(scan.combine, leaves, scan.reverse, scan.axis)
    length = states[0].shape[scan.axis]
    starts = {"out": int(initial is not None), "final": length - 1}
    return {
        role: [scan.along(x).take(x, starts[role], length) for x in states] for role in scan.roles
    }
