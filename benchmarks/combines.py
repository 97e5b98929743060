"""Combine functions as people write them, each with a maker of elements. The tests use them too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Random = np.random.Generator


class Model(NamedTuple):
    combine: Callable[[Any, Any], Any]
    elements: Callable[..., Any]  # From a generator, the length, and perhaps a width.


def normal(random: Random, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def _diagonal(earlier: Any, later: Any) -> Any:
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


def _diagonal_elements(random: Random, length: int, width: int = 19) -> Any:
    gains = random.uniform(0.8, 1, (length, width)) * np.exp(1j * normal(random, length, width))
    terms = normal(random, length, width) + 1j * normal(random, length, width)
    return gains.astype(np.complex64), terms.astype(np.complex64)


def _flagged(earlier: Any, later: Any) -> Any:
    a, b = _diagonal(earlier, later)
    reset = later[2]
    return jnp.where(reset, later[0], a), jnp.where(reset, later[1], b), earlier[2] | reset


def _flags(random: Random, length: int) -> np.ndarray:
    return random.random((length, 1)) < 0.02


def _flagged_elements(random: Random, length: int, width: int = 19) -> Any:
    gains = random.uniform(0.8, 1, (length, width)).astype(np.float32)
    return gains, normal(random, length, width), _flags(random, length)


def _gappy(random: Random, length: int, width: int = 3) -> Any:
    x = np.where(random.random((length, width)) < 0.9, np.nan, normal(random, length, width))
    x[0] = x[-1] = 1
    return x


def _moments(earlier: Any, later: Any) -> Any:
    count = earlier["count"] + later["count"]
    share = (later["count"] / count)[:, None]
    gap = later["mean"] - earlier["mean"]
    spread = earlier["m2"] + later["m2"] + gap**2 * earlier["count"][:, None] * share
    return {"count": count, "mean": earlier["mean"] + gap * share, "m2": spread}


def _moments_elements(random: Random, length: int, width: int = 5) -> Any:
    mean = normal(random, length, width)
    return {"count": np.ones(length, np.int32), "mean": mean, "m2": np.zeros_like(mean)}


@jax.vmap
def _packed(earlier: Any, later: Any) -> Any:
    """P recurrences of 2x2 blocks. Each entry of the blocks has a quarter of the axis."""
    p = earlier[0].size // 4
    a, b, c, d = (earlier[0][i * p : (i + 1) * p] for i in range(4))
    e, f, g, h = (later[0][i * p : (i + 1) * p] for i in range(4))
    x, y = earlier[1][:p], earlier[1][p:]
    blocks = jnp.concatenate([e * a + f * c, e * b + f * d, g * a + h * c, g * b + h * d])
    return blocks, jnp.concatenate([e * x + f * y, g * x + h * y]) + later[1]


def _rotations(random: Random, *shape: int) -> np.ndarray:
    angle, size = normal(random, *shape), random.uniform(0.9, 1, shape).astype(np.float32)
    return size * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _packed_elements(random: Random, length: int, width: int = 20) -> Any:
    blocks = _rotations(random, length, width).transpose(2, 0, 1, 3).reshape(length, -1)
    return blocks, normal(random, length, 2 * width)


@jax.vmap
def _matrix(earlier: Any, later: Any) -> Any:
    return later[0] @ earlier[0], later[0] @ earlier[1] + later[1]


def _matrix_elements(random: Random, length: int) -> Any:
    return _rotations(random, length).transpose(2, 0, 1).copy(), normal(random, length, 2)


def _hmm(earlier: jax.Array, later: jax.Array) -> jax.Array:
    """Products of matrices of log-probabilities."""
    return jax.nn.logsumexp(earlier[..., :, :, None] + later[..., None, :, :], axis=-2)


def _hmm_elements(random: Random, length: int, width: int = 3) -> Any:
    return np.log(random.dirichlet(np.ones(width), (length, width)), dtype=np.float32)


def kalman(earlier: Any, later: Any) -> Any:
    """A stretch of steps is p(x' | x, data) = N(A x + b, C) and the likelihood of its data,
    log p(data | x) = z + eta x - x J x / 2. The last leaf, z, may be left out."""
    (a1, b1, c1, eta1, j1, *z1), (a2, b2, c2, eta2, j2, *z2) = earlier, later
    mixed = jnp.eye(len(b1), dtype=b1.dtype) + c1 @ j2
    forward = jnp.linalg.solve(mixed.T, a2.T).T
    backward = jnp.linalg.solve(mixed, a1).T
    residual = eta2 - j2 @ b1
    results = (
        forward @ a1,
        forward @ (b1 + c1 @ eta2) + b2,
        forward @ c1 @ a2.T + c2,
        backward @ residual + eta1,
        backward @ j2 @ a1 + j1,
    )
    if not z1:
        return results
    quadratic = b1 @ (eta2 + residual) + residual @ jnp.linalg.solve(mixed, c1 @ residual)
    return (*results, z1[0] + z2[0] + (quadratic - jnp.linalg.slogdet(mixed)[1]) / 2)


def kalman_elements(data: Any, f: Any, q: Any, h: Any, r: Any) -> Any:
    """For x' = f x + N(0, q) and y = h x' + N(0, r), from x = 0."""
    noise = h @ q @ h.T + r
    gain, weights = jnp.linalg.solve(noise, h @ q).T, jnp.linalg.solve(noise, h @ f).T
    kept = jnp.eye(len(f), dtype=f.dtype) - gain @ h
    a, c, j = (jnp.tile(x[None], (len(data), 1, 1)) for x in (kept @ f, kept @ q, weights @ h @ f))
    z = jax.scipy.stats.multivariate_normal.logpdf(data, jnp.zeros_like(data), noise[None])
    return a, data @ gain.T, c, data @ weights.T, j, z


def _kalman_elements(random: Random, length: int, width: int = 4) -> Any:
    f = 0.95 * np.linalg.qr(normal(random, width, width))[0]
    q, r = 0.1 * np.eye(width, dtype=np.float32), np.eye(2, dtype=np.float32)
    elements = kalman_elements(normal(random, length, 2), f, q, normal(random, 2, width), r)
    return jax.device_get(elements)


def _compose(earlier: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.take_along_axis(later, earlier, axis=-1)


def _permutations(random: Random, length: int, width: int = 5) -> Any:
    return random.random((length, width)).argsort(1).astype(np.int32)


MODELS = {
    "complex diagonal": Model(_diagonal, _diagonal_elements),
    "complex diagonal with flags": Model(
        _flagged,
        lambda random, n, *width: (*_diagonal_elements(random, n, *width), _flags(random, n)),
    ),
    "recurrence with flags": Model(_flagged, _flagged_elements),
    "forward fill": Model(
        lambda earlier, later: jnp.where(jnp.isnan(later), earlier, later), _gappy
    ),
    "mean and variance": Model(_moments, _moments_elements),
    "packed blocks": Model(_packed, _packed_elements),
    "matrix recurrence": Model(_matrix, _matrix_elements),
    "hmm": Model(_hmm, _hmm_elements),
    "kalman": Model(jax.vmap(kalman), lambda *args: _kalman_elements(*args)[:-1]),
    "kalman with likelihood": Model(jax.vmap(kalman), _kalman_elements),
    "tables": Model(_compose, _permutations),
}
