"""Finds an unknown filter from its input and its noisy output, by gradient descent.

It plots both frequency responses to filter.png, and needs the `examples` extra.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.signal
from jax import Array, lax
from matplotlib.figure import Figure
from stopwatch import race

import jaxscan

UNKNOWN = scipy.signal.cheby1(4, 2, 0.3, output="sos")
CHANNELS, SAMPLES, STEPS, NOISE = 16, 2048, 600, 0.02


def sections(weights: Array) -> Array:
    """Maps any five numbers to a stable section, by way of its two reflection coefficients."""
    first, second = jnp.tanh(weights[:, 3:]).T
    poles = jnp.stack([jnp.ones_like(first), first * (1 + second), second], 1)
    return jnp.concatenate([weights[:, :3], poles], 1)


@functools.partial(jax.jit, static_argnums=0)
def fit(sosfilt: Callable[..., Array], x: Array, y: Array) -> tuple[Array, Array]:
    """Returns the sections, and the mean squared error before each step."""
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))

    def error(weights: Array) -> Array:
        return jnp.square(sosfilt(sections(weights), x) - y).mean()

    def step(state: Any, _: None) -> tuple[Any, Array]:
        value, gradient = jax.value_and_grad(error)(state[0])
        updates, moments = optimiser.update(gradient, state[1])
        return (state[0] + updates, moments), value

    start = jnp.array([[0.1, 0.1, 0.1, -0.5, 0.8], [0.1, 0.1, 0.1, -1, 0.3]])
    (weights, _), errors = lax.scan(step, (start, optimiser.init(start)), length=STEPS)
    return sections(weights), errors


def plot(found: np.ndarray, errors: Array) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    response, progress = figure.subplots(1, 2)
    for sos, style, label in ((UNKNOWN, "-", "unknown"), (found, "--", "fitted")):
        frequencies, gains = scipy.signal.sosfreqz(sos, fs=2)
        response.plot(frequencies, np.abs(gains), style, label=label)
    response.set(xlabel="frequency, over Nyquist's", ylabel="gain")
    response.legend()
    progress.semilogy(errors)
    progress.axhline(NOISE**2, color="grey", linestyle=":", label="the noise")
    progress.set(xlabel="step of Adam", ylabel="mean squared error")
    progress.legend()
    figure.savefig("filter.png", dpi=120)


def main() -> None:
    x, noise = np.random.default_rng(0).normal(size=(2, CHANNELS, SAMPLES))
    data = jnp.asarray(x), jnp.asarray(scipy.signal.sosfilt(UNKNOWN, x) + NOISE * noise)
    print(f"{STEPS} steps of Adam, each on {CHANNELS} recordings of {SAMPLES} samples")
    (found, errors), _ = race(
        functools.partial(fit, jaxscan.signal.sosfilt, *data),
        {"lax.scan": functools.partial(fit, jaxscan.reference.signal.sosfilt, *data)},
    )
    assert errors[-1] < 1.2 * NOISE**2
    print(f"The error falls from {errors[0]:.3f} to {errors[-1]:.5f}. The noise is {NOISE**2:.5f}.")
    plot(np.asarray(found), errors)
    print("Saved filter.png.")


if __name__ == "__main__":
    main()
