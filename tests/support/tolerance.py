"""Compares arrays element by element, each within the error that rounding can cause in it.

An element that is a sum may be far smaller than its terms, and its rounding error is in proportion
to the terms. So each element has a *scale*, and may be wrong by a tolerance times that scale. One
scale for a whole array would let any error pass in its small elements.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import reference_cache
from tests.support.oracle import wide

_PERTURBED_RUNS = 6


@dataclasses.dataclass(frozen=True)
class Expected:
    """A tree of correct values, and a tree of the same structure with their scales."""

    values: object
    scales: object

    def map(self, function):
        """Selects or rearranges elements. `function` takes a tree and returns one."""
        return Expected(function(self.values), function(self.scales))

    @classmethod
    def normwise(cls, values):
        """Gives every element the scale of the largest one in its array."""
        return cls(values, jax.tree.map(lambda _: np.array(np.inf), values))


def is_inexact(x):
    return x.dtype != jax.dtypes.float0 and jnp.issubdtype(x.dtype, jnp.inexact)


def _widened(x):
    return np.asarray(x).astype(wide(x.dtype))


def _underflow(dtype):
    """The least scale. Arithmetic flushes subnormal terms to zero, but float16 is only stored."""
    info = jnp.finfo(dtype)
    return float(info.tiny) / (1 if dtype == np.float16 else float(info.eps))


def expect(function, *args):
    """Runs a trusted function, and measures the scale of each element of its results.

    The function is compiled once, and run again with every input changed at random by a few
    roundings. The most that an element moves, over the relative size of the change, is about the
    size of the terms that it is made of. This estimates its componentwise condition number.
    """
    function = function if hasattr(function, "lower") else jax.jit(function)
    with reference_cache.storing():
        values = jax.device_get(function(*args))
    inputs = [x for x in jax.tree.leaves(args) if hasattr(x, "dtype") and is_inexact(x)]
    eps = max((float(jnp.finfo(jnp.result_type(x.dtype)).eps) for x in inputs), default=1)
    change = 2 * eps if eps > 1e-4 else 16 * eps
    random = np.random.default_rng(0)

    def perturb(x):
        if not any(x is array for array in inputs):
            return x
        return (_widened(x) * (1 + change * random.normal(size=x.shape))).astype(x.dtype)

    def scale(value, *others):
        if not is_inexact(value):
            return np.zeros(value.shape)
        moves = [np.abs(_widened(other) - _widened(value)) for other in others]
        return np.abs(_widened(value)) + np.max(moves, 0) / change

    with np.errstate(all="ignore"):
        runs = [function(*jax.tree.map(perturb, args)) for _ in range(_PERTURBED_RUNS)]
        return Expected(values, jax.tree.map(scale, values, *runs))


@np.errstate(invalid="ignore")
def assert_close(actual, expected, tolerance=1e-5):
    """Checks the structure, shapes, types and elements of a tree of arrays.

    `expected` is an `Expected`, or else a plain tree, whose elements are their own scales. No scale
    counts for more than the largest element of its array, as one that is measured at a tie or a
    jump of the function could be of any size. Only an array of zeros is allowed no underflow.
    """
    if not isinstance(expected, Expected):
        expected = Expected(expected, expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected.values)
    leaves = map(jax.tree.leaves, (actual, expected.values, expected.scales))
    for number, (x, y, scale) in enumerate(zip(*leaves, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if x.dtype == jax.dtypes.float0:
            continue
        if not is_inexact(x):
            np.testing.assert_array_equal(x, y)
            continue
        least = _underflow(x.dtype)
        x, y = _widened(x), _widened(y)
        finite = np.isfinite(y)
        np.testing.assert_array_equal(x[~finite], y[~finite])
        largest = np.max(np.abs(y), initial=0, where=finite)
        scales = np.broadcast_to(np.abs(_widened(scale)), y.shape)
        allowed = tolerance * (np.fmin(scales, largest) + (least if largest else 0))
        wrong = finite & ~(np.abs(x - y) <= allowed)
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"In leaf {number}, {wrong.sum()} of {wrong.size} elements are wrong. At {first} "
                f"it has {x[first]}, which should be within {allowed[first]:.3g} of {y[first]}."
            )


def assert_same(ours, theirs, *args, tolerance=1e-5):
    """Compiles both functions, and compares their results. `theirs` is the trusted one."""
    assert_close(jax.jit(ours)(*args), expect(theirs, *args), tolerance)


def assert_near(actual, expected, tolerance=1e-5):
    """Measures each error against the largest element of its array."""
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, atol=tolerance * np.abs(y).max(initial=0), rtol=0)
