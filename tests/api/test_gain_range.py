"""Recurrences and products whose partial products leave the range of floats, against a loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxscan
from jaxscan import Schedule

LENGTH = 704
TYPES = ["float32", "bfloat16", "float64", "complex64", "complex128"]


def make_lines(dtype):
    """Returns gains and terms as [line, step]. Powers of two keep every grouping exact."""
    info = jnp.finfo(dtype)
    unit = 2.0 ** (info.maxexp // 128)  # Its 128th power overflows.
    a, b = np.ones((9, LENGTH)), np.zeros((9, LENGTH))
    a[0], b[0, -1] = unit, 1  # An overflowing product meets a state of 0,
    a[1, 300:500], b[1, 0] = unit, unit**-110  # or a tiny state.
    a[2, 300:500], b[2, 0] = 1 / unit, unit**110  # An underflowing one meets a huge state,
    a[3, 301:303], a[3, 303:305], b[3, 0] = unit**-66, unit**66, unit**20  # or grows again.
    a[4, 100:240], a[4, 400:540], b[4, 0] = 1 / unit, unit, unit**30
    a[5], b[5, 0] = unit, 1  # The loop overflows too.
    a[6], b[6, 0] = 1 / unit, np.inf
    a[7], b[7, 0], a[7, 600] = 1 / unit, -np.inf, 0  # The loop gives NaN from the gain of 0.
    b[8, 0] = 1  # An ordinary line
    if np.dtype(dtype).kind == "c":  # A complex infinity is NaN after one step.
        a = a.astype(complex)
        a[5:8], b[5:8] = a[:3] * 1j, b[:3]
    return a.astype(dtype), b.astype(dtype)


@functools.partial(jax.jit, static_argnames="exclusive")
def run_loop(a, b, initial=0, resets=False, exclusive=False):
    """Returns the outputs and the final state, for arrays of [line, step]."""

    def advance(before, step):
        a, b, reset = step
        before = jnp.where(reset, 0, before)
        after = a * before + b
        return after, before if exclusive else after

    dtype = jnp.promote_types(a.dtype, "float32")
    steps = a.T.astype(dtype), b.T.astype(dtype), jnp.broadcast_to(resets, a.shape[1:])
    final, out = lax.scan(advance, jnp.broadcast_to(initial, a.shape[:1]).astype(dtype), steps)
    return out.T.astype(a.dtype), final


def assert_equal(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_array_equal(np.asarray(x).astype(complex), np.asarray(y).astype(complex))


def in_each_layout(scan):
    """Runs `scan(a, b, axis)` on rows, on a panel of 36 columns and on 3 slabs of 3."""

    def run(a, b):
        a_slabs, b_slabs = (x.reshape(3, 3, -1).mT for x in (a, b))
        return [
            scan(a, b, 1),
            scan(jnp.tile(a.T, 4), jnp.tile(b.T, 4), 0)[:, -9:].T,
            scan(a_slabs, b_slabs, 1).mT.reshape(9, -1),
        ]

    return jax.jit(run)


def run_reversed(module, a, b, axis, **options):
    flipped = jnp.flip(a, axis), jnp.flip(b, axis)
    return jnp.flip(module.linear_recurrence(*flipped, axis, reverse=True, **options), axis)


@pytest.mark.parametrize("dtype", TYPES)
def test_recurrence_in_each_layout(backend, dtype):
    with jax.enable_x64(jnp.finfo(dtype).bits == 64):
        a, b = make_lines(dtype)
        for scan in (jaxscan.linear_recurrence, functools.partial(run_reversed, jaxscan)):
            assert_equal(in_each_layout(scan)(a, b), 3 * [run_loop(a, b)[0]])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_reference_recurrence(dtype):
    with jax.enable_x64(dtype == "complex128"):
        a, b = make_lines(dtype)
        actual = jax.jit(lambda a, b: jaxscan.reference.linear_recurrence(a, b, 1))(a, b)
        assert_equal(actual, run_loop(a, b)[0])


@pytest.mark.parametrize("exclusive", [False, True])
def test_recurrence_with_every_option(backend, exclusive):
    a, b = make_lines("float32")
    resets = np.arange(LENGTH) == 650
    options = {"initial": b[:, 0], "resets": resets, "exclusive": exclusive}
    b = np.where(np.arange(LENGTH), b, 0)
    actual = jaxscan.linear_recurrence(a, b, 1, return_final=True, **options)
    assert_equal(actual, run_loop(a, b, **options))


def test_constant_gain(module):
    terms = np.zeros((2, 512), np.float32)
    terms[0, -3:], terms[1, 0] = 1, np.inf
    out = jax.jit(lambda b: list(map(module.linear_recurrence, (2.0, 0.5), b)))(terms)
    assert [x[-1] for x in out] == [7, np.inf]


@pytest.mark.parametrize("strategy", ["serial", "chained", "two_pass"])
def test_each_strategy(backend, strategy):
    a, b = make_lines("float32")
    scan = functools.partial(jaxscan.linear_recurrence, schedule=Schedule(strategy, tile=64))
    assert_equal(scan(a, b, 1), run_loop(a, b)[0])
    assert_equal(scan(np.tile(a.T, 8), np.tile(b.T, 8), 0)[:, -9:].T, run_loop(a, b)[0])


@pytest.mark.parametrize(
    ("family", "strategy", "axis", "repeats"),
    [
        *(("rows", None, 1, 1), ("long_lines", None, 1, 1), ("long_lines", None, 1, 30)),
        *(("panels", "serial", 0, 1), ("panels", "chained", 0, 1)),
    ],
)
def test_each_family(cuda, family, strategy, axis, repeats):
    a, b = make_lines("float32")
    a, b = (
        np.hstack([a, *[np.ones_like(a)] * (repeats - 1)]),
        np.pad(b, [(0, 0), (0, (repeats - 1) * LENGTH)]),
    )
    schedule = Schedule(strategy, family=family)
    operands = (np.moveaxis(np.tile(x, (4, 1)), 1, axis) for x in (a, b))
    actual = jaxscan.linear_recurrence(*operands, axis, schedule=schedule)
    assert_equal(np.moveaxis(actual, axis, 1), np.tile(run_loop(a, b)[0], (4, 1)))


def test_short_rows(cuda):
    a, b = (np.tile(x[3, 299:306], (200, 1)) for x in make_lines("float32"))
    b[::7, 0] = 2.0**20
    actual = jaxscan.linear_recurrence(a, b, 1, schedule=Schedule(family="rows"))
    assert_equal(actual, run_loop(a, b)[0])


def test_other_lines_keep_their_rounding(backend):
    a, b = np.ones((2, 20_000, 3), np.float32), np.full((2, 20_000, 3), 0.1, np.float32)
    expected = np.array(jaxscan.linear_recurrence(a, b, 1))
    b[0, 0, 1] = expected[0, :, 1] = np.inf
    assert_array_equal(jaxscan.linear_recurrence(a, b, 1), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_line_of_large_states_is_as_accurate_as_any(backend, dtype):
    terms = np.full(2**15, 1e9 / 3, dtype)
    expected = np.cumsum(terms.astype(complex))
    assert_allclose(jaxscan.linear_recurrence(np.float32(1), terms), expected, rtol=1e-6)


def test_nan_costs_other_segments_no_accuracy(backend):
    terms, resets = np.full(2**15, 0.1, np.float32), np.arange(2**15) % 2**14 < 2
    terms[2**14] = np.nan
    out = jaxscan.linear_recurrence(np.float32(1), terms, resets=resets).reshape(2, -1)
    assert_allclose(out[:, 1:], np.tile(np.arange(1, 2**14) * float(terms[0]), (2, 1)), rtol=1e-6)


@pytest.mark.parametrize("exponent", [-87, -80, -70])
def test_a_dropped_term_beside_a_small_state(backend, exponent):
    gains, terms = np.ones((28, 64), np.float32), np.zeros((28, 64), np.float32)
    gains[:, 40:42], terms[:, 0] = 2.0**44, 2.0**39
    for line in range(28):
        gains[line, line + 1 : line + 3] = 2.0**-63, 2.0**-64
        terms[line, line + 2] = 2.0**exponent
    assert_array_equal(jaxscan.linear_recurrence(gains, terms, 1), run_loop(gains, terms)[0])


def make_factors(dtype):
    a, b = make_lines(dtype)
    a[:, 0] = b[:, 0]
    return a, run_loop(a, np.zeros_like(a), 1)[0]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_cumprod(module, dtype):
    with jax.enable_x64(dtype == "complex128"):
        x, expected = make_factors(dtype)
        assert_equal(jax.jit(lambda x: module.cumprod(x, 1))(x), expected)


def compute_derivatives(scan, a, b):
    """Returns a tangent, and cotangents whose backward pass is the recurrence of `a` and `b`."""
    zeros = jnp.zeros_like(b)
    tangent = jax.jvp(scan, (a, zeros), (zeros + 1, b))[1]
    return tangent, jax.vjp(scan, jnp.roll(a[:, ::-1], 1, 1), zeros)[1](b[:, ::-1])


def test_derivatives(backend):
    operands = make_lines("float32")
    actual, expected = (
        jax.jit(functools.partial(compute_derivatives, scan))(*operands)
        for scan in (lambda a, b: jaxscan.linear_recurrence(a, b, 1), lambda *x: run_loop(*x)[0])
    )
    # At the first step the gain is ignored, so its cotangent is 0 where a loop has 0 times inf.
    assert_equal(*((dh, da[:, 1:], db) for dh, (da, db) in (actual, expected)))


def test_cumprod_gradient(backend):
    x = np.float32([2.0**-90, 2.0**70, 2.0**70, 2.0**-90])
    actual = jax.grad(lambda x: jaxscan.cumprod(x)[-1])(x)
    assert_allclose(actual, np.prod(x, dtype=float) / x)


def test_recognised_combine(backend):
    a, b = make_lines("float32")

    def compose(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    assert_equal(jaxscan.associative_scan(compose, (a, b), axis=1)[1], run_loop(a, b)[0])


@pytest.mark.parametrize("result", [0, 1], ids=["out", "final"])
def test_fused_recurrence(generating, result):
    a, b = make_lines("float32")
    resets = np.arange(LENGTH) == 650 if result == 0 else None

    @jaxscan.fuse
    def scan(a, b):
        return -jaxscan.linear_recurrence(-a, -b, 1, resets=resets, return_final=True)[result]

    assert_equal(scan(-a, b), run_loop(a, b, resets=False if resets is None else resets)[result])


@pytest.mark.slow_when_emulated
def test_fused_line_of_large_states_with_resets(generating):
    terms, indices = np.full(2**15, 1e9 / 3, np.float32), np.arange(2**15)

    @jaxscan.fuse
    def scan(terms, indices):
        return jaxscan.linear_recurrence(np.float32(1), 2 * terms, resets=indices % 2**14 == 0)

    expected = (indices % 2**14 + 1) * 2 * float(terms[0])
    assert_allclose(scan(terms, indices), expected, rtol=1e-6)


def test_fused_complex_cumprod(generating):
    x, expected = make_factors("complex64")
    assert_equal(jaxscan.fuse(lambda x: jaxscan.cumprod(-x, 1))(-x), expected)


@pytest.mark.parametrize("shard_count", [2, 4])
def test_across_shards(native, shard_count):
    mesh = jax.make_mesh((shard_count,), ("time",), devices=jax.devices()[:shard_count])
    (a, b), (x, products) = make_lines("float32"), make_factors("float32")

    @jax.shard_map(in_specs=P(None, "time"), out_specs=P(None, "time"))
    def scan(a, b, x):
        return (
            jaxscan.linear_recurrence(a, b, 1, axis_name="time"),
            jaxscan.linear_recurrence(0.5, b[6:7], 1, axis_name="time"),
            jaxscan.cumprod(x, 1, axis_name="time"),
        )

    with jax.set_mesh(mesh):
        actual = jax.jit(scan)(*jax.device_put((a, b, x), P(None, "time")))
    states = run_loop(a, b)[0]
    assert_equal(actual, (states, np.asarray(states)[6:7], products))
