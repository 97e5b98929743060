"""Each primitive on arrays that the lanes go along, against JAX's own evaluation of it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from benchmarks.workloads import WORKLOADS, gradient
from tests.support.covering import sweep
from tests.support.loops import check, check_workload, mapped, normal

TABLE = np.random.default_rng(0).normal(size=(50, 90)).astype("f")


def index(y):
    """Some are out of range, and some are equal."""
    return (y.real * 9).astype(int)


def products(x, y):
    stacked = jnp.stack([x, y, x * y])
    return (
        (x @ y.T, x.T @ y, x @ y[0], x[:, 0] @ y, jnp.vdot(x, y), jnp.outer(x[0], y[:, 1])),
        jnp.einsum("aij,akj->kai", stacked, stacked[::-1]),
        jnp.einsum("aij,bij->ab", stacked, stacked),
    )


def reductions(x, y):
    along = [(x.sum(d), x.max(d), y.min(d), (1 + x / 64).prod(d)) for d in (0, 1, None)]
    tests = (x > 2).any(1), (y > -2).all(0), lax.reduce_xor(index(x), [1]), index(y).max()
    running = jnp.cumsum(x, 1), lax.cummax(y, 0, reverse=True), jnp.cumprod(1 + y[0] / 64)
    places = x.argmax(0), y.argmin(1), index(x).argmax()
    return along, tests, running, places, jax.nn.logsumexp(x[:, None] + y[None], 2)


def moving(x, y):
    return (
        jnp.concatenate([x[1:, ::2], y[:-1, 1:3]], 1).T,
        jnp.pad(x, ((1, 0), (2, 1)), constant_values=y[0, 0]),
        lax.pad(x, x[0, 1], [(0, 2, 1), (-1, 1, 1)]),
        (x * y).reshape(x.shape[::-1])[::-1, ::-1] * 2,
        x.T.ravel()[3::5],
        jnp.stack([x, y], -1).sum(0),
        jnp.tile(jnp.unstack(y)[1], (2, 2)),
        jnp.tril(jnp.roll(x, 1, 1)) + jnp.trace(y),
    )


def indexing(x, y):
    rows, columns = index(y[0]), index(x[1])
    return (
        (x[rows], x[:, columns], x[rows, columns], x[rows[0]], (x > 0)[:, columns]),
        x.at[rows, columns].get(mode="fill", fill_value=5),
        jnp.take_along_axis(x, index(y), 1, mode="clip"),
        jnp.asarray(TABLE)[rows, columns],
        lax.dynamic_slice(x * 2, (rows[0], columns[0]), (2, 3)),
        lax.dynamic_update_slice(x, y[:2, :3], (rows[0], columns[0])),
        (x.at[rows].add(y[:1]), x.at[rows, columns].add(y[0]), x.at[1, ::2].set(y[0, ::2])),
        jax.vmap(lambda x, y: x.at[index(y)].add(y))(x, y),
        lax.sort((index(x), y), 1, num_keys=1),
    )


_FUNCTIONS = (products, reductions, moving, indexing)
_SHAPES = ((3, 5), (18, 37), (32, 16), (128, 128))


@pytest.mark.slow_when_emulated(but=("indexing-18", "reductions-18"))
@pytest.mark.parametrize(
    ("function", "shape"),
    sweep(itertools.product(_FUNCTIONS, _SHAPES), [(x, (18, 37)) for x in _FUNCTIONS]),
    ids=lambda x: getattr(x, "__name__", None) or str(x[0]),
)
def test_values_and_gradients(generating, within, function, shape):
    check(mapped(function), normal(2, *shape), normal(2, *shape, seed=1), normwise=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", _FUNCTIONS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_every_type_on_every_back_end(backend, within, function, dtype):
    if function is reductions and dtype.startswith("c"):
        function = lambda x, y: (x.sum(0), (1 + y / 64).prod(1), jnp.cumsum(x, 1))  # noqa: E731
    elif function is indexing and dtype.startswith("c"):
        function = lambda x, y: (x[:, index(y[0])], x.at[index(y[0])].add(y[:1]))  # noqa: E731
    with jax.enable_x64(dtype in ("f8", "c16")):
        arrays = (normal(2, 11, 21, seed=seed, dtype=np.dtype(dtype)) for seed in range(2))
        check(mapped(function), *arrays, tolerance=100 * np.finfo(dtype).eps, normwise=True)


def test_special_values_in_reductions(backend, within):
    def function(x):
        extremes = [(x.max(d), x.min(d)) for d in (0, 1)]
        signs = jax.tree.map(lambda x: jnp.signbit(x) & (x == 0), extremes)
        return extremes, signs, x.argmax(1), x.argmin(0), x.sum(1)

    random = np.random.default_rng(0)
    values = np.float32([0.0, -0.0, np.nan, np.inf, -np.inf])
    chances = [0.03, 0.97, 0, 0, 0], [0.97, 0.03, 0, 0, 0], [0.45, 0.45, 0.02, 0.04, 0.04]
    x = np.stack([random.choice(values, (19, 21), p=p) for p in chances])
    check(mapped(function), x, modes=["value"])


def _is_within(entry):
    return "within.h" in entry.source


@pytest.mark.parametrize(
    ("name", "sizes", "is_within"),
    [
        ("kalman, 4 states", {}, False),
        ("kalman, 16 states", {}, True),
        ("hmm", {"states": 128}, True),
        ("gru", {}, True),
        ("mamba", {}, False),
    ],
)
def test_the_emitter_suits_the_state(name, sizes, is_within):
    workload = WORKLOADS[name].resized(steps=64, **sizes)
    data = workload.data()
    report = jaxscan.explain(gradient(workload.on(jaxscan.scan), data), *data)
    assert [_is_within(x) for x in report] == [is_within] * 2


def test_the_source_does_not_grow_with_the_state():
    def lines(states):
        workload = WORKLOADS["hmm"].resized(steps=64, states=states)
        (entry,) = jaxscan.explain(workload.on(jaxscan.scan), *workload.data())
        return entry.source.count("\n")

    assert lines(128) < 1.2 * lines(16)


def test_a_large_costly_array_is_computed_once(generated, within):
    def function(x):
        weights = jnp.exp(x[:, None] - x[None] / 2)
        return weights.sum(0), weights.max(1)

    x = normal(3, 100)
    (entry,) = jaxscan.explain(functools.partial(mapped(function), jaxscan.scan), x)
    assert entry.source.count("call_expf") == 1
    check(mapped(function), x, normwise=True)


def test_rows_that_are_padded_against_cache_conflicts(generated, within):
    def function(x, y):
        return x.T @ y, (x * y).reshape(128, 72).sum(0)

    arrays = normal(2, 72, 128), normal(2, 72, 128, seed=1)
    (entry,) = jaxscan.explain(functools.partial(mapped(function), jaxscan.scan), *arrays)
    assert "k * 144" in entry.source
    check(mapped(function), *arrays, normwise=True)


@pytest.mark.slow_when_emulated
def test_a_state_that_is_too_large_for_shared_memory(generating):
    workload = WORKLOADS["gru"].resized(steps=19, batch=4, width=70)
    check_workload(workload, normwise=True)


def test_the_number_of_threads_changes_no_bit(generated):
    workload = WORKLOADS["gru"].resized(steps=40, batch=48, width=20)
    data, results = workload.data(), []
    for threads in (1, 3):
        scan = functools.partial(jaxscan.scan, schedule=jaxscan.Schedule(threads=threads))
        results.append(jax.jit(gradient(workload.on(scan), data))(*data))
    jax.tree.map(np.testing.assert_array_equal, *results)
