"""Random arguments for the layers of `jaxscan.nn`, by name. The tests use them too."""

from __future__ import annotations

import numpy as np

Arguments = dict[str, np.ndarray]


def _single(arrays: Arguments) -> Arguments:
    return {name: x.astype(np.float32) for name, x in arrays.items()}


def selective_scan(
    batch: int, steps: int, channels: int, states: int, groups: int | None = None
) -> Arguments:
    random = np.random.default_rng(0)
    wide, narrow = (batch, steps, channels), (batch, steps, *([groups] if groups else []), states)
    arrays = {"u": random.normal(size=wide), "delta": random.uniform(0.001, 0.1, wide)}
    arrays["A"] = random.uniform(-8, -0.5, (channels, states))
    return _single(arrays | {name: random.normal(size=narrow) for name in "BC"})


def linear_attention(
    batch: int,
    steps: int,
    heads: tuple[int, int],
    sizes: tuple[int, int],
    decays_by_key: bool = False,
) -> Arguments:
    """`heads` and `sizes` are those of the keys, and of the values."""
    random = np.random.default_rng(0)
    q, k = random.normal(size=(2, batch, steps, heads[0], sizes[0]))
    return _single(
        {
            "q": q,
            "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
            "v": random.normal(size=(batch, steps, heads[1], sizes[1])),
            "g": random.uniform(-0.2, 0, (batch, steps, heads[1], *sizes[:decays_by_key])),
        }
    )


def gated_delta_rule(
    batch: int,
    steps: int,
    heads: tuple[int, int],
    sizes: tuple[int, int],
    decays_by_key: bool = False,
) -> Arguments:
    beta = np.random.default_rng(1).uniform(0.5, 1, (batch, steps, heads[1]))
    return linear_attention(batch, steps, heads, sizes, decays_by_key) | _single({"beta": beta})
