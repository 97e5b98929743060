"""Trains a minGRU on documents that are packed end to end.

At every step it has to name its document's first token. So it needs a memory, and that must not
leak from one document into the next.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from stopwatch import race

import jaxscan

BATCH, LENGTH, WIDTH, TOKENS, STEPS = 4, 1024, 64, 8, 60
Weights = dict[str, Array]
Cell = Callable[[Array, Array, Array], Array]


@jaxscan.fuse
def cell(gate: Array, candidate: Array, starts: Array) -> Array:
    z = jax.nn.sigmoid(gate)
    return jaxscan.linear_recurrence(1 - z, z * candidate, axis=1, resets=starts)


def tree_cell(gate: Array, candidate: Array, starts: Array) -> Array:
    z = jax.nn.sigmoid(gate)
    steps = jnp.where(starts, 0, 1 - z), z * candidate
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), steps, axis=1)[1]


def loop_cell(gate: Array, candidate: Array, starts: Array) -> Array:
    def step(state: Array, inputs: list[Array]) -> tuple[Array, Array]:
        z = jax.nn.sigmoid(inputs[0])
        state = jnp.where(inputs[2], 0, 1 - z) * state + z * inputs[1]
        return state, state

    steps = [x.swapaxes(0, 1) for x in (gate, candidate, starts)]
    return lax.scan(step, jnp.zeros_like(gate[:, 0]), steps)[1].swapaxes(0, 1)


def documents() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each training step: the inputs, where documents start, and the labels."""
    random = np.random.default_rng(0)
    tokens = random.integers(TOKENS, size=(STEPS, BATCH, LENGTH))
    starts = (random.random(tokens.shape) < 1 / 50) | (np.arange(LENGTH) == 0)
    first = np.maximum.accumulate(np.where(starts, np.arange(LENGTH), 0), axis=-1)
    inputs = np.concatenate([np.eye(TOKENS)[tokens], starts[..., None]], -1, dtype=np.float32)
    return inputs, starts[..., None], np.take_along_axis(tokens, first, -1)


def loss(cell: Cell, weights: Weights, inputs: Array, starts: Array, labels: Array) -> Array:
    states = cell(inputs @ weights["gate"] - 3, inputs @ weights["candidate"], starts)
    scores = jax.nn.log_softmax(states @ weights["readout"])
    return -jnp.mean(jnp.sum(scores * jax.nn.one_hot(labels, TOKENS), -1))


@functools.partial(jax.jit, static_argnums=0)
def train(cell: Cell, weights: Weights, batches: tuple[Array, ...]) -> Array:
    """Returns the loss at each step."""

    def step(weights: Weights, batch: tuple[Array, ...]) -> tuple[Weights, Array]:
        value, gradient = jax.value_and_grad(functools.partial(loss, cell))(weights, *batch)
        return jax.tree.map(lambda w, g: w - g / jnp.linalg.norm(g), weights, gradient), value

    return lax.scan(step, weights, batches)[1]


def main() -> None:
    random, batches = np.random.default_rng(1), jax.device_put(documents())
    shapes = {
        "gate": (TOKENS + 1, WIDTH),
        "candidate": (TOKENS + 1, WIDTH),
        "readout": (WIDTH, TOKENS),
    }
    weights = {name: random.normal(0, 0.3, n).astype(np.float32) for name, n in shapes.items()}
    print(f"{STEPS} steps of training, each on {BATCH} rows of {LENGTH} tokens")
    ours, stock = race(
        lambda: train(cell, weights, batches),
        {
            "lax.scan": lambda: train(loop_cell, weights, batches),
            "lax.associative_scan": lambda: train(tree_cell, weights, batches),
        },
    )

    np.testing.assert_allclose(ours[:10], stock[:10], rtol=1e-3)  # Later, roundings have grown.
    assert ours[-1] < ours[0] / 10
    print(
        f"The loss falls from {ours[0]:.2f} to {ours[-1]:.3f}, and in stock JAX to {stock[-1]:.3f}."
    )


if __name__ == "__main__":
    main()
