"""`scan` under JAX's transforms, and under several at once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet

import jaxscan
from tests.support.loops import check, normal
from tests.support.tolerance import assert_close, assert_same

WEIGHTS, START, XS = normal(2) / 2, normal(3), normal(35, 3)


def recurrence(scan, weights, start, xs):
    def step(carry, x):
        h, t = carry
        h = jnp.tanh(weights[0] * h + x) + weights[1] * jnp.cos(t)
        return (h, t + 1), h * x

    (final, _), ys = scan(step, (start, 0), xs)
    return final, ys


def loss(scan, weights, start=START, xs=XS):
    final, ys = recurrence(scan, weights, start, xs)
    return jnp.sum(ys**2) + jnp.sum(jnp.sin(final))


def _gradient_norm(function):
    return lambda *args: jnp.sum(jax.grad(function)(*args) ** 2)


def _linearised(function):
    return lambda x: jax.linearize(function, x)[1](x)


def _transposed_twice(function):
    def program(x):
        pullback = jax.linear_transpose(jax.linearize(function, x)[1], x)
        return jax.linear_transpose(pullback, 1.0)((x,))

    return program


TRANSFORMS = {
    "hessian": jax.hessian,
    "reverse over reverse": lambda f: jax.grad(_gradient_norm(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "third order": lambda f: jax.jacfwd(jax.grad(_gradient_norm(f))),
    "linearize": _linearised,
    "transposed twice": _transposed_twice,
    "checkpoint": lambda f: jax.grad(jax.checkpoint(jax.jit(f))),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x, x / 2])),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, -x])).prod()),
    "under cond": lambda f: jax.grad(lambda x: lax.cond(x[0] < 9, f, jnp.sum, x)),
    "fuse": lambda f: jax.grad(jaxscan.fuse(lambda x: jnp.exp(f(x * 2) / 50))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(generated, name):
    def model(scan, weights):
        return TRANSFORMS[name](functools.partial(loss, scan))(weights)

    check(model, WEIGHTS, modes=["value"], reverse=len(name) % 2 == 1, tolerance=5e-5)


def test_tangents(generating):
    check(recurrence, WEIGHTS, START, XS, modes=["jvp"])


def test_outside_jit(generated):
    for transform in (jax.value_and_grad, jax.jacfwd):
        ours, theirs = (transform(functools.partial(loss, x)) for x in (jaxscan.scan, lax.scan))
        assert_close(ours(WEIGHTS), theirs(WEIGHTS), 1e-4)


def test_taylor_mode(generated):
    function, ones = functools.partial(loss, jaxscan.scan), np.ones(2, np.float32)
    _, (_, second) = jax.jit(lambda x: jet.jet(function, (x,), [[ones, 0 * ones]]))(WEIGHTS)
    assert_close(second, jax.hessian(functools.partial(loss, lax.scan))(WEIGHTS).sum(), 1e-4)


def test_a_linear_loop_is_transposed(generated):
    """Its counter is not linear, and is replayed."""

    def linear(scan, start, xs):
        def step(carry, x):
            h = carry[0] * jnp.cos(carry[1]) + x
            return (h, carry[1] + 1), h

        (final, _), ys = scan(step, (start, 0), xs)
        return final, ys

    ours = jax.linear_transpose(functools.partial(linear, jaxscan.scan), START, XS)
    _, theirs = jax.vjp(functools.partial(linear, lax.scan), START, XS)
    assert_same(ours, theirs, (START, XS))


@pytest.mark.parametrize(
    ("in_axes", "out_axes"),
    [((0, None, None), 0), ((None, 1, None), 0), ((1, 0, 1), (0, 1)), ((None, None, 2), -1)],
)
def test_vmap_on_any_axis(generated, in_axes, out_axes):
    def model(scan, *args):
        return jax.vmap(functools.partial(recurrence, scan), in_axes, out_axes)(*args)

    args = [
        x if axis is None else np.stack([x * (1 - i / 20) for i in range(19)], axis)
        for x, axis in zip((WEIGHTS, START, XS), in_axes, strict=True)
    ]
    check(model, *args)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_moves_no_array(axis):
    mapped = jax.vmap(lambda xs: recurrence(jaxscan.scan, WEIGHTS, START, xs)[1], axis, axis)
    text = jax.jit(mapped).lower(np.stack([XS] * 16, axis)).as_text()
    assert text.count("custom_call @jaxscan") == 1
    assert "transpose" not in text


def test_what_no_mapped_array_reaches_is_not_mapped(generated):
    def function(xs):
        return jaxscan.scan(lambda c, x: ((c[0] + x, c[1] * 2), c[1]), (0.0, 1), xs)

    (sums, power), powers = jax.vmap(function, out_axes=((0, None), None))(np.ones((5, 4), "f"))
    assert (sums.tolist(), power, powers.tolist()) == ([4] * 5, 16, [1, 2, 4, 8])


def test_vmap_over_nothing():
    final, ys = jax.vmap(functools.partial(recurrence, jaxscan.scan, WEIGHTS, START))(XS[None][:0])
    assert (final.shape, ys.shape) == ((0, 3), (0, 35, 3))


def test_a_zero_tangent_meets_no_infinity(generated):
    """The second carry does not depend on the weight, so its infinite slope is never used."""

    def total(weight):
        def step(carry, x):
            return (carry[0] * weight + jnp.sqrt(carry[1]), carry[1] * x), None

        return jaxscan.scan(step, (1.0, 0.0), jnp.ones(3))[0][0]

    assert jax.grad(total)(2.0) == jax.jvp(total, (2.0,), (1.0,))[1] == 12


def test_a_hessian_through_a_custom_vjp(generated):
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, ct: (3 * x * ct,))

    def model(scan, x):
        return jax.hessian(lambda x: scan(lambda h, _: (square(h) / 2, None), x, length=3)[0])(x)

    check(model, np.float32(1.1), modes=["value"])


def test_the_backward_pass_is_one_kernel_and_keeps_only_checkpoints():
    def total(weights, xs):
        def step(h, x):
            h = jnp.tanh(h * weights + x[:, None])
            return h, h.sum(1)

        return jaxscan.scan(step, jnp.zeros_like(weights), xs)[1].sum()

    arrays = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((256, 16), (4096, 256))]
    gradient = jax.grad(total, (0, 1))
    assert [x.operation for x in jaxscan.explain(gradient, *arrays)] == ["scan", "scan, backward"]
    temporary = jax.jit(gradient).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
    assert temporary <= 3 * 4 * arrays[1].size  # Every carry would take 16 times the xs.


def test_a_64_bit_loop_is_differentiated_after_its_scope_ends(generated):
    def total(scan, x):
        with jax.enable_x64(True):
            start = x.astype(np.float64)
            final, _ = scan(lambda h, _: (jnp.sin(h) + 1e-9, None), start, length=5)
            return final.astype(np.float32)

    ours = jax.grad(jax.jit(functools.partial(total, jaxscan.scan)))(np.float32(0.5))
    with jax.enable_x64(True):
        assert_close(ours, jax.grad(functools.partial(total, lax.scan))(np.float32(0.5)))


def test_export_gives_lax_scan():
    function = jax.jit(jax.grad(functools.partial(loss, jaxscan.scan)))
    exported = jax.export.export(function)(WEIGHTS)
    assert "@jaxscan" not in exported.mlir_module()
    assert_close(exported.call(WEIGHTS), jax.grad(functools.partial(loss, lax.scan))(WEIGHTS), 1e-4)

    function = jax.jit(functools.partial(recurrence, jaxscan.scan, WEIGHTS, START))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("steps, 3"), np.float32)
    expected = recurrence(lax.scan, WEIGHTS, START, XS)
    assert_close(jax.export.export(function)(symbolic).call(XS), expected)
