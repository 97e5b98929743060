"""Offsets past 32 bits. The types are narrow, and most operands broadcast, to save memory."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxscan

pytestmark = [pytest.mark.slow, pytest.mark.huge]


@pytest.fixture(autouse=True)
def _not_emulated(request):
    if request.node.callspec.params["backend"].name == "emulator":
        pytest.skip("too slow there: test_cuda_stress.py takes a scan's far tiles one at a time")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_more_than_2_to_the_32_elements(backend, axis):
    shape = (1031, 2053, 2039)
    a = jnp.zeros((shape[0], 1, shape[2]), jnp.bfloat16).at[-1].set(0.5)
    b = (jnp.arange(shape[1]) % 7).astype(jnp.bfloat16)[None, :, None]
    out = np.asarray(jaxscan.linear_recurrence(a, b, axis))
    assert out.size > 2**32
    assert_array_equal(out[-1:], jaxscan.reference.linear_recurrence(a[-2:], b, axis)[-1:])
    assert_array_equal(out[-2], np.broadcast_to(b[0], shape[1:]))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_row_longer_than_2_to_the_31(backend, reverse):
    length = 2**31 + 1001
    marks = np.array([5, 2**30, 2**31 + 5, length - 3])
    x = np.zeros(length, jnp.bfloat16)
    x[marks] = 1
    out, final = jaxscan.cumsum(x, reverse=reverse, return_final=True)
    probes = np.concatenate([marks - 1, marks, marks + 1])
    counted = marks >= probes[:, None] if reverse else marks <= probes[:, None]
    assert_array_equal(np.asarray(out)[probes].astype(int), counted.sum(1))
    assert final == 4


@pytest.mark.parametrize("axis", [(0, 2), (1,), None])
def test_a_reduction_of_more_than_2_to_the_32_elements(backend, axis):
    x = np.zeros((1031, 2053, 2039), bool)
    x[-1, -2, -3:] = x[0, -2, -1] = True
    assert_array_equal(jaxscan.reduce(x, "sum", axis), np.count_nonzero(x, axis))
