"""Rounding error on the inputs that are worst for it, against exact results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxscan
from benchmarks.combines import MODELS
from tests.support.custom import normal
from tests.support.tolerance import assert_close

EPS = np.finfo(np.float32).eps
HALVES = [jnp.bfloat16, jnp.float16]
# As (outer, length, inner): one line, rows, a few columns, and panels of several widths.
LAYOUTS = [
    *((1, 80_000, 1), (3, 700, 1), (1100, 120, 1), (1, 40_000, 2), (1, 30_000, 3)),
    *((1, 10_000, 16), (1, 5000, 40), (1, 1000, 300), (2, 64, 300)),
]


def check_flat_sums(cumsum, shape, reverse):
    """Equal terms all round the same way, so a loop's error grows with its length."""
    x = np.full(shape, 0.1, np.float32)
    exact = np.cumsum(x, 1, dtype=float)
    assert_allclose(cumsum(x), exact[:, ::-1] if reverse else exact, rtol=6 * EPS)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
@pytest.mark.usual_tiles
def test_cumsum_of_a_flat_signal(backend, shape, reverse):
    check_flat_sums(lambda x: jaxscan.cumsum(x, 1, reverse=reverse), shape, reverse)


@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
@pytest.mark.usual_tiles
def test_other_sums_of_a_flat_signal(backend, shape):
    unbroken = np.zeros(shape[1], bool)
    check_flat_sums(lambda x: jaxscan.cumsum(x, 1, resets=unbroken), shape, False)
    check_flat_sums(lambda x: jaxscan.cumsum(x * 1j, 1).imag, shape, False)
    x = np.full(shape, 0.1, np.float32)
    assert_allclose(jaxscan.reduce(x, "sum", 1), x.sum(1, dtype=float), rtol=6 * EPS)


@pytest.mark.parametrize("shape", [LAYOUTS[0], LAYOUTS[6]], ids=str)
@pytest.mark.usual_tiles
def test_a_fused_cumsum_of_a_flat_signal(generating, shape):
    check_flat_sums(jaxscan.fuse(lambda x: jaxscan.cumsum(x * 2, 1) / 2), shape, False)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(4096,), (4096, 32)], ids=str)
@pytest.mark.slow_when_emulated(but=["bfloat16"])
def test_a_cast_back_to_16_bits_leaves_the_state_wide(generating, dtype, shape):
    def add(earlier, later):
        return (earlier.astype(jnp.float32) + later.astype(jnp.float32)).astype(dtype)

    def disguised(earlier, later):  # It is not recognised as a built-in sum.
        return add(2 * earlier, 2 * later) / 2

    x = np.full(shape, 0.1, dtype)
    for combine in (add, disguised):
        ours = np.asarray(jaxscan.associative_scan(combine, x), float)
        assert_allclose(ours, np.cumsum(x.astype(float), 0), rtol=float(jnp.finfo(dtype).eps))


def test_a_cast_of_a_wide_value_to_16_bits_still_rounds(generated):
    def rounded(earlier, later):
        return earlier + later.astype(jnp.bfloat16).astype(jnp.float32)

    x = np.array([0, 1 + 2**-12], np.float32)
    assert_array_equal(jaxscan.associative_scan(rounded, x), [0, 1])


def test_a_cast_still_rounds_for_a_comparison_or_a_wider_result(generated):
    def combine(earlier, later):
        nudged = (later[0].astype(jnp.float32) + 2**-12).astype(jnp.bfloat16)
        return nudged, nudged.astype(jnp.float32), nudged == later[0]

    elems = jnp.ones(2, jnp.bfloat16), jnp.ones(2), jnp.ones(2, bool)
    assert [x[1] for x in jaxscan.associative_scan(combine, elems)] == [1, 1, True]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.slow_when_emulated
def test_a_16_bit_gradient_is_rounded_only_once(generating, dtype):
    def gradient(x):
        def loss(x):
            return jaxscan.associative_scan(MODELS["hmm"].combine, x)[-1].astype("f4").sum()

        return np.asarray(jax.jit(jax.grad(loss))(x), float)

    x = normal(512, 2, 2).astype(dtype)
    wide = gradient(x.astype("f4"))
    assert np.linalg.norm(gradient(x) - wide) < float(jnp.finfo(dtype).eps) * np.linalg.norm(wide)


def small_terms(module):
    def both(x):
        return 2 * module.cumlogsumexp(x * 1.5, 1)[:, 1], 2 * module.reduce(x * 1.5, "logsumexp", 1)

    return both


SMALL = np.array([[0, -20], [-20, 0]], np.float32)


def test_logsumexp_keeps_a_term_far_below_the_peak(module):
    assert_allclose(small_terms(module)(SMALL), np.full((2, 2), 2 * np.exp(-30)), rtol=1e-5)


@pytest.mark.slow_when_emulated
def test_fused_logsumexp_keeps_it_too(generating):
    ours = jaxscan.fuse(small_terms(jaxscan))(SMALL)
    assert_allclose(ours, np.full((2, 2), 2 * np.exp(-30)), rtol=1e-5)


def test_the_reference_logsumexp_has_the_derivatives_of_the_formula():
    x = jnp.array([0.5, 2.0, 2.0, -1.0])
    ours = jax.hessian(lambda x: jaxscan.reference.reduce(x, "logsumexp"))(x)
    assert_close(ours, jax.hessian(lambda x: lax.log(jnp.exp(x).sum()))(x))
