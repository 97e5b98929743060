"""The mean of the elements that are not NaN. Any other mean is a sum, divided afterwards."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxscan._operation import Arrays, Engine, Leaves
from jaxscan._operators.base import Operator
from jaxscan._operators.sum import Sum
from jaxscan._sharding.shards import Shards


def _count_numbers(reduction: Operator, x: Array) -> Array:
    return reduction.total((~jnp.isnan(x)).astype(x.real.dtype))


class Mean(Sum):
    name = "mean"

    def reduce(self, x: Array) -> Arrays:
        count = _count_numbers(self, x).astype(x.dtype)
        return {"final": super().reduce(x)["final"] / count}

    def weights(self, engine: Engine, x: Array, result: Array) -> Array:
        return (1 / jnp.maximum(_count_numbers(self, x), 1)).astype(x.dtype)

    def all_reduce(self, ring: Shards, reduce: Callable[[Operator], Arrays], x: Array) -> Arrays:
        total = ring.share(reduce(self.to(Sum)))["final"]
        count = ring.share(_count_numbers(self, x.astype(total.dtype)))
        return {"final": total / count.astype(total.dtype)}

    def kernel_state(self, value: Array) -> Leaves:
        return [value, jnp.ones_like(value)]

    def kernel_value(self, state: Leaves) -> Array:
        return state[0] / state[1]
