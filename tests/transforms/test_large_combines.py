"""Combines on large arrays run as loops, and agree with a plain loop of the same combine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from benchmarks import large
from benchmarks.large_combines import ROWS, affine, max_plus
from tests.support.covering import sweep
from tests.support.custom import loop, normal
from tests.support.tolerance import Expected, assert_close
from tests.support.transforms import expect_derivatives, with_derivatives

_ROWS = {row.label: row for row in ROWS}
STEPS = 151  # On CUDA, these are cut into chunks and some are left over.


def rotations(*shape, seed=0):
    return np.linalg.qr(normal(*shape, shape[-1], seed=seed))[0]


def runs_as_loops(function, *args):
    report = jaxscan.explain(function, *args)
    assert report
    return all(x.kind == "generated" and "/loop/" in x.source for x in report)


def agree_normwise(program, *args, modes=("vjp",), tolerance=3e-5):
    ours, theirs = (functools.partial(program, scan) for scan in (jaxscan.associative_scan, loop))
    assert runs_as_loops(ours, *args)
    expected = Expected.normwise(expect_derivatives(theirs, args, modes).values)
    assert_close(with_derivatives(ours, args, modes), expected, tolerance)


def _symmetric(x):
    return (x + x.mT) / 2


@pytest.mark.slow_when_emulated(but=("max-plus, 8",))
@pytest.mark.parametrize(
    "label",
    sweep(_ROWS, ["max-plus, 8", "square-root kalman, 6", "tables, 64", "complex product, 16"]),
)
def test_values_and_gradients(generating, x64, label):
    """Doubles keep rounding from choosing paths or signs, however the steps are grouped."""
    row = dataclasses.replace(_ROWS[label], steps=STEPS if _ROWS[label].size < 32 else 20)
    elements = row.elements()
    is_differentiable = large.has_floats(elements)
    if is_differentiable:
        elements = jax.tree.map(lambda x: x.astype(np.promote_types(x.dtype, "f8")), elements)

    def program(scan, elements):
        if label.startswith("kalman"):  # It is associative only for symmetric matrices.
            elements = tuple(_symmetric(x) if i in (2, 4) else x for i, x in enumerate(elements))
        states = scan(jax.vmap(row.combine), elements)
        if label.startswith("square-root"):
            return [x @ x.mT if i in (2, 4) else x for i, x in enumerate(states)]
        return states

    agree_normwise(program, elements, modes=["vjp"] * is_differentiable, tolerance=1e-10)


@pytest.mark.slow_when_emulated(but=("True-True",))
@pytest.mark.parametrize(
    ("reverse", "has_initial", "steps"),
    sweep(
        [
            (a, b, n)
            for a in (False, True)
            for b in (False, True)
            for n in (1, 2, 32, 33, 144, STEPS)
        ],
        [(True, True, STEPS), (True, False, 33), (False, False, 1)],
    ),
)
def test_directions_initial_states_and_an_inner_axis(generating, reverse, has_initial, steps):
    def program(scan, x, initial):
        return scan(jnp.matmul, x, reverse, 1, initial=initial if has_initial else None)

    agree_normwise(program, rotations(2, steps, 9), rotations(2, 9, seed=1), modes=("vjp", "jvp"))


def test_resets_closures_and_vmap(generated):
    def program(scan, maps, terms, bias):
        def combine(earlier, later):  # Each term is stored with the bias added to it.
            return affine((earlier[0], earlier[1] - bias[None]), later)

        resets = np.arange(40) % 13 == 5
        return jax.vmap(lambda terms: scan(combine, (maps, terms), resets=resets)[1])(terms)

    agree_normwise(program, rotations(40, 9), normal(3, 40, 9, 2), normal(9, 2))


def test_a_reduction_and_its_second_derivative(generated):
    def curvature(reduce, x):
        slope = jax.grad(lambda x: jnp.sin(reduce(x)).sum())
        return jax.jvp(slope, (x,), (x[::-1],))

    x = rotations(37, 9)
    ours = functools.partial(curvature, functools.partial(jaxscan.associative_reduce, jnp.matmul))
    assert runs_as_loops(ours, x)
    expected = jax.jit(functools.partial(curvature, lambda x: loop(jnp.matmul, x)[-1]))(x)
    for actual, right in zip(jax.jit(ours)(x), expected, strict=True):
        np.testing.assert_allclose(actual, right, atol=2e-5 * np.abs(right).max())


def test_the_first_element_is_never_differentiated_as_a_later_one(generated):
    """The square root has no derivative at the first element's zeros, which no combine takes."""

    def combine(earlier, later):
        return earlier @ jnp.square(jnp.sqrt(later))

    x = np.abs(normal(3, 9, 9)) + 0.1
    x[0, 0] = 0
    ours, theirs = (
        jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(x)
        for f in (
            functools.partial(jaxscan.associative_scan, combine),
            functools.partial(large.in_a_loop, jnp.matmul),
        )
    )
    assert_close(ours, theirs)


def test_an_eager_call(generated):
    x = normal(5, 12, 12)
    assert_close(jaxscan.associative_scan(jax.vmap(max_plus), x), large.in_a_loop(max_plus, x))


def test_a_schedule_or_a_16_bit_state_keeps_the_combine_unrolled(generated):
    """A loop has none of those schedules, and would round its state at every step."""
    scan, x = functools.partial(jaxscan.associative_scan, jnp.matmul), rotations(20, 8)
    assert runs_as_loops(scan, x)
    assert not runs_as_loops(scan, x.astype(jnp.bfloat16))
    schedule = jaxscan.Schedule("two_pass")
    assert not runs_as_loops(functools.partial(scan, schedule=schedule), x)
    np.testing.assert_allclose(scan(x, schedule=schedule), scan(x), atol=1e-5)


@pytest.mark.parametrize("size", [210, 600])  # The first could have a kernel.
def test_products_that_xla_runs_faster_go_there_silently(size):
    x = rotations(3, size)
    scan = functools.partial(jaxscan.associative_scan, jnp.matmul)
    (entry,) = jaxscan.explain(scan, x)
    assert entry.kind == "fallback"
    assert "XLA runs large " in entry.reason
    np.testing.assert_allclose(scan(x), lax.associative_scan(jnp.matmul, x), atol=1e-5)


def test_many_look_ups_share_one_table(generated):
    table = np.random.default_rng(0).integers(0, 4096, 4096).astype(np.int32)

    def combine(earlier, later):
        return jnp.asarray(table)[(earlier[:, ::-1] + later) % 4096]

    x = table[:512].reshape(2, 256)
    scan = functools.partial(jaxscan.associative_scan, combine)
    assert jaxscan.explain(scan, x)[0].source.count("JAXSCAN_TABLE") <= 1
    np.testing.assert_array_equal(scan(x)[1], table[(x[0, ::-1] + x[1]) % 4096])


def test_a_wide_state_runs_as_a_loop_even_if_it_is_written_in_scalars(generated):
    table = np.random.default_rng(0).integers(0, 4096, 4096).astype(np.int32)

    def combine(earlier, later):
        places, entries = (earlier[:, ::-1] + later) % 4096, jnp.asarray(table)
        return jnp.stack([entries[places[:, i]] for i in range(100)], 1)

    x = table[:200].reshape(2, 100)
    scan = functools.partial(jaxscan.associative_scan, combine)
    assert "JAXSCAN_EXPORT_LOOP" in jaxscan.explain(scan, x)[0].source
    np.testing.assert_array_equal(scan(x)[1], table[(x[0, ::-1] + x[1]) % 4096])
