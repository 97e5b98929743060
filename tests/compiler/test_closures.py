"""Arrays that a combine closes over: when they are read, and when they cause a compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxscan
from tests.support.internals import registry
from tests.support.meshes import mesh_of


def grown(rate, x):
    """1 + rate * result is the running product of 1 + rate * x."""
    return jaxscan.associative_scan(lambda p, q: p + q + rate * p * q, x)


@pytest.mark.parametrize("width", [3, 100, 5000])  # Passed as data, built in, and too large for it.
def test_a_later_change_to_a_numpy_array_is_not_seen(generated, width):
    rate = np.full((1, width + 1), 0.5, np.float32)[:, 1:]
    out, pullback = jax.vjp(lambda x: grown(rate, x), jnp.ones((2, width)))
    out.block_until_ready()
    rate[:] = 100
    assert_allclose(pullback(jnp.ones_like(out))[0][1], 1.5)


def test_a_change_before_the_next_call_is_seen(generated):
    rate = np.full((1, 3), 0.5, np.float32)

    def combine(p, q):
        return p + q + rate * p * q

    assert_allclose(jaxscan.associative_scan(combine, jnp.ones((2, 3)))[1], 2.5)
    rate[:] = 2
    assert_allclose(jaxscan.associative_scan(combine, jnp.ones((2, 3)))[1], 4)


@pytest.mark.parametrize("shape", [(), (1, 4)], ids=str)
def test_each_value_of_a_small_array_shares_one_kernel(generated, monkeypatch, shape):
    x = np.full((100, 4), 0.01, np.float32)
    grown(jnp.full(shape, 0.1, jnp.float32), x)
    monkeypatch.setattr(registry.lookup("cpu").toolchain, "_build", pytest.fail)
    for rate in (0.3, 0.7):
        exact = (np.cumprod(1 + rate * x.astype(float), 0) - 1) / rate
        assert_allclose(grown(jnp.full(shape, rate, jnp.float32), x), exact, rtol=1e-5)


def test_a_small_array_may_be_on_another_device(generated):
    first, second, *_ = jax.devices("cpu")
    rate, x = jax.device_put(0.5, second), jax.device_put(np.ones(2, np.float32), first)
    assert grown(rate, x).tolist() == [1, 2.5]
    spread = jax.device_put(x, NamedSharding(mesh_of((2,)), P("x")))
    assert grown(rate, spread).tolist() == [1, 2.5]


def test_a_closure_passes_a_transfer_guard(generated):
    x = jnp.ones(2)
    with jax.transfer_guard("disallow"):
        out = grown(np.array([0.5], np.float32), x)
    assert out.tolist() == [1, 2.5]
