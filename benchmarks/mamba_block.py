"""A whole step of Adam on a Mamba block, with jaxscan, with stock JAX, and with no scan at all."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxscan
from benchmarks import loops
from benchmarks.report import Table
from benchmarks.rows import Function
from benchmarks.timing import medians
from benchmarks.workloads import mamba

_BATCH, _LENGTH, _WIDTH, _INNER, _STATES, _RANK, _TAPS = 2, 1024, 128, 256, 16, 8, 4
_RECOVERED = 0.8
Weights = dict[str, Array]


def _layer(
    module: Any, weights: Weights, u: Array, delta: Array, b: Array, c: Array, z: Array
) -> Array:
    options = {"z": z, "delta_bias": weights["bias"], "delta_softplus": True}
    rates = -jnp.exp(weights["rates"])
    return module.nn.selective_scan(u, delta, rates, b, c, weights["skip"], **options)[0]


def _around(
    scan: Function, weights: Weights, u: Array, delta: Array, b: Array, c: Array, z: Array
) -> Array:
    y = scan(-jnp.exp(weights["rates"]), u, jax.nn.softplus(delta + weights["bias"]), b, c)
    return (y + weights["skip"] * u) * jax.nn.silu(z)


def _no_scan(weights: Weights, u: Array, delta: Array, b: Array, c: Array, z: Array) -> Array:
    """It is as cheap as can be while every input still has a gradient.

    The softplus and the gate go too, because jaxscan's kernel computes them.
    """
    return u + delta + z + jnp.pad(b + c, ((0, 0), (0, 0), (0, _INNER - _STATES)))


def _loss(mixer: Function, weights: Weights, x: Array, target: Array) -> Array:
    normed = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
    u, z = jnp.split(normed @ weights["in"], 2, -1)
    padded = jnp.pad(u, ((0, 0), (_TAPS - 1, 0), (0, 0)))
    u = jax.nn.silu(sum(tap * padded[:, i : i + _LENGTH] for i, tap in enumerate(weights["taps"])))
    low, b, c = jnp.split(u @ weights["select"], [_RANK, _RANK + _STATES], -1)
    y = mixer(weights, u, low @ weights["delta"], b, c, z)
    return jnp.square(x + y @ weights["out"] - target).mean()


def _adam_step(
    mixer: Function, weights: Weights, means: Weights, squares: Weights, *batch: Array
) -> Any:
    gradient = jax.grad(functools.partial(_loss, mixer))(weights, *batch)
    means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradient)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradient)
    weights = jax.tree.map(
        lambda w, m, s: w - 1e-3 * m / (jnp.sqrt(s) + 1e-8), weights, means, squares
    )
    return means, weights, squares


def _data() -> list[Any]:
    random = np.random.default_rng(0)
    shapes = {
        "in": (_WIDTH, 2 * _INNER),
        "taps": (_TAPS, _INNER),
        "select": (_INNER, _RANK + 2 * _STATES),
        "delta": (_RANK, _INNER),
        "out": (_INNER, _WIDTH),
    }
    weights = {name: random.normal(size=x) / x[0] ** 0.5 for name, x in shapes.items()}
    weights["rates"] = np.log(np.tile(np.arange(1, _STATES + 1), (_INNER, 1)))
    weights |= {"bias": np.full(_INNER, -4), "skip": np.ones(_INNER)}
    moments = jax.tree.map(np.zeros_like, [weights, weights])
    batch = random.normal(size=(2, _BATCH, _LENGTH, _WIDTH))
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), [weights, *moments, *batch])


def speed(blocks: int) -> Table:
    mixers: dict[str, Function] = {
        "jaxscan": functools.partial(_layer, jaxscan),
        "no scan": _no_scan,
        "chunks of associative_scan": functools.partial(_layer, jaxscan.reference),
    }
    for name, scan in loops.STOCK_SCANS.items():
        mixers[name] = functools.partial(_around, functools.partial(mamba, scan))
    data = _data()
    sides = {
        name: loops.compiled(functools.partial(_adam_step, x), data)[1]
        for name, x in mixers.items()
    }
    ours, bare, *stock = sides
    for name in stock:
        loops.check(name, sides[ours]()[0], sides[name]()[0])
    times = medians(sides, blocks)
    best = min(stock, key=times.__getitem__)
    recovered = (times[best] - times[ours]) / (times[best] - times[bare])
    table = Table("A step of Adam on a Mamba block, and the share of the scan's cost that goes")
    cells = {"jaxscan ms": times[ours], "stock ms": times[best], "with no scan ms": times[bare]}
    table.add(
        cells | {"recovered": recovered, "form": best}, {"recovered": recovered >= _RECOVERED}
    )
    return table
