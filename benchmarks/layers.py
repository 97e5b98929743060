"""Scans and reductions with elementwise work around them. The tests use them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxscan


def gated_layer(
    z: Array, h: Array, bias: Array, recurrence: Callable[..., Any] = jaxscan.linear_recurrence
) -> Array:
    z = jax.nn.sigmoid(z + bias[None, None])
    return jnp.tanh(recurrence(1 - z, z * h, axis=1))


def masked_distance(x: Array, y: Array, mask: Array) -> Array:
    return jnp.sqrt(jaxscan.reduce(jnp.where(mask, (x - y) ** 2, 0), "sum", -1))


def advantages(rewards: Array, values: Array, done: Array) -> tuple[Array, Array]:
    """Generalised advantage estimation along axis 0. `values` has one step more than the rest."""
    discount = 0.99 * (1 - done.astype(rewards.dtype))
    errors = rewards + discount * values[1:] - values[:-1]
    estimates = jaxscan.linear_recurrence(0.95 * discount, errors, 0, reverse=True)
    return estimates, estimates + values[:-1]
