"""Gated linear attention, and the gated delta rule, which is the same with a `beta`.

The chunked forms are those of Yang et al., "Gated linear attention transformers with
hardware-efficient training" (2023) and "Gated delta networks" (2024). The steps and chunks below
are for one value head, whose state is [K, V]. Its `g` has an axis of size K or 1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._layers import base
from jaxscan._layers.base import Arrays, Layer, Scan, Update
from jaxscan._sharding import explicit

# With a decay for each key, every pair of a chunk's steps has K decays, so the chunk is shorter.
_CHUNK, _SHORT_CHUNK = 64, 16

# These estimate an H100's nanoseconds. No GPU has timed them, and `autotune` overrules them.
_KERNEL_NS = 5.6  # A thread of the recurrent kernel takes this for each key, at each step.
_THREADS = 132 * 128  # That many threads run at once.
_CHUNK_NS = 40_000  # XLA launches about 20 kernels for a chunk,
_PRODUCTS_PER_NS = 20_000  # and multiplies float32 matrices at this rate.


def _step(scale: Array, state: Array, x: Arrays) -> tuple[Array, Array]:
    q, k, v = (x[name].astype(scale.dtype) for name in "qkv")
    state = jnp.broadcast_to(base.restarted(state, x), (len(k), len(v))).astype(scale.dtype)
    state = jnp.exp(x["g"].astype(scale.dtype))[:, None] * state if "g" in x else state
    if "beta" in x:
        v = x["beta"] * (v - (k[:, None] * state).sum(0))
    state = state + k[:, None] * v[None]
    return state, (scale * (q[:, None] * state).sum(0)).astype(x["v"].dtype)


def _inverse(matrix: Array, dot: Callable[[Array, Array], Array]) -> Array:
    """Inverts the identity plus what is below the diagonal, in diagonal blocks that double in size.

    Matrix products suit an accelerator better than a batch of triangular solves does.
    """
    rows, columns = np.indices(matrix.shape)
    inverse, size = jnp.eye(len(matrix), dtype=matrix.dtype), 1
    while size < len(matrix):
        corners = jnp.where(
            (rows // size % 2 == 1) & (columns // size == rows // size - 1), matrix, 0
        )
        inverse -= dot(dot(inverse, corners), inverse) if size > 1 else corners
        size *= 2
    return inverse


def _chunk(scale: Array, state: Array, xs: Arrays) -> tuple[Array, Array]:
    q, k, v = (xs[name].astype(scale.dtype) for name in "qkv")
    state = jnp.broadcast_to(state, (k.shape[1], v.shape[1])).astype(scale.dtype)
    # A GPU or TPU would otherwise round the factors to about 16 bits.
    is_half = all(xs[name].dtype.itemsize < 4 for name in "qkv")
    dot = functools.partial(jnp.matmul, precision=None if is_half else lax.Precision.HIGHEST)
    g = xs["g"].astype(scale.dtype) if "g" in xs else jnp.zeros_like(k[:, :1])
    if "resets" in xs:
        g = jnp.where(xs["resets"][:, None], -jnp.inf, g)

    # between[t, s] is the decay from step s to step t. Each has a sum of its own, for a difference
    # of two running sums would cancel, and be NaN after a reset.
    is_after, is_from = (np.tri(len(g), k=d, dtype=bool)[..., None] for d in (-1, 0))
    between = jnp.where(is_from, jnp.exp(jnp.where(is_after, g[:, None], 0).cumsum(0)), 0)
    since_start = jnp.exp(g.cumsum(0))

    def scores(queries: Array) -> Array:
        if g.shape[1] == 1:
            return dot(queries, k.T) * between[..., 0]
        return (queries[:, None] * k[None] * between).sum(-1)

    if "beta" in xs:
        # What a step writes depends on what the earlier ones wrote, in a triangular system.
        beta = xs["beta"].astype(scale.dtype)[:, None]
        errors = beta * (v - dot(k * since_start, state))
        v = dot(_inverse(beta * scores(k), dot), errors)
    outputs = scale * (dot(q * since_start, state) + dot(scores(q), v))
    state = since_start[-1][:, None] * state + dot((k * between[-1]).T, v)
    return state, outputs.astype(xs["v"].dtype)


def _over_heads(update: Update, axis: int) -> Update:
    """Maps over the key heads, and over the value heads of each. The inputs have them at `axis`."""

    def mapped(state: Array, x: Arrays) -> tuple[Array, Array]:
        function, state_axis = update, 0 if state.ndim else None
        for shared in (("q", "k", "resets"), ("resets",)):
            axes = {name: None if name in shared else axis for name in x}
            function = explicit.vmap(function, (state_axis, axes), (0, axis))
        return function(state, dict(x))

    return mapped


def _grouped(
    run: Callable[[Array, Array | None, Arrays], tuple[Array, Array]], arrays: Arrays
) -> tuple[Array, Array]:
    heads, dtype = arrays["k"].shape[2], base.state_type(arrays)
    xs = base.sequences(arrays, "q k v g beta")
    xs |= {name: base.split(xs[name], 2, heads) for name in ("v", "g", "beta") if name in xs}
    initial = arrays.get("initial_state")
    initial = None if initial is None else base.split(initial.astype(dtype), 1, heads)
    outputs, final = run(arrays["scale"].astype(dtype), initial, xs)
    return lax.collapse(outputs, 2, 4), lax.collapse(final, 1, 3)


def _recurrent(scan: Scan, arrays: Arrays) -> tuple[Array, Array]:
    def run(scale: Array, initial: Array | None, xs: Arrays) -> tuple[Array, Array]:
        return base.run(scan, _over_heads(functools.partial(_step, scale), 0), initial, xs)

    return _grouped(run, arrays)


def _in_chunks(scale: Array, initial: Array | None, xs: Arrays) -> tuple[Array, Array]:
    size = _SHORT_CHUNK if "g" in xs and xs["g"].shape[-1] > 1 else _CHUNK
    update = functools.partial(_chunk, scale)
    return base.run_in_chunks(_over_heads(update, 1), size, initial, xs)


def _suits_chunks(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """A thread of the kernel has a column of one state, so few large heads leave a GPU idle."""
    (batch, length, heads, values), keys = shapes["v"], shapes["k"][-1]
    size = _SHORT_CHUNK if shapes.get("g", [1])[-1] > 1 else _CHUNK
    kernel = length * _KERNEL_NS * keys * max(batch * heads * values / _THREADS, 1)
    products = batch * length * heads * 3 * (keys * values + size * (keys + values))
    return math.ceil(length / size) * _CHUNK_NS + products / _PRODUCTS_PER_NS < kernel


LINEAR_ATTENTION, GATED_DELTA_RULE = (
    Layer(name, "v", _recurrent, functools.partial(_grouped, _in_chunks), _suits_chunks)
    for name in ("linear_attention", "gated_delta_rule")
)
