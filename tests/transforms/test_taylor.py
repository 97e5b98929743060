"""`jax.experimental.jet`, against derivatives of the reference that are taken one at a time."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.jet import jet

import jaxscan
from tests.support.custom import normal
from tests.support.tolerance import assert_close, expect

FUNCTIONS = {
    **{
        name: lambda module, x, name=name: getattr(module, name)(x)
        for name in ("cumsum", "cumprod", "cummax", "cumlogsumexp")
    },
    "indices": lambda module, x: module.cummin(x, return_indices=True)[0],
    "linear_recurrence": lambda module, x: module.linear_recurrence(x, x, reverse=True),
    "reduce": lambda module, x: module.reduce(x, "norm2"),
    "associative_scan": lambda module, x: module.associative_scan(lambda p, q: p + q + p * q, x),
    "fuse": lambda module, x: jaxscan.fuse(lambda x: jnp.sin(module.cumsum(x * x)))(x),
}


def derivative(function):
    return lambda t: jax.jvp(function, (t,), (1.0,))[1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_order(native, name):
    x, velocity, acceleration = normal(3, 5)

    def by_the_reference(x, velocity, acceleration):
        def along_the_path(t):
            return FUNCTIONS[name](jaxscan.reference, x + velocity * t + acceleration * t**2 / 2)

        first = derivative(along_the_path)
        return along_the_path(0.0), [first(0.0), derivative(first)(0.0)]

    expected = expect(by_the_reference, x, velocity, acceleration)
    value, series = jet(
        functools.partial(FUNCTIONS[name], jaxscan), (x,), ((velocity, acceleration),)
    )
    assert_close((value, list(series)), expected)
