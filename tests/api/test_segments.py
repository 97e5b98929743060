"""`segment_ids`, and the one rule for its shape and that of `resets`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.custom import normal
from tests.support.meshes import STYLES, Program
from tests.support.tolerance import assert_close, expect
from tests.support.transforms import expect_derivatives, with_derivatives

# An id comes back later, the first is 0, and a segment ends at, and between, the edges of 4 shards.
IDS = np.array([[0, 0, 7, 7, 7, 0, 0, -1], [3, 3, 3, 3, 3, 3, 3, 3]], np.int32)
X = normal(2, 8, 3)


def scans(module):
    names = ("cumsum", "cumprod", "cumlogsumexp", "cummax", "cummin")
    return {name: getattr(module, name) for name in names} | {
        "linear_recurrence": functools.partial(module.linear_recurrence, 0.5),
        "built-in combine": functools.partial(module.associative_scan, jnp.add),
        "custom combine": functools.partial(module.associative_scan, lambda p, q: p + q + p * q),
    }


def one_by_one(scan, x, reverse):
    """Scans each run of equal ids in a call of its own."""
    rows = []
    for row, ids in zip(x, IDS, strict=True):
        pieces = jnp.split(row, np.flatnonzero(np.diff(ids)) + 1)
        rows.append(jnp.concatenate([scan(piece, axis=0, reverse=reverse) for piece in pieces]))
    return jnp.stack(rows)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", scans(jaxscan))
def test_segments_are_scanned_apart(native, name, reverse):
    apart = functools.partial(one_by_one, scans(jaxscan.reference)[name], reverse=reverse)
    expected = expect_derivatives(apart, (X,), ["vjp"])
    for module in (jaxscan, jaxscan.reference):
        scan = functools.partial(scans(module)[name], axis=1, reverse=reverse, segment_ids=IDS)
        assert_close(with_derivatives(scan, (X,), ["vjp"]), expected)


@pytest.mark.parametrize("name", ["cumsum", "built-in combine"])
def test_initial_goes_into_the_first_segment(backend, name):
    scan = functools.partial(scans(jaxscan)[name], jnp.ones(4), initial=10.0)
    assert_array_equal(scan(segment_ids=np.array([5, 5, 6, 6])), [11, 12, 1, 2])
    assert_array_equal(scan(segment_ids=np.array([5, 5, 6, 6]), reverse=True), [2, 1, 12, 11])


@pytest.mark.parametrize("name", ["cumsum", "linear_recurrence", "custom combine"])
@pytest.mark.parametrize("shape", [(8,), (1, 8), (2, 8), (1, 8, 1), (2, 8, 1)], ids=str)
def test_every_function_takes_the_same_shapes(native, name, shape):
    scan = functools.partial(scans(jaxscan)[name], X, axis=1)
    ids = np.resize(IDS[0], shape)
    starts = np.diff(IDS[0], prepend=0) != 0
    expected = scan(resets=starts)
    assert_close(scan(segment_ids=ids), expected)
    assert_close(scan(resets=np.resize(starts, shape)), expected)


@pytest.mark.parametrize("name", ["cumsum", "built-in combine"])
def test_ids_that_differ_only_above_32_bits(native, name):
    ids = np.array([1, 1, 2, 2], np.int64) << 32
    assert_array_equal(scans(jaxscan)[name](jnp.ones(4), segment_ids=ids), [1, 2, 1, 2])


def test_a_flattened_scan_takes_the_shape_of_its_input(native):
    ones = jnp.ones((2, 8))
    expected = jaxscan.cumsum(ones.ravel(), segment_ids=IDS.ravel())
    assert_array_equal(jaxscan.cumsum(ones, None, segment_ids=IDS), expected)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["cumsum", "custom combine"])
def test_segments_across_shards(native, name, reverse, style):
    def scan(x, ids, axis_name):
        function = scans(jaxscan)[name]
        return function(x, axis=1, reverse=reverse, segment_ids=ids, axis_name=axis_name)

    time = P(None, "x")
    Program(scan, (X, IDS), (time, time), time, "x", carry=X.size).check((4,), style)


def test_under_vmap_and_fuse(generating):
    scan = jaxscan.fuse(lambda x, ids: jaxscan.cumsum(x * 2, 0, segment_ids=ids) / 2)
    expected = expect(lambda x: one_by_one(jaxscan.reference.cumsum, x, False), X)
    assert_close(jax.vmap(scan)(X, IDS), expected)


@pytest.mark.parametrize("name", ["cumsum", "custom combine"])
@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"resets": IDS}, TypeError, "pass it as segment_ids"),
        ({"segment_ids": IDS > 0}, TypeError, "must be integers.*as resets"),
        ({"segment_ids": IDS, "resets": IDS > 0}, ValueError, "not both"),
        ({"segment_ids": IDS.T}, ValueError, r"segment_ids has shape \(8, 2\)"),
    ],
)
def test_wrong_segments(name, arguments, error, words):
    with pytest.raises(error, match=words):
        scans(jaxscan)[name](X, axis=1, **arguments)
