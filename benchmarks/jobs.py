"""Whole jobs for custom combines, from a user's data to the states, and as loops in JAX alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.combines import MODELS, kalman_elements

Scan = Callable[..., Any]  # `lax.scan`, or a function that takes its place.


class Job(NamedTuple):
    data: Callable[..., tuple[Any, ...]]  # From a generator, the length, and perhaps a width.
    loops: dict[str, Callable[..., Array]]  # The states, from a `Scan` and the data.
    elements: Callable[..., Any] = lambda *data: data  # Those of the combine, from the data.


def _flagged_loop(scan: Scan, gains: Array, terms: Array, resets: Array) -> Array:
    def step(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        gain, term, reset = inputs
        state = jnp.where(reset, term, gain * state + term)
        return state, state

    return scan(step, jnp.zeros_like(terms[0]), (gains, terms, resets))[1]


def _affine_loop(apply: Callable[..., Array], scan: Scan, maps: Array, terms: Array) -> Array:
    def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = apply(inputs[0], state) + inputs[1]
        return state, state

    return scan(step, jnp.zeros_like(terms[0]), (maps, terms))[1]


def _apply_blocks(blocks: Array, state: Array) -> Array:
    (a, b, c, d), (x, y) = jnp.split(blocks, 4), jnp.split(state, 2)
    return jnp.concatenate([a * x + b * y, c * x + d * y])


def _multiply_and_sum(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[None]).sum(-1)


def _kalman_noise(states: int) -> tuple[np.ndarray, ...]:
    """The process covariance, the matrix that observes two values, and their covariance."""
    observed = np.random.default_rng(1).standard_normal((2, states), np.float32)
    return 0.1 * np.eye(states, dtype=np.float32), observed, np.eye(2, dtype=np.float32)


def _kalman_data(random: np.random.Generator, length: int, states: int) -> tuple[Any, ...]:
    transition = 0.95 * np.linalg.qr(random.standard_normal((states, states), np.float32))[0]
    return transition, random.standard_normal((length, 2), np.float32)


def _kalman_elements(transition: Array, data: Array) -> Any:
    return kalman_elements(data, transition, *_kalman_noise(len(transition)))[:-1]


def solve_two(matrix: Array, right: Array) -> Array:
    """In closed form. With no call of LAPACK in it, XLA can compile a whole loop as one kernel."""
    (a, b), (c, d) = matrix
    return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c) @ right


def _kalman_loop(solve: Callable[..., Array], scan: Scan, f: Array, data: Array) -> Array:
    """The textbook filter. Returns the filtered means."""
    q, h, r = _kalman_noise(len(f))

    def step(belief: tuple[Array, Array], y: Array) -> tuple[Any, Array]:
        mean, covariance = f @ belief[0], f @ belief[1] @ f.T + q
        seen = h @ covariance
        gain = solve(seen @ h.T + r, seen).T
        mean, covariance = mean + gain @ (y - h @ mean), covariance - gain @ seen
        return (mean, (covariance + covariance.T) / 2), mean

    return scan(step, (jnp.zeros_like(f[0]), jnp.zeros_like(f)), data)[1]


JOBS = {
    "recurrence with flags": Job(MODELS["recurrence with flags"].elements, {"loop": _flagged_loop}),
    "packed blocks": Job(
        MODELS["packed blocks"].elements, {"loop": functools.partial(_affine_loop, _apply_blocks)}
    ),
    "matrix recurrence": Job(
        MODELS["matrix recurrence"].elements,
        {
            "loop": functools.partial(_affine_loop, jnp.matmul),
            "loop of products and sums": functools.partial(_affine_loop, _multiply_and_sum),
        },
    ),
    "kalman": Job(
        _kalman_data,
        {
            "textbook loop": functools.partial(_kalman_loop, jnp.linalg.solve),
            "textbook loop, closed-form inverse": functools.partial(_kalman_loop, solve_two),
        },
        _kalman_elements,
    ),
}
