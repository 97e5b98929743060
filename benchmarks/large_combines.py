"""Associative combines on large arrays, with elements for them. Each takes a single step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from benchmarks.combines import MODELS, Random, kalman, normal


def max_plus(earlier: Array, later: Array) -> Array:
    """The scores of the best paths between states, as in Viterbi's algorithm."""
    return (earlier[:, :, None] + later[None]).max(1)


def _lower_root(*blocks: Array) -> Array:
    """Returns a triangular L, for which L L' is the sum of each block times its transpose."""
    return jnp.linalg.qr(jnp.hstack(blocks).T, mode="r").T


def square_root_kalman(earlier: Any, later: Any) -> Any:
    """From Yaghoobi et al., "Parallel square-root statistical linear regression" (2022)."""
    (a1, b1, u1, eta1, z1), (a2, b2, u2, eta2, z2) = earlier, later
    size, eye = len(a1), jnp.eye(len(a1), dtype=a1.dtype)
    root = _lower_root(jnp.vstack([u1.T @ z2, z2]), jnp.vstack([eye, jnp.zeros_like(eye)]))
    whitened = solve_triangular(root[:size, :size], u1.T, lower=True).T
    shrink = eye - whitened @ root[size:, :size].T
    return (
        a2 @ shrink @ a1,
        a2 @ (shrink @ (b1 + u1 @ (u1.T @ eta2))) + b2,
        _lower_root(a2 @ whitened, u2),
        a1.T @ (shrink.T @ (eta2 - z2 @ (z2.T @ b1))) + eta1,
        _lower_root(a1.T @ root[size:, size:], z1),
    )


def _rotations(random: Random, steps: int, size: int) -> np.ndarray:
    return np.linalg.qr(normal(random, steps, size, size))[0]


def _square_roots(random: Random, steps: int, size: int) -> Any:
    noise = np.tril(normal(random, 2, steps, size, size)) / (4 * size**0.5)
    u, z = noise + 0.5 * np.eye(size, dtype=np.float32)
    b, eta = normal(random, 2, steps, size)
    return 0.9 * _rotations(random, steps, size), b, u, eta, z


def _filter_elements(random: Random, steps: int, size: int) -> Any:
    a, b, u, eta, z = _square_roots(random, steps, size)
    return a, b, u @ u.mT, eta, z @ z.mT


def affine(earlier: Any, later: Any) -> Any:
    return later[0] @ earlier[0], later[0] @ earlier[1] + later[1]


def _affine_maps(random: Random, steps: int, size: int) -> Any:
    return 0.95 * _rotations(random, steps, size), normal(random, steps, size, 2 * size)


def _unitaries(random: Random, steps: int, size: int) -> Any:
    re, im = normal(random, 2, steps, size, size)
    return np.linalg.qr(re + 1j * im)[0]


@dataclasses.dataclass(frozen=True)
class LargeCombine:
    name: str
    combine: Callable[[Any, Any], Any]
    make_elements: Callable[[Random, int, int], Any]
    size: int
    steps: int

    @property
    def label(self) -> str:
        return f"{self.name}, {self.size}"

    def elements(self) -> Any:
        return self.make_elements(np.random.default_rng(0), self.steps, self.size)


def _rows(name: str, combine: Any, elements: Any, steps: dict[int, int]) -> list[LargeCombine]:
    return [LargeCombine(name, combine, elements, *sizes) for sizes in steps.items()]


ROWS = [
    *_rows("max-plus", max_plus, MODELS["hmm"].elements, {8: 2**14, 16: 2**12, 64: 2**8}),
    *_rows("log-space", *MODELS["hmm"], {8: 2**14, 16: 2**12, 64: 2**8}),
    *_rows("kalman combine", kalman, _filter_elements, {6: 2**12, 12: 2**11, 24: 2**9}),
    *_rows(
        "square-root kalman", square_root_kalman, _square_roots, {6: 2**11, 12: 2**10, 24: 2**8}
    ),
    *_rows("affine map", affine, _affine_maps, {8: 2**13}),
    *_rows("tables", *MODELS["tables"], {64: 2**14}),
    *_rows("complex product", jnp.matmul, _unitaries, {16: 2**11}),
]
