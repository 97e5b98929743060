"""First derivatives of every function, against the chain rule in a NumPy loop."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxscan
from tests.support.covering import pairwise, sweep
from tests.support.derivatives import check_derivatives
from tests.support.problems import (
    ALL_FLAGS,
    EXTREMA,
    FUNCTIONS,
    Problem,
    as_function,
    covering_flags,
    flag_sets,
)
from tests.support.tolerance import assert_close, expect
from tests.support.transforms import like


def problems_of(function, all_flags):
    """cummin differs from cummax by one flag, so it does not take every option."""
    problems = [Problem(function, (7, 3), 0, "float64", **ALL_FLAGS)]
    if function != "cummin":
        problems += [Problem(function, (5, 6), 1, final=True, **flags) for flags in all_flags]
    if function in EXTREMA:
        for ties, nan in itertools.product(("first", "last"), ("propagate", "ignore")):
            problems.append(Problem(function, (5, 9), 1, ties=ties, nan=nan, specials=True))
    elif function != "cumlogsumexp":
        problems.append(Problem(function, (2, 7, 3), 1, "complex64", thin=(0, 1), **ALL_FLAGS))
    return problems


@pytest.mark.parametrize("function", FUNCTIONS)
def test_jvp_and_vjp(backend, function):
    check_derivatives(problems_of(function, flag_sets()))


@pytest.mark.parametrize("flags", sweep([covering_flags, flag_sets], default=[covering_flags]))
@pytest.mark.parametrize("function", FUNCTIONS)
def test_jvp_and_vjp_of_the_reference(function, flags):
    check_derivatives(problems_of(function, flags()), jaxscan.reference)


def in_half_precision(length, dtypes):
    options = {"initial": True, "final": True, "thin": (0,)}
    return [Problem(f, (3, length), 1, dtype, **options) for f in FUNCTIONS for dtype in dtypes]


def test_half_precision(backend):
    check_derivatives(in_half_precision(40, ["bfloat16", "float16"]), roundings=2)


def test_half_precision_of_the_reference():
    check_derivatives(in_half_precision(7, ["bfloat16"]), jaxscan.reference, roundings=2)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_against_finite_differences(native, x64, function):
    function, args = as_function(Problem(function, (2, 7), 1, "float64", **ALL_FLAGS), jaxscan)
    untied = [x + noise / 10 for x, noise in zip(args, like(args, 3), strict=True)]
    check_grads(jax.jit(function), untied, order=2, eps=1e-6)


SHAPES = [
    *((40, 1, 1), (41, 3, 1), (3, 16, 1), (40, 17, 1), (2, 1025, 1)),
    *((2, 300, 3), (2, 130, 17), (2, 70, 300), (1, 20_001, 8), (1, 2100, 70)),
]
LAYOUTS = pairwise(
    SHAPES,
    ["float32", "float64", "complex64", "complex128"],
    [{}, {"reverse": True, "initial": True, "resets": True}, {"exclusive": True, "initial": True}],
)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_backward_kernel_layouts(backend, shape):
    problems = [
        Problem("linear_recurrence", shape, 1, dtype, final=True, **flags)
        for layout, dtype, flags in LAYOUTS
        if layout == shape
    ]
    check_derivatives(problems, modes=("vjp",), roundings=400)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_one_argument_and_one_result_at_a_time(native, function):
    """Zero tangents and cotangents are symbolic, and each takes its own path through the rules."""
    problem = Problem(function, (2, 4), 1, initial=True, resets=True, final=True, thin=(0,), seed=1)

    def jacobians(module, jacobian, *args):
        function, _ = as_function(problem, module)
        return [
            jacobian(lambda *a, k=k: function(*a)[k], i)(*args)
            for k in (0, 1)
            for i in range(len(args))
        ]

    _, args = as_function(problem, jaxscan)
    wanted = expect(functools.partial(jacobians, jaxscan.reference, jax.jacfwd), *args)
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jax.jit(functools.partial(jacobians, jaxscan, jacobian))(*args), wanted)


def test_gradient_follows_the_index(backend):
    x = np.random.default_rng(0).integers(0, 4, (6, 50)).astype(np.float32)

    def total(x):
        values, indices = jaxscan.cummin(x, 1, reverse=True, return_indices=True)
        return values.sum(), indices

    gradient, indices = jax.grad(total, has_aux=True)(x)
    np.testing.assert_array_equal(gradient, [np.bincount(row, minlength=50) for row in indices])


def test_logsumexp_gradient_at_infinities(module):
    x = jnp.array([-np.inf, 0, np.inf, 1, np.inf])
    np.testing.assert_array_equal(
        jax.grad(lambda x: module.cumlogsumexp(x).sum())(x), [0, 1, 2, 0, 1]
    )
