"""The selective scan of Gu and Dao, "Mamba" (2023).

Inside, the channels are split by their group of B and C. A state is [group, channel, N].
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxscan._jax_compat import lax_associative_scan
from jaxscan._layers import base
from jaxscan._layers.base import Arrays, Layer, Scan

_CHUNK = 32


def _terms(has_softplus: bool, weights: Arrays, x: Arrays) -> tuple[Array, Array]:
    """Returns what one step multiplies the state by, and then adds to it."""
    delta = x["delta"].astype(weights["A"].dtype)
    delta = delta + weights["delta_bias"] if "delta_bias" in weights else delta
    delta = jax.nn.softplus(delta) if has_softplus else delta
    return jnp.exp(delta[..., None] * weights["A"]), (delta * x["u"])[..., None] * x["B"][:, None]


def _output(weights: Arrays, state: Array, x: Arrays) -> Array:
    y = (state * x["C"][:, None]).sum(-1)
    y = y + weights["D"] * x["u"] if "D" in weights else y
    y = y * jax.nn.silu(x["z"].astype(y.dtype)) if "z" in x else y
    return y.astype(x["u"].dtype)


def _step(has_softplus: bool, weights: Arrays, state: Array, x: Arrays) -> tuple[Array, Array]:
    decay, term = _terms(has_softplus, weights, x)
    state = decay * base.restarted(state, x) + term
    return state, _output(weights, state, x)


def _chunk(has_softplus: bool, weights: Arrays, state: Array, xs: Arrays) -> tuple[Array, Array]:
    def join(earlier: tuple[Array, ...], later: tuple[Array, ...]) -> tuple[Array, ...]:
        kept = jnp.where(later[2], 0, earlier[1])
        return earlier[0] * later[0], later[0] * kept + later[1], earlier[2] | later[2]

    decays, terms = jax.vmap(functools.partial(_terms, has_softplus, weights))(xs)
    is_real = xs["is_real"][:, None, None, None]
    resets = xs["resets"][:, None, None, None] if "resets" in xs else jnp.zeros_like(is_real)
    steps = jnp.where(is_real, decays, 1), jnp.where(is_real, terms, 0), resets
    decays, terms, resets = lax_associative_scan(join, steps)
    before = jnp.where(resets, 0, jnp.broadcast_to(state, decays.shape[1:])[None])
    states = decays * before + terms
    return states[-1], jax.vmap(functools.partial(_output, weights))(states, xs)


def _grouped(
    run: Callable[[Arrays, Array | None, Arrays], tuple[Array, Array]], arrays: Arrays
) -> tuple[Array, Array]:
    groups, dtype = max(arrays[name].shape[2] for name in "BC"), base.state_type(arrays)
    weights = {
        name: base.split(arrays[name].astype(dtype), 0, groups)
        for name in ("A", "D", "delta_bias")
        if name in arrays
    }
    xs = base.sequences(arrays, "u delta z B C")
    xs |= {name: base.split(xs[name], 2, groups) for name in ("u", "delta", "z") if name in xs}
    initial = arrays.get("initial_state")
    initial = None if initial is None else base.split(initial.astype(dtype), 1, groups)
    outputs, final = run(weights, initial, xs)
    return lax.collapse(outputs, 2, 4), lax.collapse(final, 1, 3)


@functools.cache
def selective_scan(has_softplus: bool) -> Layer:
    def recurrent(scan: Scan, arrays: Arrays) -> tuple[Array, Array]:
        def run(weights: Arrays, initial: Array | None, xs: Arrays) -> tuple[Array, Array]:
            return base.run(scan, functools.partial(_step, has_softplus, weights), initial, xs)

        return _grouped(run, arrays)

    def in_chunks(weights: Arrays, initial: Array | None, xs: Arrays) -> tuple[Array, Array]:
        # The bias and the softplus would make a step of the padding too.
        xs = {**xs, "is_real": jnp.ones(xs["u"].shape[:2], bool)}
        update = functools.partial(_chunk, has_softplus, weights)
        return base.run_in_chunks(update, _CHUNK, initial, xs)

    return Layer("selective_scan", "u", recurrent, functools.partial(_grouped, in_chunks))
