"""`fuse` on a gated layer and its gradient, beside the same code unfused and stock JAX."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxscan
from benchmarks.layers import gated_layer
from benchmarks.report import Table
from benchmarks.stock import (
    checkpointed_scan,
    recurrence_by_loop,
    recurrence_by_tree,
    unrolled_scan,
    with_vjp,
)
from benchmarks.timing import jitted, medians

_SHAPE = (8, 4096, 512)
_OVER_UNFUSED = 2


class _Layer:
    label = f"fuse: gated layer {_SHAPE}"

    def operands(self) -> list[Array]:
        """The last is a cotangent."""
        random = np.random.default_rng(0)
        shapes = (_SHAPE, _SHAPE, _SHAPE[-1:], _SHAPE)
        return [jax.device_put(random.standard_normal(shape, np.float32)) for shape in shapes]

    def program(self) -> tuple[Any, list[Array]]:
        return jaxscan.fuse(gated_layer), self.operands()[:-1]


ROW = _Layer()


def _in_one_loop(scan: Any, z: Array, h: Array, bias: Array) -> Array:
    """The layer with its gate and activation inside the step, which is stock's own fusion."""

    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        gate = jax.nn.sigmoid(inputs[0] + bias[None])
        state = (1 - gate) * state + gate * inputs[1]
        return state, jnp.tanh(state)

    _, out = scan(step, jnp.zeros_like(h[:, 0]), (z.swapaxes(0, 1), h.swapaxes(0, 1)))
    return out.swapaxes(0, 1)


def _peak_mebibytes(function: Any, operands: list[Array]) -> float:
    """Of results and temporaries. The operands are the caller's."""
    memory: Any = jax.jit(function).lower(*operands).compile().memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**20


def gated(blocks: int) -> Table:
    table = Table(f"fuse: sigmoid gate, recurrence and tanh over {_SHAPE}, along axis 1")
    *given, cotangent = ROW.operands()
    layers = {
        "fused": jaxscan.fuse(gated_layer),
        "unfused": gated_layer,
        "tree": functools.partial(gated_layer, recurrence=recurrence_by_tree),
        "loop": functools.partial(gated_layer, recurrence=recurrence_by_loop),
        "one loop": functools.partial(_in_one_loop, lax.scan),
        "unrolled": functools.partial(_in_one_loop, unrolled_scan),
        "checkpointed": functools.partial(_in_one_loop, checkpointed_scan),
    }
    gradients = {name: with_vjp(layer) for name, layer in layers.items()}
    for work, functions, operands in (
        ("layer", layers, given),
        ("with its gradient", gradients, [*given, cotangent]),
    ):
        sides = {name: jitted(function, *operands) for name, function in functions.items()}
        expected = jax.tree.leaves(sides["fused"]())
        for name, side in sides.items():
            for ours, theirs in zip(expected, jax.tree.leaves(side()), strict=True):
                np.testing.assert_allclose(theirs, ours, atol=1e-4 * abs(ours).max(), err_msg=name)
        times = medians(sides, blocks)
        stock = min(times.keys() - {"fused", "unfused"}, key=times.__getitem__)
        named = {"fused": "fused", "unfused": "unfused", "stock": stock}
        gains = {name: times[side] / times["fused"] for name, side in named.items()}
        targets = {
            "stock": gains["stock"] >= 1,
            "unfused": gains["unfused"] >= _OVER_UNFUSED,
        }
        table.add(
            {"work": work}
            | {f"{name} ms": times[side] for name, side in named.items()}
            | {"x stock": gains["stock"], "x unfused": gains["unfused"]}
            | {
                f"{name} MiB": _peak_mebibytes(functions[side], operands)
                for name, side in named.items()
            },
            targets if functions is layers else None,
        )
    return table


def with_resets(blocks: int) -> Table:
    """Times the fused layer with a reset flag for each element, beside the layer without."""
    function, operands = ROW.program()

    @jaxscan.fuse
    def segmented(flags: Array, z: Array, h: Array, bias: Array) -> Array:
        return gated_layer(z, h, bias, functools.partial(jaxscan.linear_recurrence, resets=flags))

    sides = {
        "plain ms": jitted(function, *operands),
        "with resets ms": jitted(segmented, operands[0] > 2, *operands),
    }
    times = medians(sides, blocks)
    table = Table("The fused layer with resets")
    table.add({"work": ROW.label, **times, "ratio": times["with resets ms"] / times["plain ms"]})
    return table
