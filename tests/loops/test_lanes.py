"""The ways in which the CPU's kernels fill lanes that a loop's problems would leave idle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from jaxscan import Schedule
from tests.support.loops import SMALL, check, differentiated, normal
from tools import backends


@pytest.fixture(params=backends.instruction_sets(), ids=lambda backend: backend.name)
def cpu(request):
    with backends.generating_on(request.param):
        yield


def sources(model, *args, schedule=None):
    """Returns the source of each kernel of a model's gradient."""
    scan = functools.partial(jaxscan.scan, schedule=schedule)
    program = differentiated(functools.partial(model, scan), "vjp")
    return [entry.source for entry in jaxscan.explain(program, *args)]


def replays_in_lanes(*args, **options):
    return "replay_lanes" in sources(*args, **options)[-1]


def switching(scan, weights, xs, flags, divisor):
    """Its tape has booleans and integers, and a replay divides and looks a number up."""
    table = np.arange(7, dtype=np.int32) ** 2

    def step(carry, inputs):
        (h, count), (x, flag) = carry, inputs
        gain = jnp.asarray(table)[count // divisor % 7].astype(h.dtype) / 72
        h = jnp.where(flag, h[::-1] * gain, jnp.tanh(weights * h)) + jnp.maximum(x[0], x[1:])
        return (h, count + 3), jnp.log(1 + h @ h)

    return scan(step, (weights, 0), (xs, flags))


def switching_data(steps, dtype=np.float32):
    weights, xs = normal(2, dtype=dtype) / 2, normal(steps, 3, dtype=dtype)
    return weights, xs, normal(steps) > 0, np.int32(2)


@pytest.mark.optimised
@pytest.mark.parametrize("reverse", [False, True])
def test_a_lone_problem_replays_its_chunks_in_lanes(cpu, reverse):
    """The lengths give one short chunk, a chunk for each lane, and two rounds and a bit."""
    for steps in (5, 256, 547):
        data = switching_data(steps)
        assert replays_in_lanes(switching, *data)
        check(switching, *data, reverse=reverse)


def test_a_replay_in_lanes_may_call_the_c_library(generated, x64):
    data = switching_data(300, np.float64)
    assert "v < lanes" in sources(switching, *data)[-1]
    check(switching, *data, tolerance=1e-13)


@pytest.mark.parametrize(("chunk", "has_lanes"), [(1, True), (35, True), (4096, False)])
def test_the_chunk_sets_the_size_of_the_tape(generated, chunk, has_lanes):
    data, schedule = switching_data(4200), Schedule(tile=chunk)
    assert replays_in_lanes(switching, *data, schedule=schedule) == has_lanes
    check(switching, *data, schedule=schedule)


@pytest.mark.optimised
def test_a_replay_in_lanes_has_the_bits_of_the_forward_pass(cpu):
    """The map is chaotic, so a chunk would magnify any difference. Each gradient is a state."""

    def total(weights):
        def step(h, weight):
            return jnp.abs(jnp.log(h + 1e-3)) * jnp.exp(jnp.tanh(h) - h), (weight * h, h)

        terms, states = jaxscan.scan(step, 0.3, weights)[1]
        return terms.sum(), states

    assert "replay_lanes" in jaxscan.explain(jax.grad(total, has_aux=True), np.ones(600))[-1].source
    replayed, states = jax.jit(jax.grad(total, has_aux=True))(np.ones(600, np.float32))
    np.testing.assert_array_equal(replayed, states)


@pytest.mark.parametrize("batch", [70, 290])
def test_long_chains_are_interleaved(cpu, batch):
    """That changes no bit. The last group has vectors with no problem."""
    workload = SMALL["diffusion"].resized(batch=batch)
    data, results = workload.data(), []
    for schedule in (None, Schedule(vector=16)):
        scan = functools.partial(jaxscan.scan, schedule=schedule)
        program = jax.jit(differentiated(workload.on(scan), "vjp"))
        is_interleaved = {"(&line)[1]" in x.source for x in jaxscan.explain(program, *data)}
        assert is_interleaved == {schedule is None}
        results.append(program(*data))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_an_idle_vector_of_an_interleaved_step_does_not_divide_by_zero(generated):
    def draws(scan, divisor, keys):
        def step(key, _):
            key, drawn = jax.random.split(key)
            return key, jax.random.bits(drawn) // divisor

        return jax.vmap(lambda key: scan(step, key, None, 20)[1])(keys)

    data = np.uint32(7), jax.random.split(jax.random.key(0), 257)
    assert "(&line)[3]" in sources(draws, *data)[0]
    check(draws, *data, modes=["value"])


@pytest.mark.parametrize(
    ("size", "function"), [(8, jnp.exp), (6, jnp.sin), (4, jnp.exp), (2, jnp.sin)]
)
def test_narrow_rows_share_a_vector(cpu, within, size, function):
    def model(scan, weights, xs):
        def step(h, x):
            terms = function(-jnp.abs(h[:, :, None] + weights[None])).mean(1)
            h = jnp.tanh(terms + x) + jnp.tanh(h.mean(0, keepdims=True)) / 4
            return h, h

        return scan(step, xs[0], xs)

    data = normal(size, size), normal(19, size, size)
    forward, backward = sources(model, *data)
    assert "fold_packed" in forward
    assert "for_each_packed" in backward
    check(model, *data, normwise=True)
