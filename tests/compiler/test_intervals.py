"""The compiler drops a comparison of integers only where its outcome is certain."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.covering import sweep
from tests.support.loops import mapped

TABLE = np.random.default_rng(0).integers(-3, 40, 37, np.int32)
EDGES = [0, 1, -1, 2, 36, 37, -37, -38, 127, 255, 256, 2**30, 2**31 - 1, -(2**31)]
# Each takes two integers and a constant.
OPERATIONS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a + n,
    lambda a, b, n: a * b,
    lambda a, b, n: a * n,
    lambda a, b, n: a & b,
    lambda a, b, n: a & n,
    lambda a, b, n: a % n,
    lambda a, b, n: lax.rem(a, n),
    lambda a, b, n: a >> (n & 31),
    lambda a, b, n: lax.shift_right_logical(a, n & 31),
    lambda a, b, n: jnp.maximum(a, n),
    lambda a, b, n: jnp.minimum(a, b),
    lambda a, b, n: jnp.where(a < 0, a + n, a),
    lambda a, b, n: jnp.where(a < 0, a + b, a),
    lambda a, b, n: jnp.where((a != n) & (a < n), b, n),
    lambda a, b, n: jnp.where(a <= b, n, a),
    lambda a, b, n: a.astype(jnp.uint8).astype(a.dtype),
    lambda a, b, n: jnp.minimum(a.astype(jnp.uint32), b.astype(jnp.uint32)).astype(a.dtype),
    lambda a, b, n: jnp.asarray(TABLE)[a],
]


def random_expressions(seed, *values):
    random, values = np.random.default_rng(seed), list(values)
    for _ in range(60):
        a, b = (values[i] for i in random.integers(len(values), size=2))
        operation = OPERATIONS[random.integers(len(OPERATIONS))]
        values.append(operation(a, b, np.int32(random.choice(EDGES))))
    return values


@pytest.mark.parametrize("seed", sweep(range(60), range(3)))
def test_random_expressions(generated, emitter, seed):
    model = mapped(functools.partial(random_expressions, seed))
    pairs = np.array(list(itertools.product(EDGES, repeat=2)), np.int32).T.reshape(2, 2, -1)
    ours, theirs = (jax.jit(functools.partial(model, x))(*pairs) for x in (jaxscan.scan, lax.scan))
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("index", "is_clamped"),
    [
        (lambda x: x % 37, False),
        (lambda x: x & 31, False),
        (lambda x: (x & 3) * 9 + (x >> 29) + 4, False),
        (lambda x: x % 38, True),
        (lambda x: x & 63, True),
    ],
)
def test_an_index_that_is_in_range_is_not_clamped(generating, index, is_clamped):
    model, x = mapped(lambda x: jnp.asarray(TABLE)[index(x)]), np.array(EDGES, np.int32)
    (entry,) = jaxscan.explain(functools.partial(model, jaxscan.scan), x)
    assert ("minimum<" in entry.source) == is_clamped
    assert_array_equal(model(jaxscan.scan, x), model(lax.scan, x))
