"""One problem alone runs as scalar code, which has functions of its own on the CPU."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxscan
from tests.support.loops import mapped

SPECIAL = [0.0, -0.0, 1, -1, 3.5, -2.5, np.inf, -np.inf, np.nan]


def in_scalars(function, *arrays):
    def run(*arrays):
        return mapped(function)(jaxscan.scan, *arrays)

    assert jaxscan.explain(run, *arrays)[0].schedule.vector == 1
    return np.asarray(run(*arrays))


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_extrema_keep_nans_and_order_the_zeros(generated, x64, dtype):
    def extrema(x, y):
        pairs = [(x, y), (x, 0.0), (x, -0.0), (x, -np.inf), (x, np.inf)]
        return [jnp.abs(x), *(f(*pair) for pair in pairs for f in (jnp.maximum, jnp.minimum))]

    x, y = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T
    ours, theirs = in_scalars(extrema, x, y), np.asarray(extrema(x, y))
    assert_array_equal(ours, theirs)
    assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.optimised
def test_the_logarithm_is_good_to_2_ulp(generated):
    limits = np.finfo(np.float32)
    spread = np.geomspace(float(limits.tiny), float(limits.max), 5000)
    x = np.concatenate([SPECIAL, spread, np.linspace(0.5, 2, 5000)], dtype=np.float32)
    with np.errstate(all="ignore"):
        assert_allclose(in_scalars(jnp.log, x), np.log(x.astype(np.float64)), 2 * limits.eps)
