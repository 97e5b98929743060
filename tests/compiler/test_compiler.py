"""Each primitive that a combine may use, against JAX's own evaluation of it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from benchmarks.combines import MODELS
from tests.support.custom import TABLE, TRANSCENDENTAL, elements, normal, on_pairs
from tests.support.internals import scalars, trace
from tests.support.tolerance import assert_close
from tests.support.transforms import assert_same_derivatives, expect_derivatives, with_derivatives
from tools import backends


def flattened(functions, x, y):
    return jnp.concatenate([jnp.ravel(f(x, y)).astype(x.dtype) for f in functions])


def by_kernel(functions, x, y):
    """Every function of each pair (x[i], y[i]), from one kernel with room for them all."""
    room = max(x[0].size, len(jax.eval_shape(functools.partial(flattened, functions), x[0], y[0])))

    def pad(values):
        return jnp.pad(values.ravel(), (0, room - values.size))

    def combine(*pair):
        return pad(flattened(functions, *(z[: x[0].size].reshape(x.shape[1:]) for z in pair)))

    return on_pairs(combine, jax.vmap(pad)(x), jax.vmap(pad)(y))


def by_jax(functions, x, y):
    made = jax.vmap(functools.partial(flattened, functions))(x, y)
    return jnp.pad(made, ((0, 0), (0, max(0, x[0].size - made.shape[1]))))


def both_ways(functions):
    return [functools.partial(way, functions) for way in (by_kernel, by_jax)]


def both(functions, x, y):
    return [jax.jit(way)(x, y) for way in both_ways(functions)]


def all_pairs(values, dtype):
    return np.array(list(itertools.product(np.array(values).astype(dtype), repeat=2)), dtype).T


def unary(*functions):
    return [lambda x, _, f=f: f(x) for f in functions]


def casts(*dtypes):
    return unary(*(functools.partial(lax.convert_element_type, new_dtype=d) for d in dtypes))


ORDER = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
BITS = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, *unary(lax.bitwise_not)]
ARITHMETIC = [
    lax.add,
    lax.sub,
    lax.mul,
    lax.div,
    lax.rem,
    *unary(lax.neg, lax.sign, jnp.abs, lax.square),
]
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -2.5,
    3.5,
    7,
    300,
    -70_000,
    2.0**31,
    -(2.0**63),
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8"])
@pytest.mark.optimised
@pytest.mark.slow_when_emulated(but=["i1", "i8"])
def test_integers(generating, x64, dtype):
    limits = np.iinfo(dtype)
    x, y = all_pairs([0, 1, -1, 2, 7, -7, 8, 31, 32, 64, 100, limits.min, limits.max], dtype)
    shifts = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    more = [jnp.floor_divide, jnp.mod, lambda x, y: jnp.clip(x, y, 9), *unary(lambda x: x**3)]
    functions = [
        *ORDER,
        *BITS,
        *ARITHMETIC,
        *shifts,
        *more,
        *casts("?", "u1", "i2", "u8", "f4", "f8"),
    ]
    assert_array_equal(*both(functions, x, y))


def test_bools(generating):
    functions = [*ORDER, *BITS, jnp.add, jnp.multiply, *casts("f4", "i1")]
    assert_array_equal(*both(functions, *all_pairs([False, True], "?")))


@pytest.mark.parametrize("dtype", ["f4", "f8", jnp.bfloat16])
@pytest.mark.optimised
@pytest.mark.slow_when_emulated(but=["f4", "bfloat16"])
def test_exact_float_operations(generating, x64, dtype):
    rounding = unary(lax.floor, lax.ceil, lax.round, jnp.rint, jnp.sqrt, jnp.isfinite, jnp.signbit)
    converted = casts("?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", jnp.bfloat16, "f4")
    functions = [*ORDER, *ARITHMETIC, *rounding, *converted, jnp.copysign]
    ours, theirs = (np.asarray(z, "f8") for z in both(functions, *all_pairs(SPECIAL, dtype)))
    assert_array_equal(ours, theirs)
    assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.slow_when_emulated(but=["f4"])
def test_functions_are_good_to_4_ulp(backend, x64, dtype):
    random = np.random.default_rng(0)
    drawn = random.normal(size=(2, 3000)) * 10 ** random.uniform(-4, 2, (2, 3000))
    drawn[0, :400] = np.linspace(-89, 89, 400)  # These reach both ends of a float's exp.
    drawn[0, 400:404] = -87.336, -87.337, 88.7228, 88.7229
    x, y = np.concatenate([all_pairs(SPECIAL, dtype), drawn.astype(dtype)], 1)
    functions = [*unary(*(function for function, _ in TRANSCENDENTAL.values())), lax.pow, lax.atan2]
    with backends.generating_on(backend), np.errstate(all="ignore"):
        ours = np.asarray(by_kernel(functions, x, y)).T
        x, y = x.astype(np.longdouble), y.astype(np.longdouble)
        exact = [
            *(f(x) for _, f in TRANSCENDENTAL.values()),
            np.power(x, y, dtype="f8"),
            np.arctan2(x, y),
        ]
        for name, actual, right in zip([*TRANSCENDENTAL, "pow", "atan2"], ours, exact, strict=True):
            right, limits = right.astype(dtype), np.finfo(dtype)
            np.testing.assert_allclose(actual, right, 4 * limits.eps, limits.tiny, err_msg=name)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.slow_when_emulated(but=["c8"])
def test_complex(generating, x64, dtype):
    x, y = (normal(200, seed=seed) + 1j * normal(200, seed=seed + 1) for seed in (0, 2))
    names = ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "logistic")
    functions = unary(*(getattr(lax, name) for name in (*names, "abs", "sign", "conj", "imag")))
    functions += [
        lax.mul,
        lax.div,
        lax.pow,
        lax.eq,
        lambda *pair: jnp.maximum(*lax.stop_gradient(pair)),  # JAX 0.11 has no derivative of it.
        *unary(lambda z: z**-2, jnp.angle),
    ]
    args = x.astype(dtype), y.astype(dtype)
    ours = with_derivatives(functools.partial(by_kernel, functions), args, ["vjp"])
    theirs = expect_derivatives(functools.partial(by_jax, functions), args, ["vjp"])
    np.testing.assert_allclose(ours["value"], theirs.values["value"], 100 * np.finfo(dtype).eps)
    assert_close(ours, theirs, 100 * np.finfo(dtype).eps)


def index(y):
    return (y[0] * 3).astype(int)


STRUCTURE = {
    "moving": [
        lambda x, y: jnp.concatenate([x[1:, ::2], y[:2, 1:3]], 1).T,
        lambda x, y: jnp.pad(x[:1], ((1, 0), (2, 1)), constant_values=y[0, 0]),
        lambda x, y: lax.pad(x[0], 0.0, [(-1, 1, 1)]),
        lambda x, y: jnp.stack(jnp.split(x.reshape(2, 6), [2, 4], 1), 1)[::-1],
        lambda x, y: jnp.tile(jnp.unstack(y)[1], 2) + jnp.arange(8),
        lambda x, y: jnp.tril(jnp.roll(x, 1, 0)) + jnp.trace(y),
    ],
    "reducing": [
        lambda x, y: jnp.einsum("ij,kj->ki", x, y),
        lambda x, y: jnp.stack([x.sum(0), x.prod(0), x.max(0), y.min(0), x.argmax(0), y.argmin(0)]),
        lambda x, y: (x > 0).any(1) ^ (y > -1).all(1),
        lambda x, y: jnp.cumsum(x, 1) + lax.cummax(y, 0, reverse=True),
        lambda x, y: lax.cumlogsumexp(jnp.where(y > 0, -jnp.inf, x), 1, reverse=True),
        lambda x, y: lax.custom_root(lambda z: z * z - x, y, lambda f, z: z - f(z), lambda f, z: z),
        lambda x, y: jax.nn.softmax(x[0]) + jax.checkpoint(jax.nn.softplus)(y[0]),
        lambda x, y: lax.switch(index(y)[0], [jnp.sin, jnp.cos, jax.nn.relu], x[0]),
    ],
    "indexing": [
        lambda x, y: x[index(y)[0]],
        lambda x, y: x.at[index(y)[:2], index(x)[:2]].get(mode="fill", fill_value=5),
        lambda x, y: jnp.take(x, index(y)[:2], 1, mode="clip"),
        lambda x, y: jnp.asarray(TABLE)[index(x)[0], index(y)[0]],
        lambda x, y: x.at[1, ::2].set(y[0, :2]),
        lambda x, y: x[0].at[index(y)].add(y[1]),
        lambda x, y: lax.dynamic_update_slice(x[0], y[0, :2], index(y)[:1]),
    ],
}


@pytest.mark.parametrize("name", STRUCTURE)
def test_structure(generated, name):
    args = (normal(60, 3, 4), normal(60, 3, 4, seed=1))
    assert_same_derivatives(*both_ways(STRUCTURE[name]), *args)


def definite(x):
    return x @ x.conj().T + jnp.eye(len(x), dtype=x.dtype)


def triangular(left_side, lower, transpose_a):
    def solve(x, y):
        options = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
        return lax.linalg.triangular_solve(definite(x), y, conjugate_a=transpose_a, **options)

    return solve


LINEAR_ALGEBRA = [
    jnp.linalg.solve,
    lambda x, _: jnp.linalg.inv(x),
    lambda x, _: jnp.stack(jnp.linalg.slogdet(x)),
    lambda x, _: jnp.linalg.cholesky(definite(x)),
]


@pytest.mark.parametrize(("order", "dtype"), [(1, "f8"), (3, "c16"), (8, "f8")])
@pytest.mark.ci
def test_linear_algebra(generated, x64, order, dtype):
    x, y, z = (normal(20, order, order, seed=seed, dtype=dtype) for seed in range(3))
    x = x + 1j * z if dtype == "c16" else x
    x[::2, 0, 0] *= order == 1  # These need a pivot.
    functions, modes = LINEAR_ALGEBRA, ["vjp"] * (order < 8)
    if dtype == "c16":
        flags = [
            (True, True, False),
            (True, False, True),
            (False, True, True),
            (False, False, False),
        ]
        functions = [*functions, *itertools.starmap(triangular, flags)]
    assert_same_derivatives(*both_ways(functions), x, y, modes=modes, tolerance=1e-10)


def test_singular_matrices(generated):
    x = np.float32([np.zeros((3, 3)), np.ones((3, 3)), -np.eye(3), np.diag([1, np.nan, 1])])
    functions = [LINEAR_ALGEBRA[2], lambda x, _: jnp.linalg.cholesky(x)]
    ours, theirs = both(functions, x, x)
    assert_array_equal(ours[:3], theirs[:3])
    assert np.isnan(ours[3, 1])


@pytest.mark.parametrize(
    ("combine", "elems", "counts"),
    [
        (MODELS["packed blocks"].combine, elements("packed blocks", 2, 1000), [4, 2]),
        (MODELS["kalman"].combine, elements("kalman", 2), [16, 4, 16, 4, 16]),
        (jnp.matmul, np.ones((2, 500, 3, 3)), [9]),
        # The columns of the state are scanned apart.
        (
            lambda x, y: (y[0] @ x[0], y[0] @ x[1] + y[1]),
            (np.ones((2, 3, 3)), np.ones((2, 3, 99))),
            [9, 3],
        ),
        (
            lambda x, y: (x.reshape(-1, 2, 2) @ y.reshape(-1, 2, 2)).reshape(x.shape),
            np.ones((2, 7, 400)),
            [4],
        ),
        (
            lambda x, y: jnp.stack([x[:, ::2], y[:, 1::2]], 2).reshape(x.shape),
            np.ones((2, 600)),
            [2],
        ),
        (lambda x, y: x + y.mT, np.ones((2, 6, 6)), [36]),
        (lambda x, y: x + y.reshape(-1, 3, 2).mT, np.ones((2, 2, 3)), [6]),
        (lambda x, y: x + jnp.roll(y, 4, 1), np.ones((2, 12)), [3]),
    ],
)
def test_batch_axes_are_inferred(combine, elems, counts):
    leaves, tree = jax.tree.flatten(elems)

    def flat(*pair):
        return jax.tree.leaves(combine(*map(tree.unflatten, pair)))

    shapes = scalars.scalarise(trace(flat, leaves, 0, (), scalars.fits_in_state)[0]).shapes
    assert [shapes["x", i].count for i in range(len(leaves))] == counts


@pytest.mark.parametrize("reverse", [False, True])
def test_short_loops_are_unrolled(generated, reverse):
    def loops(x, y):
        def step(carry, factor):
            return (jnp.sin(carry[0]) * factor + y[0], carry[1] + 1), carry[0] * carry[1]

        (last, _), stacked = lax.scan(step, (x[0], 1.0), y, reverse=reverse)
        return jnp.append(stacked, lax.fori_loop(0, 3, lambda i, z: z * x[1] + i, last))

    args = normal(5, 3), normal(5, 3, seed=1)
    assert_same_derivatives(*both_ways([loops]), *args, modes=("jvp", "vjp"))
