"""Sums are computed where they are written, and moving work out of a loop changes no result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.loops import check, mapped, normal

ZERO = np.float32(0)
# The first is summed within one problem, and the second by a loop of its own.
TERM_COUNTS = [2, 1024]


def make_identity(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (backward(cotangent),))
    return identity


@pytest.mark.slow_when_emulated(but=("1024",))
@pytest.mark.parametrize("term_count", TERM_COUNTS)
def test_a_balanced_sum_is_complete_before_it_is_accumulated(generating, term_count):
    xs = np.tile(np.float32([2**20, -(2**20)]), (200, term_count // 2))
    assert jaxscan.scan(lambda c, x: (c + x.sum() + 0.25, None), ZERO, xs)[0] == 50


@pytest.mark.parametrize("term_count", TERM_COUNTS)
def test_an_unstable_fixed_point_stays(generated, term_count):
    xs = np.full((100, term_count), 1 / term_count, "f4")
    assert jaxscan.scan(lambda c, x: (1.5 * c - x.sum(), None), ZERO + 2, xs)[0] == 2


@pytest.mark.parametrize("term_count", TERM_COUNTS)
def test_later_operations_see_the_total(generated, term_count):
    def use_total(x, index, zero):
        total = x.sum(0)
        return jnp.take(total, index, fill_value=-1), total[0] / zero

    xs = np.zeros((2, term_count, 3), "f4")
    xs[:, 0] = 8
    taken, ratios = mapped(use_total)(jaxscan.scan, xs, np.array([0, 7]), np.zeros(2, "f4"))
    assert_array_equal(taken, [8, -1])
    assert_array_equal(ratios, np.inf)


def test_a_tangent_of_a_sum_is_complete_too(generated):
    xs = np.tile(np.float32([2**20, -(2**20), 0.25]), (200, 1))

    def accumulate(xs):
        return jaxscan.scan(lambda c, x: (c + x.sum(), None), ZERO, xs)[0]

    assert jax.jvp(accumulate, (xs,), (xs,)) == (50, 50)


def test_a_sum_in_a_gradient_inside_the_step_is_complete(generated):
    def compute_gradient(x):
        return jax.grad(lambda weight: (weight * x).sum() + weight * 0.25)(ZERO)

    xs = np.tile(np.float32([2**24, -(2**24)]), (3, 512))
    assert_array_equal(mapped(compute_gradient)(jaxscan.scan, xs), 0.25)


def list_loops(function, *shapes):
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x, "f4") for x in shapes))
    return [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "jaxscan_loop"]


@pytest.mark.parametrize(
    ("reduce", "shape"),
    [
        (jnp.mean, (100, 100, 100)),
        (jax.checkpoint(jnp.mean), (300_000,)),
        (lambda x: lax.fori_loop(0, 2, lambda _, total: total + x.sum(), ZERO), (300_000,)),
    ],
    ids=["short axes", "checkpoint", "inner loop"],
)
def test_a_large_sum_does_not_prevent_a_kernel(reduce, shape):
    def simulate(xs):
        return jaxscan.scan(lambda h, x: (jnp.tanh(h + x), reduce(h)), xs[0], xs)[1]

    assert len(list_loops(simulate, (100, *shape))) == 1


def test_large_intermediates_after_a_sum_stay_in_a_loop():
    def simulate(currents, times, frequencies):
        def step(state, x):
            return state + x[0], state.mean() * jnp.cumsum(jnp.sin(x[1] * frequencies)).max()

        return jaxscan.scan(step, jnp.zeros(300), (currents, times))[1]

    assert len(list_loops(simulate, (100_000, 300), (100_000,), (4096,))) == 2


def test_a_fill_value_is_no_share_of_a_cotangent(generated):
    fill = make_identity(lambda x: jnp.take(x, jnp.array([0, 7]), fill_value=-1))

    def model(scan, shared, *xs):
        return scan(lambda _, x: (None, fill(shared * x[0])[None] * x[1][:, None]), None, xs)[1]

    check(model, normal(2), normal(3), normal(3, 400))


def simulate_population(scan, leak, weight, currents):
    def step(state, current):
        voltage, gain, total = state
        voltage = jnp.tanh(leak * voltage + current)
        rate = voltage.mean() * weight
        return (voltage, jnp.cos(gain), 0.9 * total + gain * rate), (rate, voltage)

    return scan(step, (jnp.zeros_like(currents[0]), weight, leak), currents)


@pytest.mark.slow_when_emulated
def test_problems_stay_independent_before_a_sum(generating):
    """As one problem, this many would exceed the limit on the size of an array."""
    arguments = ZERO + 0.9, ZERO + 2, normal(3, 2**18 + 5) + 1
    check(simulate_population, *arguments, modes=("jvp", "squares"), in_float64=True, normwise=True)


def test_a_custom_vjp_beside_a_look_up_runs_at_each_step(generated):
    clip_gradient = make_identity(lambda cotangent: jnp.clip(cotangent, -1, 1))
    read_scaled = jax.jit(
        lambda table, w, t: clip_gradient(w) * table[t] + clip_gradient(table)[t // 2]
    )

    def compute_loss(table, w):
        return mapped(lambda t: read_scaled(table, w, t))(jaxscan.scan, jnp.arange(64)).sum()

    table_gradient, gradient = jax.grad(compute_loss, (0, 1))(jnp.ones(64), 1.0)
    assert gradient == 64
    assert_array_equal(table_gradient, [3] * 32 + [1] * 32)


def test_a_custom_vmap_beside_a_look_up_is_not_mapped(generated):
    shift = jax.custom_batching.custom_vmap(lambda t: t + 1)
    shift.def_vmap(lambda size, is_batched, t: (t * 0, True))
    table = jnp.arange(100.0)
    read_shifted = jax.jit(lambda table, t: table[shift(t)] * shift(t))
    actual = mapped(lambda t: read_shifted(table, t))(jaxscan.scan, jnp.arange(64))
    assert_array_equal(actual, np.arange(1, 65) ** 2)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_random_numbers_beside_a_look_up_are_those_of_a_loop(generated, generator):
    key, table = jax.random.key(0, impl=generator), jnp.arange(64.0)

    @jax.jit
    def draw(table, t):
        first, second = jax.random.split(jax.random.fold_in(key, t))
        return table[jax.random.randint(first, (), 0, 64)] + jax.random.uniform(second)

    model = mapped(lambda t: draw(table, t))
    assert_array_equal(model(jaxscan.scan, jnp.arange(64)), model(lax.scan, jnp.arange(64)))


def run_gated_attention(scan, gates, keys, values):
    def step(state, inputs):
        gate, key, value = inputs
        key = key / jnp.linalg.norm(key)
        state = state * jnp.exp(-jax.nn.softplus(gate))[None] + jnp.outer(value, key)
        return state, state @ key

    return scan(step, jnp.zeros((values.shape[1], keys.shape[1])), (gates, keys, values))


@pytest.mark.slow_when_emulated
def test_gates_that_problems_share_leave_the_kernel(generating):
    arguments = normal(21, 8), normal(21, 8, seed=1), normal(21, 40)
    model = functools.partial(run_gated_attention, jaxscan.scan)
    (eqn,) = list_loops(model, *(x.shape for x in arguments))
    primitives = {x.primitive.name for x in eqn.params["loop"].step.jaxpr.eqns}
    assert primitives.isdisjoint({"exp", "log1p", "jit"})
    check(run_gated_attention, *arguments, normwise=True)
