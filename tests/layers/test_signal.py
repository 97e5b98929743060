"""The filters agree with SciPy's, and their derivatives with those of the reference."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import jaxscan
from tests.support.covering import sweep
from tests.support.loops import normal
from tests.support.tolerance import assert_near
from tests.support.transforms import assert_same_derivatives

SOS = scipy.signal.butter(5, 0.2, output="sos")  # One of its sections is of the first order.
_FILTERS = {
    "recursive": scipy.signal.butter(3, 0.3),
    "unnormalised": ([1.0, 2.0], [4.0, -1.0, 0.5, 0.25]),
    "fir": (scipy.signal.firwin(41, 0.3), 2.0),
    "gain": (3, 2),
    "complex": ([1, 1j], [1, -0.5j]),
}


@pytest.mark.slow_when_emulated(but=("fir-1",))
@pytest.mark.parametrize(
    ("name", "axis"),
    sweep(
        itertools.product([x for x in _FILTERS if x != "gain"], (0, 1, -1)),
        [("unnormalised", 0), ("fir", 1), ("complex", -1)],
    ),
)
def test_lfilter(generating, name, axis):
    (b, a), x = _FILTERS[name], normal(19, 50, 3)
    shape = [19, 1, 3]
    shape[axis] = max(np.size(a), np.size(b)) - 1
    zi = normal(*shape, seed=1)
    expected = scipy.signal.lfilter(b, a, x, axis, zi)
    for module in (jaxscan, jaxscan.reference):
        assert_near(module.signal.lfilter(b, a, x, axis, zi), expected)


@pytest.mark.slow_when_emulated
def test_a_long_fir_filter_runs_its_blocks_side_by_side(generating):
    b, x, zi = np.float32([1, -2, 3, 0.5]), normal(9001, 2), normal(3, 1, seed=1)
    x[5118, 1] = np.nan  # It must reach into the next block, and no further than the taps.
    function = functools.partial(jaxscan.signal.lfilter, axis=0)
    for ours, scipys in zip(
        function(b, 2, x, zi=zi), scipy.signal.lfilter(b, 2, x, 0, zi), strict=True
    ):
        np.testing.assert_allclose(ours, scipys, atol=2e-6)
    assert jaxscan.explain(lambda x: function(b, 2, x), x)[0].view[-1] == (512 + 3, "steps")

    def with_feedback(b, x, zi):
        return jaxscan.reference.signal.lfilter(b, [2, 0], x, 0, zi)

    assert_same_derivatives(
        lambda b, x, zi: function(b, 2, x, zi=zi), with_feedback, b, np.nan_to_num(x), zi
    )


def test_a_gain_and_a_signal_of_no_samples(module):
    assert module.signal.lfilter(*_FILTERS["gain"], [2, 4]).tolist() == [3, 6]
    y, final = module.signal.lfilter([1, 1], [1, 0.5], np.zeros(0), zi=[2.0])
    assert (y.shape, final.tolist()) == ((0,), [2])


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    ("axis", "dtype"), sweep(itertools.product((0, 1, -1), ("f4", "c8")), [(1, "c8")])
)
def test_sosfilt(generating, axis, dtype):
    x, shape = normal(19, 50, 3, dtype=np.dtype(dtype)), [19, 50, 3]
    shape[axis] = 2
    zi = normal(len(SOS), *shape)
    for module in (jaxscan, jaxscan.reference):
        assert_near(module.signal.sosfilt(SOS, x, axis, zi), scipy.signal.sosfilt(SOS, x, axis, zi))


@pytest.mark.parametrize(
    ("padtype", "padlen"), [("odd", None), ("even", 7), ("constant", None), (None, 3), ("odd", 0)]
)
def test_sosfiltfilt(generated, padtype, padlen):
    """Under `jit`, the default `padlen` depends on traced values."""
    x = normal(40, 3) + 5
    function = functools.partial(jaxscan.signal.sosfiltfilt, axis=0, padtype=padtype, padlen=padlen)
    for way in (function, jax.jit(function)):
        assert_near(way(SOS, x), scipy.signal.sosfiltfilt(SOS, x, 0, padtype, padlen))


@pytest.mark.slow_when_emulated(but=("lfilter",))
@pytest.mark.parametrize(
    "name", ["lfilter", "sosfilt", pytest.param("sosfiltfilt", marks=pytest.mark.ci)]
)
def test_derivatives_of_a_batch_of_filters(generating, name):
    designs = [
        scipy.signal.butter(3, x, output="ba" if name == "lfilter" else "sos") for x in (0.2, 0.4)
    ]
    coefficients = np.float32(designs)

    def program(module, coefficients, x, zi):
        def one(c):
            if name == "sosfiltfilt":
                return module.signal.sosfiltfilt(c, x)
            if name == "sosfilt":
                return module.signal.sosfilt(c, x, zi=zi[:4].reshape(2, 1, 2) * jnp.ones((1, 3, 1)))
            return module.signal.lfilter(*c, x, zi=zi[None, :3])

        return jax.vmap(one)(coefficients)

    ours, theirs = (functools.partial(program, x) for x in (jaxscan, jaxscan.reference))
    assert_same_derivatives(ours, theirs, coefficients, normal(3, 50), normal(4), tolerance=5e-5)


def test_the_gradient_of_the_coefficients_is_scipys_slope(generated, x64):
    (b, a), x, step = _FILTERS["unnormalised"], normal(60, dtype="f8"), 1e-6
    slopes = [
        np.subtract(*(np.square(scipy.signal.lfilter(b, a + d, x)).sum() for d in (e, -e)))
        / (2 * step)
        for e in step * np.eye(4)
    ]
    gradient = jax.grad(lambda a: jnp.square(jaxscan.signal.lfilter(b, a, x)).sum())(np.array(a))
    np.testing.assert_allclose(gradient, slopes, rtol=1e-7)


@pytest.mark.optimised
@pytest.mark.parametrize(("name", "cutoff"), [("lfilter", 0.02), ("sosfilt", 0.002)])
def test_narrow_filters_are_as_accurate_as_a_float32_loop(generating, name, cutoff):
    """SciPy's float32 filter is such a loop. All three have the same rounded coefficients."""
    design = np.float32(scipy.signal.butter(4, cutoff, output="ba" if name == "lfilter" else "sos"))
    design, x = design if name == "lfilter" else design[None], normal(8, 20_000)
    exact = getattr(scipy.signal, name)(*design.astype("f8"), x.astype("f8"))
    ours, loop = (getattr(module, name)(*design, x) for module in (jaxscan.signal, scipy.signal))
    assert ours.dtype == loop.dtype == np.float32
    assert np.std(np.asarray(ours) - exact) <= 1.1 * np.std(loop - exact)


@pytest.mark.parametrize(
    ("order", "band", "size"),
    [(16, 0.002, 1), (24, 0.004, 1), (8, 0.01, 1e-24), (14, (0.3, 0.301), 1)],
)
def test_a_tiny_gain_is_not_flushed_to_zero(order, band, size):
    kind = "band" if np.ndim(band) else "low"
    sos = scipy.signal.butter(order, band, kind, output="sos")
    x = np.float32(size * np.cos(np.pi * np.mean(band) * np.ndim(band) * np.arange(30_000)))
    for name in ("sosfilt", "sosfiltfilt"):
        function, expected = (
            getattr(module, name) for module in (jaxscan.reference.signal, scipy.signal)
        )
        # Only a gain that float32 holds can be traced.
        for way in (function, jax.jit(function))[: 1 + (sos[0, 0] > 1e-42)]:
            np.testing.assert_allclose(way(sos, x), expected(sos, x), atol=0.03 * size)


@pytest.mark.parametrize("gain", [-(2.0**-135), 1j * 2.0**-135])
def test_traced_subnormal_numerator(module, gain):
    sos = np.array([[gain, gain / 2, 0, 1, 0, 0], [2.0**120, 0, 0, 1, -0.5, 0]])
    x = normal(20)
    assert_near(jax.jit(module.signal.sosfilt)(sos, x), scipy.signal.sosfilt(sos, x))


def test_streaming_with_a_tiny_gain(generated):
    sos, x = scipy.signal.butter(16, 0.002, output="sos"), np.ones(8000, "f4")
    first, state = jaxscan.signal.sosfilt(sos, x[:4000], zi=np.zeros((8, 2)))
    rest, _ = jaxscan.signal.sosfilt(sos, x[4000:], zi=state)
    np.testing.assert_array_equal(np.concatenate([first, rest]), jaxscan.signal.sosfilt(sos, x))
    _, expected = scipy.signal.sosfilt(sos, x[:4000], zi=np.zeros((8, 2)))
    np.testing.assert_allclose(state, expected, rtol=0.03)
    with pytest.raises(ValueError, match="state is too small for float32"):
        jaxscan.signal.sosfilt(
            scipy.signal.butter(24, 0.002, output="sos"), x, zi=np.zeros((12, 2))
        )


def filter_unscaled(sos, x):
    """Applies the sections one by one with `lfilter`, which never rescales them."""
    for section in sos:
        x = jaxscan.reference.signal.lfilter(section[:3], section[3:], x)
    return x


def filter_unscaled_both_ways(sos, x):
    """Each pass starts in a steady state, which a long constant prefix sets up."""
    for _ in range(2):
        x = filter_unscaled(sos, jnp.concatenate([jnp.full(100, x[0]), x]))[100:][::-1]
    return x


@pytest.mark.parametrize("name", ["sosfilt", "sosfiltfilt"])
@pytest.mark.parametrize("dtype", sweep(["f4", "f8", "c8", "f2"], ["f4"]))
def test_gradient_with_zero_or_tiny_numerators(generated, name, dtype):
    """Each row has the sections' gains. The loss is scaled so that cotangents are small too."""
    gains = [(0, 1, 1), (1, 0, 1), (1, 1, 0), (0, 0, 1), (0, 0, 0)]
    if dtype != "f2":
        gains += [(1e-25, 1, 1), (1, 1e-25, 1), (1e-25, 0, 1e25), (1e25, 1e-25, 1)]
    scale, tolerance = (1, 4e-3) if dtype == "f2" else (1e-12, 1e-4)
    sos = np.tile([0.5, 0.25, 0.125, 1, -0.5, 0.125], (len(gains), 3, 1))
    sos[..., :3] *= np.array(gains)[..., None]
    sos, x = sos.astype(dtype), (2 + normal(30)).astype(dtype)
    if name == "sosfilt":
        function, reference = jaxscan.signal.sosfilt, filter_unscaled
    else:
        function = functools.partial(jaxscan.signal.sosfiltfilt, padtype=None)
        reference = filter_unscaled_both_ways

    def compute_gradients(function, sos, x):
        gradient = jax.grad(lambda sos: scale * function(sos, x).real.sum())
        return np.asarray(jax.jit(jax.vmap(gradient))(sos))

    with jax.enable_x64(dtype == "f8"):
        actual = compute_gradients(function, sos, x)
    with jax.enable_x64(True):
        wide = np.promote_types(dtype, "f8")
        expected = compute_gradients(reference, sos.astype(wide), x.astype(wide))
    bound = tolerance * abs(expected[..., :3]).max(-1, keepdims=True) + 1e-34
    np.testing.assert_array_less(
        abs(actual - expected)[..., :3], np.broadcast_to(bound, (len(gains), 3, 3))
    )


@pytest.mark.parametrize(
    "gains", [(0, 2, 1), (2, 0, 1), (0, 0, 0), (1e-35, 1, 1), (1e20, 1, 1e-20)]
)
def test_initial_state_with_zero_or_tiny_numerators(module, gains):
    sos, x, zi = SOS.copy(), normal(20), 1e6 * normal(3, 2)
    sos[:, :3] *= np.array(gains)[:, None]
    for function in (module.signal.sosfilt, jax.jit(module.signal.sosfilt)):
        assert_near(function(sos, x, zi=zi), scipy.signal.sosfilt(sos, x, zi=zi))


def test_gain_outside_float32_in_any_section(module):
    sos, x = SOS.copy(), normal(40)
    sos[:, :3] *= np.array([1e50, 1, 1e-50])[:, None]
    for name in ("sosfilt", "sosfiltfilt"):
        assert_near(getattr(module.signal, name)(sos, x), getattr(scipy.signal, name)(SOS, x))
    with pytest.raises(ValueError, match="state is too large for float32"):
        module.signal.sosfilt(sos, x, zi=np.zeros((3, 2)))


@pytest.mark.parametrize("a", [[2.0], [2.0, -1.0]])
def test_lfilter_with_zero_numerator(generated, a):
    b, x, zi = np.zeros(3, "f4"), normal(20), normal(2)
    assert_near(jaxscan.signal.lfilter(b, a, x, zi=zi), scipy.signal.lfilter(b, a, x, zi=zi))
    gradient = jax.grad(lambda b: jaxscan.signal.lfilter(b, a, x).sum())(b)
    assert_near(gradient, np.array([scipy.signal.lfilter(row, a, x).sum() for row in np.eye(3)]))


def test_values_outside_32_bits(module):
    for size in (1e-50, 1e40):
        y = module.signal.lfilter([size], [size, size / 2], np.ones(3, ">f4"))
        assert y.tolist() == [1, 0.5, 0.75]
    x, identity = np.full(9, 3 << 31), [1, 0, 0, 1, 0, 0]
    for name, design in (("lfilter", (1, 1)), ("sosfilt", [identity]), ("sosfiltfilt", [identity])):
        assert getattr(module.signal, name)(*design, x).tolist() == x.tolist()
    with pytest.raises(ValueError, match="pole at z = 1 once it is rounded to float32"):
        module.signal.sosfiltfilt(
            scipy.signal.butter(2, 1, "high", fs=48000, output="sos"), x, padlen=3
        )


def test_types(generated):
    b, a = np.float16([1]), np.float16([1, -1])
    y, final = jaxscan.signal.lfilter(b, a, np.ones(4096, "f2"), zi=np.zeros(1, "f2"))
    assert (y.dtype, y[-1], final.dtype) == (np.float16, 4096, np.float32)
    assert jaxscan.signal.lfilter([1], [2, -2], [1, 2, 3]).tolist() == [0.5, 1.5, 3]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("lfilter", ([1], [0, 1], [1.0]), r"a\[0\] == 0"),
        ("lfilter", ([], [1, 1], [1.0]), "b is not a non-empty 1d array"),
        ("lfilter", ([1], [[1, 1]], [1.0]), "a is not a non-empty 1d array"),
        ("lfilter", ([1], [1], 1.0), "x must be at least 1-D"),
        ("lfilter", ([1], [1, 1], [1.0], 3), "axis"),
        ("lfilter", ([1, 1], [1], [[1.0]], -1, [1.0]), "x and zi must match"),
        ("lfilter", ([1], [1, 1, 1], [1.0], -1, [1.0]), "Unexpected shape for zi"),
        ("sosfilt", (SOS[None], [1.0]), "must be 2D"),
        ("sosfilt", (SOS[:, :5].copy(), [1.0]), r"shape \(n_sections, 6\)"),
        ("sosfilt", (2 * SOS, [1.0]), "should be all ones"),
        ("sosfilt", (SOS, [1.0], -1, np.ones((2, 3))), "Invalid zi shape"),
        ("sosfiltfilt", (SOS, np.ones(18)), "greater than padlen, which is 18"),
        ("sosfiltfilt", (SOS, np.ones(99), -1, "wrap"), "Unknown value 'wrap'"),
        ("sosfiltfilt", ([1, 0, 0, 1, -1, 0], np.ones(99)), "Filter not stable"),
    ],
)
def test_errors_are_scipys(name, arguments, message):
    for module in (jaxscan.signal, jaxscan.reference.signal, scipy.signal):
        with pytest.raises(ValueError, match=None if module is scipy.signal else message):
            getattr(module, name)(*arguments)
