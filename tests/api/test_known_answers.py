"""Inputs that scan libraries get wrong, each also where it crosses vectors, tiles and threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxscan
from jaxscan import cumlogsumexp, cummax, cumprod, cumsum, linear_recurrence

INF, NAN = np.inf, np.nan
BOUNDARIES = (4, 8, 16, 32, 256, 1024, 4096, 8192, 32768, 65536)


def floats(*values):
    return np.array(values, np.float32)


class Placement:
    """Puts a short example among neutral steps, so that on each line it straddles a boundary."""

    def __init__(self, starts, length, axis):
        self.starts, self.length, self.axis = starts, length, axis

    def put(self, values, neutral):
        values = np.asarray(values, np.complex64 if np.iscomplexobj(values) else np.float32)
        lines = np.full((len(self.starts), self.length or len(values)), neutral, values.dtype)
        for line, start in zip(lines, self.starts, strict=True):
            line[start : start + len(values)] = values
        return np.moveaxis(lines, 1, self.axis)

    def expect(self, result, expected, tolerance=0):
        for line, start in zip(np.moveaxis(result, self.axis, 1), self.starts, strict=True):
            assert_allclose(line[start : start + len(expected)], expected, rtol=0, atol=tolerance)

    def gradient(self, function, x, weights):
        cotangent = self.put(weights, 0)
        return jax.vjp(lambda x: function(x, self.axis), x)[1](cotangent)[0]


@pytest.fixture(params=["alone", "rows", "columns"])
def at(request):
    if request.param == "alone":
        return Placement([0], None, 1)
    if request.param == "rows":
        return Placement([n - 2 for n in BOUNDARIES], BOUNDARIES[-1] + 9, 1)
    return Placement([n - k for n in (8, 16, 32, 64, 256, 2048) for k in (1, 2, 3) * 2], 2100, 0)


def test_operand_order(backend, at):
    a, b = at.put([2, 3, 5], 1), at.put([1, 1, 1], 0)
    at.expect(linear_recurrence(a, b, at.axis), [1, 4, 21])
    at.expect(linear_recurrence(a, b, at.axis, reverse=True), [9, 4, 1])


def test_complex_state(backend, at):
    at.expect(linear_recurrence(at.put([1j] * 3, 1), at.put([1, 0, 0], 0), at.axis), [1, 1j, -1])


def test_carried_state(backend, at):
    def run(initial):
        a, b = at.put([0.5, 0.5], 1), at.put([1, 1], 0)
        return linear_recurrence(a, b, at.axis, initial=initial, return_final=True)

    at.expect(run(4.0)[0], [3, 2.5])
    assert jax.grad(lambda initial: run(initial)[1][-1])(4.0) == 0.25


def test_discounted_return(backend, at):
    at.expect(linear_recurrence(0.5, at.put([1, 1, 1], 0), at.axis, reverse=True), [1.75, 1.5, 1])


@pytest.mark.parametrize("length", [1025, 2**18 + 1])
def test_odd_length(backend, length):
    assert_array_equal(linear_recurrence(jnp.ones(length), jnp.ones(length)), np.arange(length) + 1)


def test_product_gradient_at_zeros(backend, at):
    at.expect(at.gradient(cumprod, at.put([2, 0, 3, 0, 5], 1), [1] * 5), [1, 8, 0, 0, 0])


def test_leading_negative_infinity(backend, at):
    x = at.put([-INF, -INF, 0, 0], -INF)
    at.expect(cumlogsumexp(x, at.axis), [-INF, -INF, 0, np.log(2)], 1e-7)
    gradient = at.gradient(cumlogsumexp, x, [1] * 4)
    assert not np.isnan(gradient).any()
    at.expect(gradient, [0, 0, 1.5, 0.5], 1e-6)


def test_masked_gradient(backend, at):
    gradient = at.gradient(cumlogsumexp, at.put([0, 1, -INF, -INF], -INF), [0, 0, 0, 1])
    at.expect(gradient, [1 / (1 + np.e), np.e / (1 + np.e), 0, 0], 1e-6)


def test_nan_policy(backend, at):
    x = at.put([2, NAN, 7], 0)
    at.expect(cummax(x, at.axis), [2, NAN, NAN])
    at.expect(cummax(x, at.axis, nan="ignore"), [2, 2, 7])


@pytest.mark.parametrize(("ties", "expected"), [("last", [1, 1, 1, 1]), ("first", [4, 0, 0, 0])])
def test_gradient_of_ties(backend, at, ties, expected):
    gradient = at.gradient(lambda x, axis: cummax(x, axis, ties=ties), at.put([1] * 4, 0), [1] * 4)
    at.expect(gradient, expected)


def test_exclusive_with_total(backend, at):
    out, final = cumsum(at.put([3, 1, 4], 0), at.axis, exclusive=True, return_final=True)
    at.expect(out, [0, 3, 4])
    assert_array_equal(final, 8)


def test_narrow_accumulator(backend):
    assert cumsum(jnp.full(4096, 0.1, jnp.bfloat16))[-1] == 410


def test_streaming_does_not_stall(backend):
    a, b = jnp.full(1, 255 / 256, jnp.bfloat16), jnp.ones(1, jnp.bfloat16)

    def step(_, state):
        return linear_recurrence(a, b, initial=state, return_final=True)[1]

    assert_allclose(jax.lax.fori_loop(0, 4096, step, jnp.float32(0)), 256, rtol=1e-4)


@pytest.mark.parametrize("shape", [(2**24,), (2**23, 2), (2**19, 32)], ids=str)
@pytest.mark.slow_when_emulated(but=["524288"])
@pytest.mark.usual_tiles
def test_long_accumulation(backend, shape):
    exact = np.arange(1, shape[0] + 1) * np.float64(np.float32(0.1))
    out = np.asarray(cumsum(jnp.full(shape, 0.1, jnp.float32), 0))
    assert np.abs(out.T / exact - 1).max() < 2e-5


def test_long_logsumexp_does_not_stall(backend):
    assert_allclose(cumlogsumexp(jnp.zeros(2**22))[1:], np.log(np.arange(2, 2**22 + 1)), rtol=3e-7)


@pytest.mark.parametrize(("shape", "axis"), [((70000, 2, 3), 1), ((2, 70000), 0)])
def test_launch_limits(backend, shape, axis):
    first, second = np.moveaxis(cumsum(jnp.ones(shape), axis), axis, 0)
    assert_array_equal(first, 1)
    assert_array_equal(second, 2)


@pytest.mark.slow_when_emulated
def test_same_bits_on_every_run(backend):
    x = jnp.asarray(np.random.default_rng(0).normal(size=2**22), jnp.float32)
    assert len({np.asarray(cumsum(x)).tobytes() for _ in range(8)}) == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_nothing_leaks_past_a_reset(backend, reverse):
    check_nothing_leaks(jaxscan, reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_nothing_leaks_past_a_reset_in_the_reference(reverse):
    check_nothing_leaks(jaxscan.reference, reverse)


def check_nothing_leaks(module, reverse):
    order = slice(None, None, -1 if reverse else 1)
    a, b = floats(NAN, INF, NAN, 2)[order], floats(INF, NAN, 1, 3)[order]
    resets = np.array([False, False, True, False])[order]

    def last(a, b):
        return module.linear_recurrence(a, b, resets=resets, reverse=reverse)[order][-1]

    assert jax.jit(last)(a, b) == 5
    da, db = (gradient[order] for gradient in jax.jit(jax.grad(last, (0, 1)))(a, b))
    assert_array_equal(da[2:], [0, 1])
    assert_array_equal(db[2:], [2, 1])


def test_first_gain_is_ignored(backend):
    a, b = floats(NAN, 2), floats(1, 1)
    assert_array_equal(linear_recurrence(a, b), [1, 3])
    assert_array_equal(jax.jit(jax.grad(lambda a: linear_recurrence(a, b).sum()))(a), [0, 1])
    hessian = jax.jit(jax.hessian(lambda a: (linear_recurrence(a, b) ** 2).sum()))
    assert_array_equal(hessian(a), [[0, 0], [0, 2]])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_conversions(backend, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        widened = every.astype(np.float32)
        assert_array_equal(cumsum(every[None], 0, dtype=jnp.float32)[0], widened)
        # Each value, the midpoint above it, and that midpoint's neighbours.
        middle = ((widened[:-1].astype(float) + widened[1:]) / 2).astype(np.float32)
        x = np.concatenate(
            [
                widened,
                middle,
                np.nextafter(middle, INF),
                np.nextafter(middle, -INF),
                floats(65519, 65520, 1e9, 3.4e38),
            ]
        )
        narrowed = np.asarray(cumsum(x[None], 0, dtype=dtype)[0])
        assert_array_equal(narrowed.astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -80), (np.float64, -700)])
def test_logsumexp_keeps_small_terms(backend, x64, dtype, lowest):
    gaps = np.concatenate([np.linspace(lowest, 0, 5001), np.linspace(-2, 0, 5001)]).astype(dtype)
    out = cumlogsumexp(np.stack([np.zeros_like(gaps), gaps]), 0)[1]
    assert_allclose(out, np.log1p(np.exp(gaps.astype(np.longdouble))), rtol=3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logsumexp_keeps_small_terms_in_long_rows(backend, x64, dtype):
    """After a 0, whole columns of terms are from nothing to most of all that is before them."""
    x = np.random.default_rng(0).random((41, 1500)) - np.linspace(1, 21, 41)[:, None]
    x = np.pad(x, ((0, 0), (1, 0))).astype(dtype)
    exact = np.log1p(np.exp(x[:, 1:].astype(np.longdouble)).cumsum(1))
    for exclusive in (False, True):
        out = cumlogsumexp(x, 1, exclusive=exclusive)[:, 1 + exclusive :]
        assert_allclose(out, exact[:, : out.shape[1]], rtol=16 * np.finfo(dtype).eps)


def test_signed_zeros_tie(backend):
    for ties, expected in (("first", [0, 0, 0]), ("last", [0, 1, 2])):
        x = floats(-0.0, 0.0, -0.0)
        values, indices = cummax(x, ties=ties, return_indices=True)
        assert_array_equal(indices, expected)
        assert_array_equal(np.signbit(values), np.signbit(x[expected]))


@pytest.mark.parametrize("reverse", [False, True])
def test_logsumexp_of_long_rows_with_peaks_and_specials(backend, reverse):
    """A row is weighed against its peak so far, a square of vectors at a time."""
    length = 4683
    x = np.random.default_rng(0).normal(size=(24, length)).astype(np.float32)
    for row, place in enumerate((0, 1, 7, 8, 63, 64, 511, 512, 3001, length - 1)):
        x[row, place], x[10 + row, place] = np.nan, np.inf
    x[20], x[21], x[22] = np.arange(length) * 100, np.linspace(0, -200, length), x[22] * 30
    x[23, :700] = x[23, -700:] = x[23, ::2] = -np.inf
    order = slice(None, None, -1 if reverse else 1)
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x[:, order].astype(float), 1)[:, order]
    eps = np.finfo(np.float32).eps
    np.testing.assert_allclose(
        jaxscan.cumlogsumexp(x, 1, reverse=reverse), expected, 8 * eps, 8 * eps
    )


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_the_lowest_integer_has_the_greatest_magnitude(backend, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.max, limits.min, 3], dtype)
    for module in (jaxscan, jaxscan.reference):
        assert module.reduce(x, "absmax", return_indices=True)[1] == 1
        assert module.reduce(x, "absmax") == limits.min  # As in `jnp.abs`, it wraps.
