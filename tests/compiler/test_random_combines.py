"""Seeded random programs, compiled and compared with JAX's own evaluation.

The values are small whole numbers, infinities and NaN, so no rounding or order of sums can differ.
"""

import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.covering import sweep
from tests.support.custom import on_pairs
from tools import backends

SHAPES = [(), (2,), (4,), (6,), (12,), (2, 2), (2, 3), (3, 4), (4, 1), (2, 3, 2), (2, 16), (32,)]
DTYPES = ["f4", "f4", "f4", "i4", "i4", "?", "i1", "u4"]
SEEDS = int(os.environ.get("JAXSCAN_TEST_SEEDS", "24"))


class Program:
    """Each call makes the same choices."""

    def __init__(self, seed):
        self.seed = seed
        self.random = random.Random(seed)
        shape = self.random.choice(SHAPES[3:])
        self.leaves = [
            (shape, "f4"),
            (self.random.choice([shape, *SHAPES]), self.random.choice(DTYPES)),
        ]

    def __call__(self, earlier, later):
        self.random = random.Random(self.seed)
        self.pool = [*earlier, *later]
        moves = [
            self.reshape,
            self.transpose,
            self.slice,
            self.split,
            self.reduce,
            self.dot,
            self.gather,
        ]
        # Few moves leave lanes to be found, and many couple everything.
        steps = [self.elementwise] * 9 + self.random.choices(moves, k=self.random.randint(1, 6))
        self.random.shuffle(steps)
        for step in steps:
            x = self.pool[-self.random.choice([1, 1, 2, 3, 4])]
            made = step(x if x.ndim else x[None])
            self.pool.append(self.bounded(made))
        return [
            sum(
                self.fit(x, like) for x in (self.pool[-1 - i], self.random.choice(self.pool))
            ).astype(like.dtype)
            for i, like in enumerate(later)
        ]

    def bounded(self, x):
        return jnp.where(jnp.isinf(x), x, jnp.clip(x, -50, 50)) if x.dtype.kind == "f" else x

    def fit(self, x, like):
        """Any array, with the shape and type of another."""
        x = self.bounded(x.astype(like.dtype))
        if x.size % like.size == 0 and x.size > like.size:
            blocks = x.ravel()
            stride = x.size // like.size
            x = blocks[-like.size :] if self.random.random() < 0.5 else blocks[stride - 1 :: stride]
        if x.ndim <= like.ndim and all(
            n in (1, m) for n, m in zip(x.shape, like.shape, strict=False)
        ):
            return lax.broadcast_in_dim(x, like.shape, range(x.ndim))
        return jnp.resize(x, like.shape)

    def partner(self, x):
        alike = [y for y in self.pool if y.size in (1, x.size)]
        return self.fit(self.random.choice(alike or self.pool), x)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def elementwise(self, x):
        y, z = self.partner(x), self.partner(x)
        return self.random.choice([
            lambda: x + y, lambda: x * y, lambda: x * y + z, lambda: jnp.abs(x),
            lambda: jnp.maximum(x, y), lambda: jnp.minimum(x, z),
            lambda: jnp.where(x < y, z, x), lambda: jnp.where(y == z, x, y),
            lambda: (x >= y).astype("f4") - z.astype("i1"), lambda: jnp.isnan(x) | (y != z),
            lambda: x.astype(self.random.choice(DTYPES)).astype(x.dtype),
            lambda: x + lax.broadcasted_iota("i4", x.shape, self.axis(x)).astype(x.dtype),
        ])()  # fmt: skip

    def reshape(self, x):
        rows = self.random.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        return x.reshape(rows, -1)

    def transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def slice(self, x):
        d = self.axis(x)
        start = self.random.choice([0, x.shape[d] // 2, self.random.randrange(x.shape[d])])
        return lax.slice_in_dim(x, start, None, self.random.choice([1, 1, 2]), d)

    def split(self, x):
        d = self.axis(x)
        parts = jnp.split(x, math.gcd(x.shape[d], self.random.choice([2, 3, 4])), d)
        return jnp.concatenate(self.random.sample(parts, len(parts)), d)

    def reduce(self, x):
        reduction = self.random.choice([jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.any])
        return reduction(x, self.axis(x), keepdims=True)

    def dot(self, x):
        x, d = self.bounded(x.astype("f4")), self.axis(x)
        batch = [e for e in range(x.ndim) if e != d and (x.size > 12 or self.random.random() < 0.5)]
        return lax.dot_general(x, self.partner(x), (([d], [d]), (batch, batch)))

    def gather(self, x):
        d = self.axis(x)
        return jnp.take_along_axis(
            x, self.partner(x).astype("i4"), d, mode=self.random.choice(["clip", "fill"])
        )


def check(seed):
    program, values = Program(seed), np.random.default_rng(seed)

    def draw(shape, dtype):
        x = values.integers(-3, 4, (90, *shape)).astype(dtype)
        if dtype == "f4":
            special = values.choice([np.nan, np.inf, -np.inf, -0.0], x.shape)
            x[60:] = np.where(values.random(x.shape) < 0.15, special, x)[60:]
        return x

    pair = [[draw(*leaf) for leaf in program.leaves] for _ in range(2)]
    ours = jax.jit(lambda *pair: on_pairs(program, *pair))(*pair)
    jax.tree.map(np.testing.assert_array_equal, ours, jax.jit(jax.vmap(program))(*pair))


@pytest.mark.optimised
@pytest.mark.parametrize("seed", sweep(range(SEEDS), default=range(8)))
@pytest.mark.ci
def test_on_the_cpu(seed):
    with backends.running_on(backends.default()):
        check(seed)


@pytest.mark.parametrize("seed", sweep(range(SEEDS // 4), default=range(2)))
def test_on_cuda(cuda, seed):
    check(1000 + seed)
