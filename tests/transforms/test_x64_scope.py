"""Calls inside `jax.enable_x64`, in a program that is transformed and lowered outside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxscan

X = np.array([1e8, 1, -1e8], np.float32)  # Its sum is 0 in float32.
TOTALS = {
    "cumsum": lambda x: jaxscan.cumsum(x * 2)[-1] / 2,
    "linear_recurrence": lambda x: jaxscan.linear_recurrence(1.0, x * 2)[-1] / 2,
    "reduce": lambda x: jaxscan.reduce(x * 2, "sum") / 2,
    "associative_scan": lambda x: jaxscan.associative_scan(lambda p, q: (p * 2 + q * 2) / 2, x)[-1],
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", TOTALS)
def test_float64_in_a_float32_program(native, name, fused):
    @jax.jit
    def total(x):
        with jax.enable_x64():
            function = jaxscan.fuse(TOTALS[name]) if fused else TOTALS[name]
            return function(x.astype(jnp.float64)).astype(jnp.float32)

    assert total(X) == 1
    assert_array_equal(jax.vmap(total)(np.stack([X, 2 * X])), [1, 2])
    assert jax.jvp(total, (X,), (X,))[1] == 1
    assert_array_equal(jax.grad(total)(X), np.ones(3))
