"""Trains a small gated-delta language model in Flax NNX to recall the value that goes with a key.

A sequence lists pairs of a key and a value, and then lists them again in another order. The model
has to predict each value of the second list. It needs the `examples` extra.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from stopwatch import race

import jaxscan

PAIRS, SYMBOLS, BATCH, STEPS = 24, 32, 8, 250
WIDTH, HEADS = 64, 2
Mixer = Callable[..., tuple[Array, Any]]


class Model(nnx.Module):
    def __init__(self, mixer: Mixer, rngs: nnx.Rngs) -> None:
        self.mixer = mixer
        self.embed = nnx.Embed(
            2 * SYMBOLS, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        # It sees each token with the one before it, as a short convolution would.
        self.vectors = nnx.Linear(2 * WIDTH, 3 * WIDTH, rngs=rngs)
        self.gates = nnx.Linear(2 * WIDTH, 2 * HEADS, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.readout = nnx.Linear(WIDTH, 2 * SYMBOLS, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens)
        x = jnp.concatenate([x, jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0)))], -1)
        q, k, v = (y.reshape(*tokens.shape, HEADS, -1) for y in jnp.split(self.vectors(x), 3, -1))
        q, k = (y / jnp.linalg.norm(y, axis=-1, keepdims=True) for y in (q, k))
        decay, rate = jnp.split(self.gates(x), 2, -1)
        y, _ = self.mixer(q, k, v, jax.nn.log_sigmoid(decay + 6), jax.nn.sigmoid(rate), scale=1)
        return self.readout(self.norm(y.reshape(*tokens.shape, WIDTH)))


def in_a_loop(*sequences: Array, scale: float) -> tuple[Array, None]:
    def step(memory: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, beta = inputs
        memory = jnp.exp(g) * memory
        memory += jnp.outer(k, beta * (v - k @ memory))
        return memory, scale * q @ memory

    start = jnp.zeros((WIDTH // HEADS, WIDTH // HEADS))
    return jax.vmap(jax.vmap(lambda *xs: lax.scan(step, start, xs)[1], 1, 1))(*sequences), None


def batches() -> np.ndarray:
    random = np.random.default_rng(0)
    keys = random.random((STEPS, BATCH, SYMBOLS)).argsort()[..., :PAIRS]
    pairs = np.stack([keys, SYMBOLS + random.integers(SYMBOLS, size=keys.shape)], -1)
    again = np.take_along_axis(pairs, random.random(keys.shape).argsort()[..., None], 2)
    return np.concatenate([pairs, again], 2).reshape(STEPS, BATCH, -1)


@functools.partial(jax.jit, static_argnums=0)
def train(mixer: Mixer, batches: Array) -> Array:
    """Returns the share of the values that are recalled, in each batch before it is learnt from."""
    graph, weights = nnx.split(Model(mixer, nnx.Rngs(0)))
    optimiser = optax.adam(1e-2)

    def loss(weights: Any, tokens: Array) -> tuple[Array, Array]:
        scores = nnx.merge(graph, weights)(tokens)[:, 2 * PAIRS :: 2]
        values = tokens[:, 2 * PAIRS + 1 :: 2]
        surprise = optax.softmax_cross_entropy_with_integer_labels(scores, values)
        return surprise.mean(), jnp.mean(scores.argmax(-1) == values)

    def step(state: Any, tokens: Array) -> tuple[Any, Array]:
        gradient, recalled = jax.grad(loss, has_aux=True)(state[0], tokens)
        updates, moments = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), recalled

    return lax.scan(step, (weights, optimiser.init(weights)), batches)[1]


def main() -> None:
    data = jnp.asarray(batches())
    print(f"{STEPS} steps of training, each on {BATCH} sequences of {4 * PAIRS} tokens")
    stock = {"lax.scan": in_a_loop, "chunks of matrices": jaxscan.reference.nn.gated_delta_rule}
    ours, theirs = race(
        functools.partial(train, jaxscan.nn.gated_delta_rule, data),
        {name: functools.partial(train, mixer, data) for name, mixer in stock.items()},
    )
    assert ours[-10:].mean() > 0.95
    print(
        f"The model recalls {ours[:10].mean():.0%} of the values at first, and then "
        f"{ours[-10:].mean():.0%}. In stock JAX it ends at {theirs[-10:].mean():.0%}."
    )


if __name__ == "__main__":
    main()
