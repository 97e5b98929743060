"""The factorisations of csrc/core/linalg.h agree with JAX's, and so do their derivatives.

A loop with no carry applies one to each of some matrices.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from tests.support.covering import sweep
from tests.support.loops import check, mapped, normal

_TYPES = ("float32", "complex64", "float64", "complex128")

pytestmark = pytest.mark.usefixtures("within")


def apply(function, *arrays):
    return jax.device_get(jax.jit(functools.partial(mapped(function), jaxscan.scan))(*arrays))


def with_singular_values(values, rows, columns, dtype, seed=0):
    """Returns three random matrices."""
    wide = np.promote_types(dtype, "f8")
    left, right = (
        np.linalg.qr(normal(3, n, len(values), seed=seed + i, dtype=wide))[0]
        for i, n in enumerate((rows, columns))
    )
    return ((left * values) @ right.mT).astype(dtype)


def well_conditioned(rows, columns, dtype):
    """A lone singular value is 3, because at 1 the log-determinant is only rounding error."""
    return with_singular_values(np.linspace(3, 1, min(rows, columns)), rows, columns, dtype)


def epsilon(dtype):
    return np.finfo(dtype).eps


def square_functions(a, b):
    definite = a @ a.conj().T
    sign, size = jnp.linalg.slogdet(a)
    solved = jnp.linalg.solve(a, b), jnp.linalg.solve(a, b[:, 0]), jnp.linalg.inv(a)
    return solved, sign, size, jnp.linalg.det(a / 2), jnp.linalg.cholesky(definite)


@pytest.mark.slow_when_emulated(but=("9-float32",))
@pytest.mark.parametrize(
    ("size", "dtype"),
    sweep(
        itertools.product((1, 2, 9, 16, 17, 33, 64), _TYPES), [(9, "float32"), (17, "complex128")]
    ),
)
def test_solves_determinants_and_cholesky(generating, size, dtype):
    with jax.enable_x64(dtype in _TYPES[2:]):
        arrays = well_conditioned(size, size, dtype), normal(3, size, 5, dtype=dtype)
        tolerance = 40 * epsilon(dtype) * max(size, 8) ** 0.5
        check(mapped(square_functions), *arrays, tolerance=tolerance, normwise=True)


def factors(a):
    tall = a if a.shape[0] >= a.shape[1] else a.T  # JAX has no derivative of a wide QR.
    full = lax.stop_gradient(a)
    return (
        lax.linalg.lu(a),
        jnp.linalg.qr(tall),
        jnp.linalg.qr(full, "complete"),
        jnp.linalg.qr(full),
    )


_SHAPES = [(1, 1), (5, 1), (1, 5), (7, 19), (19, 7), (32, 16), (48, 24), (64, 64)]


@pytest.mark.slow_when_emulated(but=("7-19",))
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    sweep([(*x, y) for x in _SHAPES for y in _TYPES], [(7, 19, "complex64"), (32, 16, "float64")]),
)
def test_lu_and_qr_have_lapacks_pivots_and_signs(generating, rows, columns, dtype):
    with jax.enable_x64(dtype in _TYPES[2:]):
        tolerance = 40 * epsilon(dtype) * max(rows, columns, 8) ** 0.5
        a = well_conditioned(rows, columns, dtype)
        check(mapped(factors), a, tolerance=tolerance, normwise=True)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("left_side", sweep([False, True], [False]))
def test_every_form_of_triangular_solve(generating, left_side):
    def solves(a, b):
        names = ("lower", "transpose_a", "conjugate_a", "unit_diagonal")
        forms = (
            dict(zip(names, x, strict=True)) for x in itertools.product((False, True), repeat=4)
        )
        return [lax.linalg.triangular_solve(a, b, left_side=left_side, **x) for x in forms]

    a = normal(3, 2, 9, 9, dtype="c8") / 8 + 2 * np.eye(9, dtype="f")
    b = normal(3, 2, *((9, 18) if left_side else (18, 9)), dtype="c8")
    check(mapped(solves), a, b, modes=["value"], normwise=True)


def _hard_matrices(dtype):
    """They are ill-conditioned, of lower rank, and too large or too small to square."""
    size, limit = 20, np.finfo(dtype).max ** 0.7
    graded = np.geomspace(1, 10 * epsilon(dtype), size)
    spectra = graded, np.arange(size) < 7, np.full(size, limit), np.full(size, 1 / limit)
    return np.concatenate([with_singular_values(x, size, size, dtype) for x in spectra])


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("dtype", sweep(_TYPES, ["float32", "complex128"]))
def test_hard_matrices_are_factorised_with_a_small_backward_error(generating, dtype):
    """Rounding decides their factors, which therefore cannot be compared with LAPACK's."""
    a = _hard_matrices(dtype)
    with jax.enable_x64(dtype in _TYPES[2:]):
        (lu, _, order), (q, r) = apply(lambda a: (lax.linalg.lu(a), jnp.linalg.qr(a)), a)
    eye, scale = np.eye(a.shape[-1]), np.abs(a).max((1, 2), keepdims=True)
    lower, permuted = np.tril(lu, -1) + eye, np.take_along_axis(a, order[..., None], 1)
    assert np.abs(lower).max() <= 2**0.5 + 1e-6
    assert np.array_equal(r, np.triu(r))
    for error in (lower @ (np.triu(lu) / scale) - permuted / scale, q @ (r / scale) - a / scale):
        assert np.abs(error).max() < 40 * epsilon(dtype)
    assert np.abs(q.conj().mT @ q - eye).max() < 20 * epsilon(dtype)


@pytest.mark.slow_when_emulated
def test_derivatives_at_ill_conditioned_matrices(generating, x64):
    def function(a, b):
        return jnp.linalg.solve(a, b), jnp.linalg.slogdet(a)[1], jnp.linalg.qr(a)

    condition = 1e7
    a = with_singular_values(np.geomspace(1, 1 / condition, 12), 12, 12, "f8")
    tolerance = 10 * condition * epsilon("f8")
    check(mapped(function), a, normal(3, 12, dtype="f8"), tolerance=tolerance, normwise=True)


@pytest.mark.slow_when_emulated
def test_exactly_singular_matrices_give_what_jax_gives(generating):
    def function(a):
        return (
            lax.linalg.lu(a),
            jnp.linalg.qr(a),
            jnp.linalg.slogdet(a),
            jax.value_and_grad(jnp.linalg.det)(a),
            jnp.linalg.cholesky(a),
            jnp.isfinite(jnp.linalg.inv(a)).all(),
        )

    regular = normal(10, 10) / 8 + np.eye(10, dtype="f")
    kept = np.arange(10) != np.array([[0], [4], [9]])
    a = np.stack(
        [*(regular * kept[:, None]), 0 * regular, np.triu(regular), -np.eye(10, dtype="f")]
    )
    check(mapped(function), a, modes=["value"], normwise=True)


def test_a_factor_of_one_element_broadcasts(generated):
    check(mapped(lambda a: a / jnp.linalg.qr(a)[1]), normal(2, 33, 1), modes=["value"])
