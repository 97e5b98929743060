"""A value has the same bits in every kernel of a loop, and in every use within one kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.internals import force_emitter
from tests.support.loops import mapped, normal

_MATRIX = normal(40, 40) / 3


def _square_and_subtract(state):
    square = state * state
    return square - 1.9, square


_square_with_jvp = jax.custom_jvp(lambda x: x * x)
_square_with_jvp.defjvp(lambda xs, tangents: (xs[0] * xs[0], 2 * xs[0] * tangents[0]))


def _solve(state):
    matrix = state[:9].reshape(3, 3) + 4 * np.eye(3, dtype=state.dtype)
    factor = jnp.linalg.cholesky(matrix @ matrix.T)
    solution = jnp.linalg.solve(matrix, factor).ravel()
    return jnp.concatenate([jnp.sin(20 * solution), state[9:]]), factor


def _rotate(state):
    z = lax.complex(state[:20], state[20:])
    z = z * z[::-1] + z.conj() * z
    return jnp.sin(3 * jnp.concatenate([z.real, z.imag])), z


# Each map is chaotic, so a difference of one rounding grows to order 1. It also returns a value
# that the kernel of a derivative does not need.
CHAOTIC_MAPS = {
    "product with two uses": _square_and_subtract,
    "two products in a sum": lambda x: (jnp.sin(3.7 * x + x * x[::-1]), x),
    "library functions": lambda x: (jnp.cos(9 * jnp.log1p(x * x)) * jnp.exp(-0.1 * x), x),
    "matrix product": lambda x: (jnp.sin(3 * _MATRIX.astype(x.dtype) @ x), x.sum()),
    "sum of products": lambda x: (jnp.sin(5 * x + (x * x[::-1]).sum()), x),
    "sum over two axes": lambda x: (jnp.sin(5 * x + x.reshape(20, 2).sum()), x),
    "custom derivative": lambda x: (_square_with_jvp(x) - 1.9, x),
    "factorisations": _solve,
    "complex products": _rotate,
}


def simulate_map(function, state, weights):
    def step(state, weight):
        state, extra = function(state)
        return state, (weight * state, extra)

    return jaxscan.scan(step, state, weights)[1]


def make_start(dtype="f4"):
    return np.linspace(0.1, 0.9, 40, dtype=dtype), np.ones((200, 40), dtype)


@pytest.mark.slow_when_emulated(but=("matrix",))
@pytest.mark.parametrize("name", CHAOTIC_MAPS)
def test_derivatives_follow_the_returned_trajectory(generating, name):
    state, weights = make_start()

    @jax.jit
    def differentiate(weights):
        def simulate(weights):
            return simulate_map(CHAOTIC_MAPS[name], state, weights)

        states, tangents, extra = jax.jvp(simulate, (weights,), (weights,), has_aux=True)
        return states, tangents, jax.grad(lambda x: simulate(x)[0].sum())(weights), extra

    states, tangents, gradient, _ = differentiate(weights)
    assert_array_equal(states, simulate_map(CHAOTIC_MAPS[name], state, weights)[0])
    assert_array_equal(tangents, states)
    assert_array_equal(gradient, states)


@pytest.mark.slow_when_emulated(but=("sum of products",))
@pytest.mark.parametrize("name", CHAOTIC_MAPS)
def test_every_layout_computes_the_same_bits(generating, monkeypatch, name):
    state, weights = make_start()

    def simulate(state):
        return simulate_map(CHAOTIC_MAPS[name], state, weights)[0]

    force_emitter(monkeypatch, "within")
    expected = jax.jit(lambda x: simulate(x))(state)
    force_emitter(monkeypatch, "across")
    assert_array_equal(jax.jit(lambda x: simulate(x))(state), expected)
    assert_array_equal(jax.jit(jax.vmap(simulate))(np.tile(state, (33, 1)))[-1], expected)


@pytest.mark.slow_when_emulated(but=("1100",))
@pytest.mark.parametrize("term_count", [13, 19, 70, 300, 1100])
def test_a_sum_has_one_order_along_rows_and_columns(generating, within, term_count):
    def add_terms(x):
        x = x + x[::-1, ::-1]  # This couples both axes.
        return x.sum(1), x[3].sum(), jnp.cumsum(x.T, 1).sum(0)[0], x[0].sum()

    rows, row, column, first_row = mapped(add_terms)(jaxscan.scan, normal(5, 16, term_count))
    assert_array_equal(rows[:, 3], row)
    assert_array_equal(column, first_row)


def test_a_64_bit_value_does_not_change_float32_rounding(generated, x64):
    state, weights = make_start()
    function = CHAOTIC_MAPS["product with two uses"]

    def simulate(widen):
        return simulate_map(lambda x: (function(x)[0] * 0.99 + 0.01, widen(x)), state, weights)

    assert_array_equal(simulate(lambda x: x.astype("f8"))[0], simulate(lambda x: x)[0])


def test_equal_products_cancel(generating, emitter):
    def subtract_products(scale, x, y):
        return [
            x * y - y * x,
            x**2 - x * x,
            x[0] * x[0] - x[0] * x[0],
            jnp.cross(x, x),
            (scale * x - jnp.max(scale * x)).max(),
        ]

    @jax.jit
    def map_steps(scale, *xs):
        return mapped(functools.partial(subtract_products, scale))(jaxscan.scan, *xs)

    for differences in map_steps(1234567.0, *(1e3 * normal(2, 9, 3))):
        assert_array_equal(differences, 0)


def test_a_barrier_and_an_inner_loop_round_their_values(generated):
    def round_values(x, square, half):
        return [
            lax.optimization_barrier(x * x) - square,
            lax.optimization_barrier(half + 1) - half,
            lax.fori_loop(0, 64, lambda _, total: total + 1, half) - half,
        ]

    x, halves = np.full(2, 1.1, "f4"), jnp.full(2, 2048, "bfloat16")
    for differences in mapped(round_values)(jaxscan.scan, x, x * x, halves):
        assert_array_equal(differences.astype("f4"), 0)


def test_a_sum_of_negative_zeros_is_positive(generated, emitter):
    assert not np.signbit(mapped(lambda x: x.sum())(jaxscan.scan, -np.zeros((2, 3), "f4"))).any()


def test_a_gradient_inside_a_step_is_rounded_like_any_value(generated):
    def observe_gradient(xs):
        def accumulate(weight):
            return jaxscan.scan(lambda c, x: (c + weight * x, None), 0 * weight, xs)[0]

        value = jax.grad(accumulate)(jnp.ones((), xs.dtype)) + xs[0] * 2**-9
        return value, value > 2

    values, flags = mapped(observe_gradient)(jaxscan.scan, jnp.ones((2, 2), "bfloat16"))
    assert_array_equal(flags, values > 2)


def observe_value(value):
    pair = jnp.stack([jnp.ones_like(value), value], -1)
    observations = value >= 1, value.astype("f4"), value.astype("i4"), jnp.floor(value)
    return value, *observations, jnp.argmin(pair, -1), jnp.sign(value), jnp.isfinite(value)


def make_halves(dtype):
    """The first sum rounds up to 1, and the second overflows."""
    info = jnp.finfo(dtype)
    below, rest = 1 - float(info.epsneg), 0.75 * float(info.epsneg)
    return jnp.array([[below, info.max, 3], [rest, info.max, 0.3]], dtype)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_value_is_rounded_where_it_is_observed(generating, emitter, dtype):
    x, y = make_halves(dtype)
    actual = mapped(lambda x, y: observe_value(x + y))(jaxscan.scan, x, y)
    jax.tree.map(assert_array_equal, actual, observe_value(x + y))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_combine_compares_the_rounded_value(generated, dtype):
    def add_and_compare(earlier, later):
        total = earlier[0] + later[0]
        return total, total >= 1

    terms = make_halves(dtype)
    totals, flags = jaxscan.associative_scan(add_and_compare, (terms, terms >= 1))
    assert_array_equal(flags, totals >= 1)
