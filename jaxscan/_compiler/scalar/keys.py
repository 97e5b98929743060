"""Keys of JAX's default random generator: their scalars, and the primitives that take them."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxscan._compiler.scalar.graph import Barrier, Node

# The compiler gives a key this type, which has the same bytes as `jax.random.key_data` returns.
KEY = np.dtype([("first", "u4"), ("second", "u4")])


@dataclasses.dataclass(frozen=True)
class RandomKey:
    first: Node
    second: Node

    def where(self, mask: Node, other: RandomKey) -> RandomKey:
        return RandomKey(self.first.where(mask, other.first), self.second.where(mask, other.second))

    def barrier(self, kind: Barrier) -> RandomKey:
        return self  # Barriers guard derivatives and rounding, and a key has neither.


def is_key(dtype: Any) -> bool:
    """Whether this is JAX's type for keys of the default generator, Threefry."""
    return str(dtype) == "key<fry>"


def to_numpy(keys: Any) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.ascontiguousarray(jax.random.key_data(keys)).view(KEY)[..., 0]


def wrap(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")
