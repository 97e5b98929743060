"""The checks that the other tests rely on can fail, and they cover what they claim to."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from tests.support.covering import pairwise
from tests.support.derivatives import by_loop, by_module
from tests.support.problems import Problem
from tests.support.tolerance import Expected, assert_close, expect
from tests.support.transforms import assert_same_derivatives


def test_a_wrong_small_element_is_rejected():
    right = np.float32([1e4, 1, 1e-6])
    assert_close(right * np.float32(1 + 1e-6), right)
    with pytest.raises(AssertionError, match=r"1 of 3 elements are wrong. At \(2,\)"):
        assert_close(right * np.float32([1, 1, 1.001]), right)


def test_a_normwise_check_names_the_wrong_element():
    expected = Expected.normwise(np.float32([1, 1e-6]))
    assert_close(np.float32([1, 2e-6]), expected)
    with pytest.raises(AssertionError, match=r"1 of 2 elements are wrong. At \(1,\)"):
        assert_close(np.float32([1, 1e-3]), expected)


def test_a_tiny_array_may_lose_only_what_underflows():
    right = np.float32([1e-35, 3e-37])
    assert_close(right - np.finfo(np.float32).tiny, Expected.normwise(right))
    for wrong, expected in ((0 * right, right), (right / 100, 0 * right)):
        with pytest.raises(AssertionError, match=r"At \(0,\)"):
            assert_close(wrong, Expected.normwise(expected))


def test_a_sum_that_cancels_has_the_scale_of_its_own_terms():
    expected = expect(lambda x: x.sum(1), np.float32([[1e3, 1e3], [1e-2, -1e-2]]))
    assert_close(np.float32([2e3, 1e-8]), expected)
    with pytest.raises(AssertionError, match=r"At \(1,\)"):
        assert_close(np.float32([2e3, 1e-5]), expected)


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
def test_a_special_value_must_be_expected(wrong):
    special, plain = np.float32([wrong, 1]), np.float32([1, 1])
    assert_close(special, special)
    for pair in ((special, plain), (plain, special)):
        with pytest.raises(AssertionError):
            assert_close(*pair)


def test_a_gradient_that_is_lost_after_it_has_decayed_is_rejected(native):
    def last(b):
        return jaxscan.linear_recurrence(0.5, b)[-1]

    def truncated(b):
        return last(jnp.concatenate([jax.lax.stop_gradient(b[:1]), b[1:]]))

    b = np.ones(30, np.float32)
    assert_same_derivatives(last, last, b)
    with pytest.raises(AssertionError, match=r"1 of 30 elements are wrong. At \(0,\)"):
        assert_same_derivatives(truncated, last, b)


def test_the_loop_rejects_a_small_error_in_a_small_gradient(native):
    problem = Problem("cumlogsumexp", (2000,), 0)
    actual = jax.tree.map(np.array, by_module([problem], jaxscan)[0])
    assert_close(actual, by_loop(problem))
    (gradient,) = actual["vjp"]
    gradient[-1] += 1e-7 * abs(gradient).max()  # A tolerance on the largest element allows 1e-5.
    with pytest.raises(AssertionError, match=r"At \(1999,\)"):
        assert_close(actual, by_loop(problem))


def test_pairwise_covers_every_pair_in_few_rows():
    factors = "abc", (1, 2, 3), (False, True), (None, 0.5)
    rows = pairwise(*factors)
    assert len(rows) <= 10
    for i, j in itertools.combinations(range(len(factors)), 2):
        assert {(row[i], row[j]) for row in rows} == set(itertools.product(factors[i], factors[j]))
