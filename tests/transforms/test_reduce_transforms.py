"""`reduce` under JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import jaxscan
from jaxscan import reduce
from tests.support.covering import sweep
from tests.support.programs import kernels
from tests.support.reductions import EXTREMA, OPS, draw
from tests.support.tolerance import assert_close, assert_same
from tests.support.transforms import (
    assert_same_derivatives,
    lowered_for,
    round_trip,
)

INF, NAN = np.inf, np.nan


def loss(module, op, x, **options):
    return jnp.abs(module.reduce(x, op, (0, 2), **options) + 3).astype(jnp.float32).prod()


TRANSFORMS = {
    "grad": jax.value_and_grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones_like(x).cumsum(0),)),
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum()),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f), 2)(jnp.stack([x, -x], 2)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(
        lambda x: jax.lax.scan(lambda c, _: (c, f(c)), x, length=2)[1].sum()
    ),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("nan", ["propagate", "ignore"])
@pytest.mark.parametrize("share", sweep([0, 1], default=[0]))
def test_against_the_reference(native, op, nan, share):
    """By default the transforms are shared out between an operation's two rules for NaN."""
    start = (OPS.index(op) + (nan == "ignore") + share) % 2
    names = ["grad", *list(TRANSFORMS)[1 + start :: 2]]
    x = np.array(draw(op, (2, 3, 3)))
    x[0, 1, 2] = 0
    if nan == "ignore":
        x[1, 1, 1] = x[:, 2] = NAN
        x[0, 2, 0] = 1.5

    def everything(module):
        function = functools.partial(loss, module, op, nan=nan)
        return jax.jit(lambda x: {name: TRANSFORMS[name](function)(x) for name in names})(x)

    results = everything(jaxscan)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))
    jax.tree.map(
        functools.partial(assert_allclose, rtol=1e-4, atol=1e-4),
        results,
        everything(jaxscan.reference),
    )


@functools.partial(jax.jit, static_argnums=0)
def blended(op, x, alpha, beta, y):
    return reduce(x, op, (0, 2), alpha=alpha, beta=beta, y=y)


@pytest.mark.parametrize("op", OPS)
def test_against_finite_differences(backend, x64, op):
    x, y = (np.random.default_rng(0).normal(size=shape) for shape in ((3, 2, 4), (2,)))
    check_grads(functools.partial(blended, op), (x, 2.0, 0.5, y), order=1, eps=1e-6)


@pytest.mark.parametrize("op", ["sum", "prod", "mean", "absmax", "norm1", "norm2"])
def test_complex_gradients(native, x64, op):
    x = np.random.default_rng(0).normal(size=(3, 4)).view(complex)
    check_grads(jax.jit(lambda x: reduce(x, op, 0)), (x,), order=2, eps=1e-6)


@pytest.mark.parametrize("op", OPS)
def test_half_precision_gradient(native, op):
    x = draw(op, (2, 3, 4), "bfloat16")
    gradients = (jax.grad(functools.partial(loss, m, op)) for m in (jaxscan, jaxscan.reference))
    assert_same(*gradients, x, tolerance=2**-7)


@functools.cache
def jitted_gradient(module, op, **options):
    return jax.jit(jax.grad(lambda x: module.reduce(x, op, (0, 2), **options)[0]))


@pytest.mark.parametrize(
    ("op", "x", "options", "expected"),
    [
        ("prod", [2, 0, 3, 5], {}, [0, 30, 0, 0]),
        ("prod", [2, 0, 3, 0], {}, [0, 0, 0, 0]),
        ("prod", [2, NAN, 3, 0], {"nan": "ignore"}, [0, 0, 0, 6]),
        ("norm2", [0, 0, 0, 0], {}, [0, 0, 0, 0]),
        ("norm2", [3e30, 0, -4e30, 0], {}, [0.6, 0, -0.8, 0]),
        ("norm2", [0, 1.2e38, 1.6e38, 0], {}, [0, 0.6, 0.8, 0]),
        ("norm1", [0, -2, 3, 0], {}, [0, -1, 1, 0]),
        ("max", [1, 7, 7, 2], {}, [0, 1, 0, 0]),
        ("min", [1, 7, 1, 2], {"ties": "last"}, [0, 0, 1, 0]),
        ("max", [1, NAN, 7, NAN], {}, [0, 1, 0, 0]),
        ("absmax", [NAN, -7, 7, 2], {"nan": "ignore"}, [0, -1, 0, 0]),
        ("mean", [1, NAN, 7, NAN], {"nan": "ignore"}, [0.5, 0, 0.5, 0]),
        ("mean", [NAN] * 4, {"nan": "ignore"}, [0, 0, 0, 0]),
        ("logsumexp", [0, 1, -INF, -INF], {}, [1 / (1 + np.e), np.e / (1 + np.e), 0, 0]),
        ("logsumexp", [-INF] * 4, {}, [0, 0, 0, 0]),
        ("logsumexp", [1e8, 1e8, 0, 0], {}, [0.5, 0.5, 0, 0]),
        ("logsumexp", [INF, 1, INF, 0], {}, [0.5, 0, 0.5, 0]),
    ],
)
def test_known_gradients(backend, module, op, x, options, expected):
    x = np.float32(x).reshape(2, 1, 2)
    reduce(x, op)  # `backend` needs a kernel to run, even where `module` is the reference.
    gradient = jitted_gradient(module, op, **options)(x)
    assert_allclose(gradient.ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_hessian_of_a_norm_at_any_scale(native, scale):
    hessian = jax.jit(jax.hessian(lambda x: reduce(x, "norm2")))(np.float32([3 * scale, 4 * scale]))
    assert_allclose(hessian * scale, np.array([[16, -12], [-12, 9]]) / 125, rtol=1e-5)


@pytest.mark.parametrize("op", ["absmax", "norm1", "norm2"])
def test_ignored_complex_nans_have_no_gradient(native, op):
    gradient = jax.grad(lambda x: reduce(x, op, nan="ignore"))(np.complex64([3 + 4j, NAN]))
    assert_allclose(gradient, [0.6 - 0.8j, 0], rtol=1e-6)


@pytest.mark.parametrize("op", EXTREMA)
def test_gradient_goes_to_the_index(backend, op):
    x = draw(op, (30, 4, 70))
    _, pullback, index = jax.vjp(
        lambda x: reduce(x, op, (0, 2), return_indices=True), x, has_aux=True
    )
    (gradient,) = pullback(jnp.ones(4))
    lines, steps = np.nonzero(np.moveaxis(gradient, 1, 0).reshape(4, -1))
    assert_array_equal((lines, steps), (np.arange(4), index))


@pytest.mark.parametrize("batch_axis", range(4))
def test_vmap_is_one_kernel(native, batch_axis):
    x = draw("max", (3, 4, 5, 6))

    def batched(module):
        return jax.vmap(lambda x: module.reduce(x, "max", (0, 2), return_indices=True), batch_axis)

    assert_close(batched(jaxscan)(x), batched(jaxscan.reference)(x), 0)
    assert kernels(batched(jaxscan), x) == ["indexed_reduce_extremum"]


def test_linear_transpose(native):
    x = jnp.ones((2, 3), jnp.bfloat16)
    transposed = jax.linear_transpose(lambda x: reduce(x, "mean", 0, alpha=4), x)
    assert_array_equal(transposed(reduce(x, "sum", 0))[0], 4 * x)
    with pytest.raises(TypeError, match="linear"):
        jax.linear_transpose(lambda x: reduce(x, "norm1"), x)(x[0, 0])


@pytest.mark.parametrize("op", OPS)
def test_export_with_symbolic_shapes(native, op):
    function = functools.partial(reduce, op=op, axis=(0, 2))
    restored = round_trip(
        function, jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b, c"), jnp.float32)
    )
    assert_same_derivatives(restored, function, draw(op, (2, 3, 4)))


def test_other_platforms_use_plain_jax():
    assert "custom_call" not in lowered_for("tpu", lambda x: reduce(x, "prod"))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_strict_promotion(native, op, dtype):
    x = draw(op, (2, 3), dtype)

    def function(x):
        return reduce(x, op, 1, nan="ignore", alpha=2).astype(jnp.float32).sum()

    program = jax.jit(jax.value_and_grad(function, allow_int=True))
    with jax.numpy_dtype_promotion("strict"):
        strict = program(x)
    assert_close(strict, program(x), 0)
