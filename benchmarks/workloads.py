"""Recurrences as people write them for `lax.scan`, with their data.

Each model takes the scan to use and then its arrays, and returns its outputs at every step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from benchmarks.jobs import Scan, solve_two

Model = Callable[..., Array]
Data = tuple[Any, ...]


class _Random:
    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def normal(self, *shape: int) -> np.ndarray:
        return self.generator.standard_normal(shape, np.float32)

    def between(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.generator.uniform(low, high, shape).astype(np.float32)


def egarch(scan: Scan, weights: Array, returns: Array) -> Array:
    """The terms of a volatility model's negative log-likelihood, for each series of returns."""

    def step(log_variance: Array, change: Array) -> tuple[Array, Array]:
        shock = change * jnp.exp(-log_variance / 2)
        following = weights[0] + weights[1] * jnp.abs(shock) + weights[2] * log_variance
        return following, log_variance + shock * shock

    return jax.vmap(lambda series: scan(step, 0.0, series)[1])(returns)


def _egarch_data(random: _Random, steps: int, batch: int) -> Data:
    return np.array([-0.1, 0.1, 0.8], np.float32), random.normal(batch, steps)


def lorenz(scan: Scan, weights: Array, starts: Array, *, steps: int) -> Array:
    """The first coordinate of paths of the Lorenz system, by the classic Runge-Kutta method."""
    dt = 0.002

    def velocity(point: Array) -> Array:
        (x, y, z), (sigma, rho, beta) = point, weights
        return jnp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    def step(point: Array, _: None) -> tuple[Array, Array]:
        k1 = velocity(point)
        k2 = velocity(point + dt / 2 * k1)
        k3 = velocity(point + dt / 2 * k2)
        k4 = velocity(point + dt * k3)
        point = point + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return point, point[0]

    return jax.vmap(lambda start: scan(step, start, None, length=steps)[1])(starts)


def _lorenz_data(random: _Random, steps: int, batch: int) -> Data:
    return np.array([10, 5, 2.6], np.float32), random.between(1, 3, batch, 3)


def diffusion(scan: Scan, weights: Array, keys: Array, *, steps: int) -> Array:
    """Paths in a double well, by the Euler-Maruyama method."""
    dt = 0.001

    def step(carry: tuple[Array, Array], _: None) -> tuple[Any, Array]:
        x, (key, drawn) = carry[0], jax.random.split(carry[1])
        x = x + weights[0] * (x - x**3) * dt + weights[1] * dt**0.5 * jax.random.normal(drawn)
        return (x, key), x

    return jax.vmap(lambda key: scan(step, (0.0, key), None, length=steps)[1])(keys)


def _diffusion_data(random: _Random, steps: int, batch: int) -> Data:
    return np.array([1, 0.5], np.float32), jax.random.split(jax.random.key(0), batch)


def spiking(scan: Scan, leak: Array, currents: Array) -> Array:
    """The spikes of leaky integrate-and-fire neurons, with a sigmoid's gradient."""

    def step(voltage: Array, current: Array) -> tuple[Array, Array]:
        voltage = leak * voltage + current
        fires, surrogate = voltage > 1, jax.nn.sigmoid(4 * (voltage - 1))
        return voltage - fires, surrogate + lax.stop_gradient(fires - surrogate)

    return scan(step, jnp.zeros_like(currents[0]), currents)[1]


def _spiking_data(random: _Random, steps: int, batch: int) -> Data:
    # A product with a half is exact, so a fused multiply-add cannot change which neurons fire.
    return np.float32(0.5), random.between(0, 1, steps, batch)


def kalman(scan: Scan, transition: Array, data: Array, solve: Model = jnp.linalg.solve) -> Array:
    """The means of the textbook filter."""
    states, observed = len(transition), data.shape[1]
    seen = np.random.default_rng(1).standard_normal((observed, states), np.float32)

    def step(belief: tuple[Array, Array], y: Array) -> tuple[Any, Array]:
        mean = transition @ belief[0]
        spread = transition @ belief[1] @ transition.T + 0.1 * np.eye(states, dtype=np.float32)
        innovation = seen @ spread @ seen.T + np.eye(observed, dtype=np.float32)
        gain = solve(innovation, seen @ spread).T
        mean, spread = mean + gain @ (y - seen @ mean), spread - gain @ innovation @ gain.T
        return (mean, (spread + spread.T) / 2), mean

    return scan(step, (jnp.zeros(states), jnp.zeros((states, states))), data)[1]


def _kalman_data(random: _Random, steps: int, states: int, observed: int) -> Data:
    return 0.95 * np.linalg.qr(random.normal(states, states))[0], random.normal(steps, observed)


def hmm(scan: Scan, transitions: Array, emissions: Array) -> Array:
    """The log-probabilities of a hidden Markov model's states, given the emissions so far."""

    def step(belief: Array, emission: Array) -> tuple[Array, Array]:
        predicted = jax.nn.logsumexp(belief[:, None] + transitions, axis=0)
        belief = jax.nn.log_softmax(predicted + emission)
        return belief, belief

    return scan(step, jnp.zeros(len(transitions)), emissions)[1]


def normalised_hmm(scan: Scan, transitions: Array, emissions: Array) -> Array:
    """The same on probabilities, which is several times faster wherever those do not underflow."""
    matrix = jnp.exp(transitions)

    def step(belief: Array, likelihood: Array) -> tuple[Array, Array]:
        belief = (belief @ matrix) * likelihood
        return (belief / belief.sum(),) * 2

    return jnp.log(scan(step, jnp.ones(len(transitions)), jnp.exp(emissions))[1])


def _hmm_data(random: _Random, steps: int, states: int) -> Data:
    return random.normal(states, states), random.normal(steps, states)


def gru(scan: Scan, weights: Array, inputs: Array) -> Array:
    """The states of a gated recurrent unit, whose inputs are already projected to its gates."""

    def step(state: Array, given: Array) -> tuple[Array, Array]:
        recurrent, direct = (jnp.split(x, 3, axis=1) for x in (state @ weights, given))
        reset, keep = (jax.nn.sigmoid(recurrent[i] + direct[i]) for i in range(2))
        state = keep * state + (1 - keep) * jnp.tanh(reset * recurrent[2] + direct[2])
        return state, state

    return scan(step, jnp.zeros((inputs.shape[1], len(weights))), inputs)[1]


def _gru_data(random: _Random, steps: int, batch: int, width: int) -> Data:
    return random.normal(width, 3 * width) / width**0.5, random.normal(steps, batch, 3 * width)


def mamba(scan: Scan, rates: Array, *sequences: Array) -> Array:
    """The selective scan. The sequences are the inputs, the step sizes, B and C."""

    def step(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        u, delta, b, c = inputs
        state = jnp.exp(delta[:, None] * rates) * state + (delta * u)[:, None] * b[None]
        return state, state @ c

    return jax.vmap(lambda *xs: scan(step, jnp.zeros(rates.shape), xs)[1])(*sequences)


def _mamba_data(random: _Random, steps: int, batch: int, channels: int, states: int) -> Data:
    wide, narrow = (batch, steps, channels), (batch, steps, states)
    rates, sizes = random.between(-8, -0.5, channels, states), random.between(0.001, 0.1, *wide)
    return rates, random.normal(*wide), sizes, random.normal(*narrow), random.normal(*narrow)


def gated_delta(scan: Scan, *sequences: Array) -> Array:
    """The gated delta rule. The sequences are q, k, v, the log of the decay, and beta.

    With no beta it is gated linear attention.
    """
    width = sequences[0].shape[-1]

    def step(memory: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, g, *beta = inputs
        memory = jnp.exp(g) * memory
        memory = memory + jnp.outer(k, beta[0] * (v - k @ memory) if beta else v)
        return memory, q @ memory

    def head(*xs: Array) -> Array:
        return scan(step, jnp.zeros((width, width)), xs)[1]

    return jax.vmap(jax.vmap(head, 1, 1))(*sequences)


def gated_delta_in_chunks(scan: Scan, *sequences: Array, chunk: int = 64) -> Array:
    """The same in matrix products, as in Yang et al., "Gated delta networks" (2024)."""
    chunk = min(chunk, sequences[0].shape[1])
    width, below = sequences[0].shape[-1], np.tri(chunk, k=-1, dtype=bool)

    def step(memory: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, written, g, *beta = inputs
        total = jnp.cumsum(g)[:, None]
        decay = jnp.exp(jnp.where(below.T, -jnp.inf, total - total.T))
        if beta:
            system = jnp.where(below, beta[0][:, None] * (k @ k.T) * decay, 0)
            errors = beta[0][:, None] * (written - jnp.exp(total) * (k @ memory))
            written = solve_triangular(system, errors, lower=True, unit_diagonal=True)
        outputs = jnp.exp(total) * (q @ memory) + ((q @ k.T) * decay) @ written
        return jnp.exp(total[-1, 0]) * memory + (
            jnp.exp(total[-1:] - total) * k
        ).T @ written, outputs

    def head(*xs: Array) -> Array:
        chunks = tuple(x.reshape(-1, chunk, *x.shape[1:]) for x in xs)
        return scan(step, jnp.zeros((width, width)), chunks)[1].reshape(-1, width)

    return jax.vmap(jax.vmap(head, 1, 1))(*sequences)


def _gated_delta_data(random: _Random, steps: int, batch: int, heads: int, width: int) -> Data:
    gates, vectors = (batch, steps, heads), (batch, steps, heads, width)
    q, k, v = (random.normal(*vectors) for _ in range(3))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    return q / width**0.5, k, v, random.between(-0.2, 0, *gates), random.between(0.5, 1, *gates)


@dataclasses.dataclass(frozen=True)
class Workload:
    label: str
    model: Model
    make_data: Callable[..., Data]
    sizes: dict[str, int]
    # These are the targets: how many times faster than stock JAX it is, and its gradient.
    gains: tuple[float, float]
    # Each of these is a model that is faster in stock JAX, with the targets for gains over it.
    others: dict[str, tuple[Model, tuple[float, float]]] = dataclasses.field(default_factory=dict)

    def resized(self, **sizes: int) -> Workload:
        return dataclasses.replace(self, sizes=self.sizes | sizes)

    def rewrites(self) -> dict[str, Workload]:
        return {
            name: dataclasses.replace(self, model=model, gains=gains)
            for name, (model, gains) in self.others.items()
        }

    def data(self) -> Data:
        return self.make_data(_Random(), **self.sizes)

    def on(self, scan: Scan) -> Callable[..., Array]:
        """Returns the model as a function of its data."""
        has_no_xs = self.model in (lorenz, diffusion)
        return functools.partial(
            self.model, scan, **{"steps": self.sizes["steps"]} if has_no_xs else {}
        )


def gradient(function: Callable[..., Array], data: Data) -> Callable[..., Any]:
    """Differentiates the sum of the squared outputs, in every array of floats."""
    floats = tuple(i for i, x in enumerate(data) if jnp.issubdtype(x.dtype, jnp.floating))
    return jax.grad(lambda *arrays: jnp.square(function(*arrays)).sum(), floats)


WORKLOADS = {
    workload.label: workload
    for workload in (
        Workload("egarch", egarch, _egarch_data, {"steps": 2**15, "batch": 1}, (1, 1)),
        Workload("egarch, 64 series", egarch, _egarch_data, {"steps": 2**13, "batch": 64}, (3, 4)),
        Workload("lorenz", lorenz, _lorenz_data, {"steps": 2048, "batch": 256}, (5, 8)),
        Workload("diffusion", diffusion, _diffusion_data, {"steps": 2048, "batch": 1024}, (5, 4)),
        Workload("spiking", spiking, _spiking_data, {"steps": 1024, "batch": 8192}, (4, 4)),
        Workload(
            "kalman, 4 states",
            kalman,
            _kalman_data,
            {"steps": 2**15, "states": 4, "observed": 2},
            (40, 40),
            {"closed-form inverse": (functools.partial(kalman, solve=solve_two), (1, 40))},
        ),
        Workload(
            "mamba",
            mamba,
            _mamba_data,
            {"steps": 2048, "batch": 2, "channels": 512, "states": 16},
            (4, 8),
        ),
        Workload(
            "gated delta",
            gated_delta,
            _gated_delta_data,
            {"steps": 2048, "batch": 2, "heads": 8, "width": 64},
            (2.5, 8),
            {"chunked": (gated_delta_in_chunks, (2.5, 3))},
        ),
        Workload(
            "kalman, 16 states",
            kalman,
            _kalman_data,
            {"steps": 2**12, "states": 16, "observed": 4},
            (10, 10),
        ),
        Workload("hmm", hmm, _hmm_data, {"steps": 4096, "states": 32}, (1.5, 2)),
        Workload(
            "hmm, normalised", normalised_hmm, _hmm_data, {"steps": 4096, "states": 32}, (1, 1)
        ),
        Workload("gru", gru, _gru_data, {"steps": 2048, "batch": 16, "width": 32}, (4, 4)),
    )
}
