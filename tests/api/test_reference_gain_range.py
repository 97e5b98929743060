"""Derivatives of the reference's products and recurrences, for gains of extreme magnitude."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxscan import reference

EXPONENTS = [[100, 0, -70, -70, 70, 0, 0, 0], [69, -55, -98, -14, 63, 75, 50, -104]]


def multiply_by_cumprod(x):
    return reference.cumprod(x)[-1]


def multiply_in_reverse(x):
    return reference.cumprod(x[:0:-1], initial=x[0], reverse=True, return_final=True)[1]


def multiply_by_recurrence(x):
    return reference.linear_recurrence(x, jnp.zeros_like(x).at[0].set(x[0]))[-1]


@pytest.mark.parametrize(
    "multiply", [multiply_by_cumprod, multiply_in_reverse, multiply_by_recurrence]
)
def test_gradient_of_extreme_factors(multiply):
    """Every prefix product and suffix product is a normal float32."""
    compute_gradient = jax.jit(jax.grad(multiply))
    for x in 2.0 ** np.array(EXPONENTS):
        assert_allclose(compute_gradient(x.astype(np.float32)), x.prod() / x, rtol=1e-6)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("multiply", [multiply_by_cumprod, multiply_by_recurrence])
def test_hessian(multiply, differentiate):
    x = np.float32([2, -3, 0.5, 5])
    expected = x.prod() / np.outer(x, x) * (1 - np.eye(4))
    assert_allclose(jax.jit(differentiate(jax.grad(multiply)))(x), expected, rtol=1e-6)


def test_recurrence_is_transposable_in_terms():
    gains = np.float32([2, -3, 0.5, 5])
    transpose = jax.linear_transpose(lambda b: reference.linear_recurrence(gains, b), gains)
    assert_allclose(transpose(np.float32([0, 0, 0, 1]))[0], [-7.5, 2.5, 5, 1])


@pytest.mark.parametrize("multiply", [multiply_by_cumprod, multiply_by_recurrence])
def test_gradient_with_symbolic_length(multiply):
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(jax.grad(multiply)))(argument)
    for x in 2.0 ** np.array(EXPONENTS):
        assert_allclose(exported.call(x.astype(np.float32)), x.prod() / x, rtol=1e-6)
