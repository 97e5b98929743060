"""Gradients of long scans in log space, against float64 and the error of a tree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxscan
from benchmarks.combines import MODELS
from jaxscan import Schedule
from tests.support.custom import normal

multiply_in_log_space = MODELS["hmm"].combine


@pytest.mark.parametrize("scale", [0, 1], ids=["flat", "normal"])
def test_cumlogsumexp_gradient(native, scale):
    x = scale * normal(2**20)
    expected = np.exp(x, dtype=float) / np.exp(x, dtype=float).sum()
    gradient = jax.jit(jax.grad(lambda x: jaxscan.cumlogsumexp(x)[-1]))(x)
    assert_allclose(gradient, expected, rtol=1e-5)


@pytest.mark.parametrize("exclusive", [False, True])
def test_long_cumlogsumexp_with_every_option(native, exclusive):
    x, initial, resets = normal(3000, 2) * 3, normal(2), np.arange(3000) == 1000
    x[[5, 1000, 2999]] = -np.inf

    def run_kernel(x, initial):
        options = {"reverse": True, "exclusive": exclusive, "resets": resets}
        return jaxscan.cumlogsumexp(x, 0, initial=initial, return_final=True, **options)

    def run_loop(x, initial):
        def advance(before, step):
            before = jnp.where(step[1], -1e9, before)
            after = jnp.logaddexp(before, jnp.maximum(step[0], -1e9))
            return after, before if exclusive else after

        return lax.scan(advance, initial, (x, resets), reverse=True)[::-1]

    def compute_derivatives(scan, dtype):
        def compute_loss(x, initial):
            out, final = scan(x, initial)
            return jnp.where(out > -1e8, out, 0).sum() + 1000 * final.sum()

        point, direction = ([y.astype(dtype) for y in (z, initial)] for z in (x, np.sign(x)))
        gradient = jax.grad(compute_loss, (0, 1))
        return jax.tree.leaves(jax.jit(lambda *xs: jax.jvp(gradient, *xs))(point, direction))

    actual = compute_derivatives(run_kernel, np.float32)
    with jax.enable_x64():
        expected = list(map(np.asarray, compute_derivatives(run_loop, np.float64)))
    for ours, reference in zip(actual, expected, strict=True):
        assert_allclose(ours, reference, rtol=1e-4, atol=1e-5 * np.abs(reference).max())


def compute_posteriors(x):
    """Returns the gradient of the total log-weight of all paths, by forward-backward in float64."""

    def advance(weights, transition):
        updated = weights @ transition
        return updated / updated.sum(), weights

    with jax.enable_x64():
        transitions, ones = np.exp(x, dtype=float), np.ones(x.shape[-1])
        forward = np.asarray(lax.scan(advance, ones, transitions)[1])
        backward = np.asarray(lax.scan(advance, ones, transitions.mT, reverse=True)[1])
    joint = forward[:, :, None] * transitions * backward[:, None]
    return joint / joint.sum((1, 2), keepdims=True)


def compute_last_state(x, **options):
    return jaxscan.associative_scan(multiply_in_log_space, x, **options)[-1]


def reduce_in_reverse(x):
    options = {"reverse": True, "return_final": True}
    return jaxscan.associative_scan(multiply_in_log_space, x[::-1], **options)[1]


@pytest.mark.parametrize(
    ("size", "function"),
    [
        (2, compute_last_state),
        (2, lambda x: compute_last_state(x, schedule=Schedule("serial"))),
        (2, reduce_in_reverse),
        (8, compute_last_state),
    ],
    ids=["default", "schedule", "reverse", "large"],
)
def test_matrix_product_gradient(generated, size, function):
    """The offset makes the states as large as those of 2^20 standard normal steps."""
    x = normal(16_001, size, size) + np.float32(50)
    expected = compute_posteriors(x)
    gradient = jax.jit(jax.grad(lambda x: jax.nn.logsumexp(function(x))))(x)
    assert np.linalg.norm(gradient - expected) < 1.5e-3 * np.linalg.norm(expected)


def test_chunked_gradient_across_shards_with_every_option(generated):
    """The state (w, v) is the map h -> logaddexp(h + w, v), and the closure sets its base."""
    mesh = jax.make_mesh((2,), ("time",), devices=jax.devices()[:2])
    elements, resets = normal(2, 3, 1400), np.arange(1400) == 900

    def compute_loss(elements, scale, scan):
        def compose(earlier, later):
            value = jnp.logaddexp(scale * (earlier[1] + later[0]), scale * later[1]) / scale
            return earlier[0] + later[0], value

        return jnp.sin(scan(compose, tuple(elements))).sum()

    def run_kernel(compose, elements):
        options = {"initial": (0.0, 1.0), "resets": resets}
        return jaxscan.associative_scan(compose, elements, axis=1, **options)[1]

    def run_loop(compose, elements):
        def advance(state, step):
            value = jnp.where(step[2], step[1], compose((0, state), step)[1])
            return value, value

        return lax.scan(advance, jnp.ones(3), (elements[0].T, elements[1].T, resets))[1]

    elements[0] -= 1
    gradient = jax.jit(jax.grad(compute_loss, (0, 1)), static_argnums=2)
    expected = jax.tree.map(np.asarray, gradient(elements, 2.0, run_loop))
    with jax.set_mesh(mesh):
        actual = gradient(jax.device_put(elements, jax.P(None, None, "time")), 2.0, run_kernel)
    for ours, reference in zip(actual, expected, strict=True):
        assert_allclose(ours, reference, rtol=1e-4, atol=1e-4)


def compose_in_log_space(earlier, later):
    return earlier[0] + later[0], jnp.logaddexp(earlier[1] + later[0], later[1])


def scan_sequentially(combine, elements):
    first, rest = (jax.tree.map(lambda x, i=i: x[i], elements) for i in (0, slice(1, None)))
    out = lax.scan(lambda state, x: (combine(state, x),) * 2, first, rest)[1]
    return jax.tree.map(lambda x, y: jnp.concatenate([x[None], y]), first, out)


def make_masked_steps(*shape):
    """For a length of 64 n + 1, steps 65 and 66 are the first two of a chunk."""
    decays, values = -np.abs(normal(*shape)) / 10, normal(*shape)
    values[65:67] = -np.inf
    return decays, values


def sum_states(elements, scan=jaxscan.associative_scan):
    return scan(compose_in_log_space, elements)[1].sum()


def assert_matches_finite(actual, expected):
    assert np.isfinite(expected).all()
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_gradient_with_masked_steps(generated):
    elements = make_masked_steps(577)
    expected = jax.grad(sum_states)(elements, scan_sequentially)
    assert_matches_finite(jax.jit(jax.grad(sum_states))(elements), expected)
    assert_matches_finite(jax.grad(sum_states)(elements), expected)


def test_gradient_with_masked_steps_in_one_shard(generated):
    decays, values = make_masked_steps(577, 2)
    values[65:67, 0] = 0
    expected = np.asarray(jax.grad(sum_states)((decays, values), scan_sequentially))
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices()[:2])):
        elements = jax.device_put((decays, values), jax.P(None, "batch"))
        actual = jax.jit(jax.grad(sum_states))(elements)
    assert_matches_finite(actual, expected)


def test_left_to_right_hmm_gradient(generated):
    def multiply_matrices(a, b):
        return jax.nn.logsumexp(a[..., :, :, None] + b[..., None, :, :], axis=-2)

    def compute_loss(x, scan):
        return jax.nn.logsumexp(scan(multiply_matrices, x)[-1])

    transitions = normal(600, 2, 2)
    transitions[1:, 1, 0] = -np.inf
    gradient = jax.jit(jax.grad(compute_loss), static_argnums=1)
    expected = gradient(transitions, scan_sequentially)
    assert_matches_finite(gradient(transitions, jaxscan.associative_scan), expected)


def test_patch_keeps_finite_gradient_with_masked_steps(generated):
    def compose(earlier, later):
        return earlier[0] + later[0], jnp.log(jnp.exp(earlier[1] + later[0]) + jnp.exp(later[1]))

    def compute_gradient(elements):
        return jax.jit(jax.grad(lambda x: lax.associative_scan(compose, x)[1].sum()))(elements)

    elements = make_masked_steps(4097, 64)
    expected = compute_gradient(elements)
    with jaxscan.patch():
        assert_matches_finite(compute_gradient(elements), expected)
