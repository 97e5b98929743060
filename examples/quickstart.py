"""A gated recurrence and its gradient, checked against plain JAX and timed beside it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxscan


def by_loop(gates: jax.Array, inputs: jax.Array, axis: int) -> jax.Array:
    steps = [jnp.moveaxis(x, axis, 0) for x in (gates, inputs)]
    _, states = lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros_like(steps[1][0]), steps)
    return jnp.moveaxis(states, 0, axis)


def by_tree(gates: jax.Array, inputs: jax.Array, axis: int) -> jax.Array:
    steps = gates, inputs
    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), steps, axis=axis)[1]


def loss(recurrence: Callable[..., jax.Array], gates: jax.Array, inputs: jax.Array) -> jax.Array:
    states = recurrence(gates, inputs, axis=1)  # h[t] = gates[t] * h[t-1] + inputs[t]
    return jnp.mean(states**2)


def main() -> None:
    shape = (4, 4096, 256)  # batch, time, features
    gates = jax.random.uniform(jax.random.key(0), shape)
    inputs = jax.random.normal(jax.random.key(1), shape)
    print(f"Loss and gradients of a recurrence over {shape} on {jax.default_backend()}")

    ways: dict[str, Callable[..., Any]] = {
        "jaxscan": jaxscan.linear_recurrence,
        "lax.scan": by_loop,
        "lax.associative_scan": by_tree,
    }
    results, medians = {}, {}
    for name, recurrence in ways.items():
        step = jax.jit(jax.value_and_grad(functools.partial(loss, recurrence), (0, 1)))
        seconds = []
        for _ in range(8):
            start = time.perf_counter()
            result = jax.block_until_ready(step(gates, inputs))
            seconds.append(time.perf_counter() - start)
        results[name], medians[name] = jax.tree.leaves(result), statistics.median(seconds[1:])
        print(f"{name:>22}: {1e3 * medians[name]:7.1f} ms a call, {seconds[0]:.2f} s for the first")
        for ours, theirs in zip(results["jaxscan"], results[name], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * float(jnp.abs(theirs).max()))

    best = min(("lax.scan", "lax.associative_scan"), key=medians.__getitem__)
    gain = medians[best] / medians["jaxscan"]
    print(f"The results agree, and jaxscan is {gain:.1f} times faster than {best}", end=" ")
    print(f"on JAX {jax.__version__}.")


if __name__ == "__main__":
    main()
