"""Composed transforms give the reference's results, and stay on the kernels."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.covering import sweep
from tests.support.internals import forbid_plain_jax
from tests.support.problems import (
    ALL_FLAGS,
    FUNCTIONS,
    Problem,
    as_function,
    flag_sets,
)
from tests.support.programs import kernels, temporary_bytes
from tests.support.tolerance import assert_close, expect
from tests.support.transforms import like, loss_of


def everything(args):
    return tuple(range(len(args)))


def hessian(f, args):
    return jax.hessian(loss_of(f), everything(args))(*args)


def grad_of_grad(f, args):
    return jax.grad(loss_of(jax.grad(loss_of(f), everything(args))), everything(args))(*args)


def grad_of_jvp(f, args):
    return jax.grad(loss_of(lambda *a: jax.jvp(f, a, a)), everything(args))(*args)


def checkpoint(f, args):
    return jax.grad(loss_of(jax.checkpoint(f)), everything(args))(*args)


def grad_through_scan(f, args):
    def repeated(*args):
        def body(scale, _):
            loss = loss_of(f)(*(scale * x for x in args))
            return 1 + jnp.tanh(loss) / 8, loss

        return lax.scan(body, jnp.float32(1), length=3)[1].sum()

    return jax.grad(repeated, everything(args))(*args)


def vmap_of_grad(f, args):
    """Batches each argument alone, and along a different axis."""
    gradient = jax.grad(loss_of(f), everything(args))
    results = []
    for i, x in enumerate(args):
        axis = -1 if i % 2 else 0
        batch = jnp.stack([x, x / 2, -x], axis)
        axes = [axis if j == i else None for j in everything(args)]
        results.append(jax.vmap(gradient, axes)(*args[:i], batch, *args[i + 1 :]))
    return results


def grad_of_vmap(f, args):
    batched = jax.vmap(f, [None] * (len(args) - 1) + [0])
    return jax.grad(loss_of(batched), everything(args))(
        *args[:-1], jnp.stack([args[-1], args[-1] / 2])
    )


TRANSFORMS = [
    hessian,
    grad_of_grad,
    grad_of_jvp,
    checkpoint,
    grad_through_scan,
    vmap_of_grad,
    grad_of_vmap,
]


def transformed(transform, problem, module):
    function, args = as_function(problem, module)
    return jax.jit(functools.partial(transform, function))(args)


@functools.cache
def expected(transform, problem):
    function, args = as_function(problem, jaxscan.reference)
    return expect(functools.partial(transform, function), args)


PLAIN = [Problem(f, (2, 4), 1, initial=True, final=True) for f in FUNCTIONS if f != "cummin"]
WITH_OPTIONS = [
    *(
        Problem(f, (5, 2), 0, thin=(1,), **ALL_FLAGS)
        for f in ("cumprod", "cumlogsumexp", "linear_recurrence")
    ),
    Problem("linear_recurrence", (5,), 0, resets=True),
]
PROBLEMS = PLAIN + WITH_OPTIONS
# Every scan's derivative is a linear recurrence, so that meets every transform with every option.
# Each other problem meets a third of the transforms, and each transform about three problems.
COMPOSITIONS = [
    (problem, transform)
    for i, problem in enumerate(PROBLEMS)
    for transform in (TRANSFORMS if problem == WITH_OPTIONS[2] else TRANSFORMS[i % 3 :: 3])
]


@pytest.mark.parametrize(
    ("problem", "transform"),
    sweep(itertools.product(PROBLEMS, TRANSFORMS), COMPOSITIONS),
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_composition(native, monkeypatch, transform, problem):
    wanted = expected(transform, problem)
    forbid_plain_jax(monkeypatch)
    assert_close(transformed(transform, problem, jaxscan), wanted, 2e-5)


@pytest.mark.parametrize("transform", [grad_of_grad, vmap_of_grad])
@pytest.mark.parametrize("function", ["cumprod", "linear_recurrence"])
def test_complex_gradients(native, transform, function):
    problem = Problem(function, (2, 4), 1, "complex64", initial=True, final=True)
    assert_close(transformed(transform, problem, jaxscan), expected(transform, problem), 2e-5)


@pytest.mark.parametrize("flags", flag_sets(("reverse", "exclusive", "resets")), ids=str)
@pytest.mark.parametrize("function", ["cumsum", "linear_recurrence"])
def test_linear_transpose(native, monkeypatch, function, flags):
    """<f(x), y> = <x, f'(y)> exactly on small integers, and transposing twice gives f back."""
    forbid_plain_jax(monkeypatch)
    function, args = as_function(
        Problem(function, (3, 6), 1, initial=True, final=True, **flags), jaxscan
    )
    random = np.random.default_rng(0)

    def integers(tree):
        return jax.tree.map(lambda x: random.integers(-2, 3, x.shape).astype(x.dtype), tree)

    *gains, x, initial = integers(args)
    linear = functools.partial(function, *gains)
    out = linear(x, initial)
    y = integers(out)
    transpose = jax.linear_transpose(linear, x, initial)
    assert sum(map(np.vdot, out, y)) == sum(map(np.vdot, (x, initial), transpose(y)))
    assert_close(jax.linear_transpose(transpose, y)((x, initial))[0], out, 0)


def test_transposes_in_other_linear_arguments(native):
    a, b, da = like([np.zeros(5, np.float32)] * 3, 0)
    linear = [
        (lambda m, s: m.cumprod(a, initial=s), np.float32(1)),
        (lambda m, b: jax.jvp(lambda a: m.linear_recurrence(a, b), (a,), (da,))[1], b),
        (lambda m, b: jax.vjp(lambda a: m.linear_recurrence(a, b), a)[1](da)[0], b),
    ]
    for function, x in linear:
        actual = jax.linear_transpose(functools.partial(function, jaxscan), x)(b)
        assert_close(actual, jax.vjp(functools.partial(function, jaxscan.reference), x)[1](b))


def test_a_nonlinear_scan_cannot_be_transposed():
    with pytest.raises(TypeError, match="not linear in x"):
        jax.linear_transpose(jaxscan.cummax, jnp.ones(3))(jnp.ones(3))


@pytest.mark.parametrize(
    "axes",
    [axes for axes in itertools.product((None, 0, 2), repeat=2) if axes != (None, None)],
    ids=str,
)
@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_is_one_kernel(native, axes, axis):
    random = np.random.default_rng(0)
    shapes = {None: (4, 5), 0: (3, 4, 5), 2: (4, 5, 3)}
    args = [random.normal(size=shapes[dim]).astype(np.float32) for dim in axes]

    def batched(module):
        return jax.vmap(lambda a, b: module.linear_recurrence(a, b, axis, return_final=True), axes)

    assert_close(batched(jaxscan)(*args), expect(batched(jaxscan.reference), *args))
    assert kernels(batched(jaxscan), *args) == ["recurrence"]
    assert "while" not in jax.jit(batched(jaxscan)).lower(*args).as_text()


def test_vmap_over_options_alone(backend):
    x = np.random.default_rng(0).normal(size=(2, 9)).astype(np.float32)

    def run(module):
        def scan(resets, offset):
            return module.cummax(x, 1, resets=resets, return_indices=True, index_offset=offset)

        return jax.vmap(jax.vmap(scan, (0, None)), (None, 0))(
            np.eye(9, dtype=bool), np.arange(3, dtype=np.int32)
        )

    assert_close(run(jaxscan), run(jaxscan.reference), 0)


def value_and_vjp(a, b, cotangent, axis=1):
    out, pullback = jax.vjp(lambda a, b: jaxscan.linear_recurrence(a, b, axis), a, b)
    return out, pullback(cotangent)


def test_the_backward_pass_is_one_kernel():
    x = jax.ShapeDtypeStruct((4, 64, 32), jnp.float32)
    assert kernels(value_and_vjp, x, x, x) == ["recurrence", "recurrence_adjoint"]


@pytest.mark.parametrize(
    ("shape", "axis"), [((2**20,), 0), ((512, 2048), 0), ((513, 300), 0), ((8, 512, 256), 1)]
)
def test_temporaries_are_under_two_percent(shape, axis):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    limit = 0.02 * 4 * x.size
    for name in FUNCTIONS[:-1]:
        assert temporary_bytes(functools.partial(getattr(jaxscan, name), axis=axis), x) < limit
    assert temporary_bytes(functools.partial(value_and_vjp, axis=axis), x, x, x) < limit
    gain = jax.ShapeDtypeStruct(shape[-1:], jnp.float32)
    assert temporary_bytes(functools.partial(jaxscan.linear_recurrence, axis=axis), gain, x) < limit


def test_without_jit(native):
    with jax.disable_jit():
        assert_array_equal(
            jax.grad(lambda x: jaxscan.cumprod(x).sum())(jnp.array([2.0, 3])), [4, 2]
        )


def second_order(function, *args):
    def pulled_back(*args):
        out, pullback = jax.vjp(function, *args)
        return pullback(out)

    return jax.jvp(pulled_back, args, args)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_strict_promotion(native, function, dtype):
    problem = Problem(function, (2, 2), 1, dtype, **ALL_FLAGS)
    for module in (jaxscan, jaxscan.reference):
        scan, args = as_function(problem, module)
        with jax.numpy_dtype_promotion("strict"):
            results = jax.jit(functools.partial(second_order, scan))(*args)
        assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(results))
