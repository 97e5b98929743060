"""`associative_scan` under JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxscan
from tests.support import programs
from tests.support.custom import agree, elements, loop, matrix, normal
from tests.support.meshes import STYLES, mesh_of
from tests.support.tolerance import assert_close, assert_same, expect
from tests.support.transforms import (
    assert_same_derivatives,
    like,
    lowered_for,
    round_trip,
)

TIMES, TERMS, RATE = abs(normal(12)), normal(12, 3, seed=1), np.float32([0.3, 0.5, 0.7])


def decay(scan, times, terms, rate):
    def combine(earlier, later):
        gain = jnp.exp(-later[0][:, None] * rate[None])
        return earlier[0] + later[0], gain * earlier[1] + later[1]

    return scan(combine, (times, terms))[1]


def loss(scan, *args):
    return jnp.sin(decay(scan, *args)).sum()


def gradient(scan):
    return jax.grad(functools.partial(loss, scan), (0, 1, 2))


def through_a_loop(scan, times, terms, rate):
    def total(terms):
        final, _ = lax.scan(lambda x, _: (decay(scan, times, x, rate) / 4, None), terms, length=2)
        return final.sum()

    return jax.grad(total)(terms)


def grad_of_grad(scan, *args):
    return jax.grad(lambda *args: sum(jnp.sum(x**2) for x in gradient(scan)(*args)), (0, 1, 2))(
        *args
    )


def transposed_gradient(scan, times, terms, rate):
    _, pullback = jax.vjp(lambda times: decay(scan, times, terms, rate), times)
    return jax.linear_transpose(pullback, terms)((times,))


def third_derivative(scan, times, terms, rate):
    return jax.jacfwd(jax.grad(jax.jacfwd(lambda s: loss(scan, times * s, terms, rate))))(1.0)


TRANSFORMS = {
    "vmap": lambda scan, t, x, r: jax.vmap(functools.partial(decay, scan), (None, 1, None))(
        t, jnp.stack([x, -x], 1), r
    ),
    "nested vmap of grad": lambda scan, t, x, r: jax.vmap(
        jax.vmap(gradient(scan), (0, None, None)), (None, None, 0)
    )(jnp.stack([t, t / 2]), x, jnp.stack([r, r / 2, r * 2])),
    "grad of vmap": lambda scan, t, x, r: jax.grad(
        lambda *args: jax.vmap(functools.partial(loss, scan), (None, 0, None))(*args).sum(),
        (0, 1, 2),
    )(t, jnp.stack([x, x * x]), r),
    "hessian": lambda scan, *args: jax.hessian(functools.partial(loss, scan), (0, 1, 2))(*args),
    "grad of grad": grad_of_grad,
    "third derivative": third_derivative,
    "checkpoint": lambda scan, *args: jax.grad(
        jax.checkpoint(functools.partial(loss, scan)), (0, 1, 2)
    )(*args),
    "grad through lax.scan": through_a_loop,
    "linear_transpose": lambda scan, t, x, r: (
        jax.vjp(lambda x: decay(scan, t, x, r), x)[1]
        if scan is loop
        else jax.linear_transpose(lambda x: decay(scan, t, x, r), x)
    )(x),
    "transposed gradient": transposed_gradient,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(generated, name):
    scans = jaxscan.associative_scan, loop
    assert_same(*(functools.partial(TRANSFORMS[name], scan) for scan in scans), TIMES, TERMS, RATE)


@pytest.mark.parametrize("name", ["nested vmap of grad", "grad of grad", "transposed gradient"])
def test_transform_with_no_compiler(monkeypatch, name):
    monkeypatch.setenv("CXX", "/absent")
    args = (TIMES[:3], TERMS[:3], RATE)
    with pytest.warns(jaxscan.FallbackWarning):
        ours = jax.jit(functools.partial(TRANSFORMS[name], jaxscan.associative_scan))(*args)
    assert_close(ours, expect(functools.partial(TRANSFORMS[name], loop), *args))


def test_eager_and_strict(generated):
    expected = expect(gradient(loop), TIMES, TERMS, RATE)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True), jax.checking_leaks():
        assert_close(gradient(jaxscan.associative_scan)(TIMES, TERMS, RATE), expected)


def test_vmap_is_one_kernel():
    function = functools.partial(TRANSFORMS["vmap"], jaxscan.associative_scan)
    assert len(programs.kernels(function, TIMES, TERMS, RATE)) == 1


def test_an_empty_batch():
    function = jax.vmap(lambda x: decay(jaxscan.associative_scan, TIMES, x, RATE))
    assert function(np.ones((0, 12, 3), "f")).shape == (0, 12, 3)


def test_what_is_not_linear_does_not_transpose():
    transposed = jax.linear_transpose(
        lambda t: decay(jaxscan.associative_scan, t, TERMS, RATE), TIMES
    )
    with pytest.raises((NotImplementedError, TypeError, AssertionError)):
        transposed(TERMS)


@pytest.mark.parametrize("length", ["12", "n"])
def test_export(generated, length):
    function = functools.partial(decay, jaxscan.associative_scan)
    (n,) = jax.export.symbolic_shape(length)
    specs = (jax.ShapeDtypeStruct(shape, "f") for shape in ((n,), (n, 3), (3,)))
    restored, args = round_trip(function, *specs), (TIMES, TERMS, RATE)
    assert_same_derivatives(restored, function, *args)


def test_other_platforms_use_plain_jax_silently():
    assert "custom_call" not in lowered_for(
        "tpu", lambda t: loss(jaxscan.associative_scan, t, TERMS[:5], RATE)
    )


@pytest.mark.parametrize("style", STYLES)
def test_sharded_batch_with_shared_operands(generated, style):
    mesh = mesh_of((2,), style)
    terms = like(np.stack([TERMS] * 4), 0)

    def batched(scan):
        return jax.vmap(functools.partial(decay, scan), (None, 0, None))

    def value_and_gradient(function):
        total = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2))
        return jax.jit(lambda *args: (function(*args), total(*args)))

    expected = expect(value_and_gradient(batched(loop)), TIMES, terms, RATE)
    with jax.set_mesh(mesh):
        function, specs = batched(jaxscan.associative_scan), (P(), P("x"), P())
        if style == "shard_map":
            function = jax.shard_map(function, in_specs=specs, out_specs=P("x"))
        assert_close(
            value_and_gradient(function)(*jax.device_put((TIMES, terms, RATE), specs)), expected
        )


def test_shard_map_with_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/absent")
    with pytest.warns(jaxscan.FallbackWarning):
        test_sharded_batch_with_shared_operands(None, "shard_map")


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_sharded_axis(generated, style):
    sharding = NamedSharding(mesh_of((2,), style), P("x"))
    function = functools.partial(decay, jaxscan.associative_scan)
    expected = expect(functools.partial(decay, loop), TIMES, TERMS, RATE)
    for run in (function, jax.jit(function)):
        assert_close(run(*jax.device_put((TIMES, TERMS), sharding), RATE), expected)


def test_a_reset_combines_nothing(module):
    """The length of a path has no derivative where two points meet."""

    def join(earlier, later):
        return earlier[0], later[1], earlier[2] + later[2] + jnp.sqrt((later[0] - earlier[1]) ** 2)

    def lengths(points):
        elems, resets = (points, points, 0 * points), np.arange(4) == 2
        return module.associative_scan(join, elems, resets=resets)[2].sum()

    assert jax.grad(lengths)(np.float32([1, 2, 7, 4])).tolist() == [-1, 1, 1, -1]


def test_a_scan_in_chunks_can_be_transposed(generated):
    def combine(earlier, later):
        return earlier[0] + later[0], earlier[1] * jnp.exp(-later[0]) + later[1]

    rates, terms = np.float32([0.5, 1, 2, 0.25]), np.float32([1, 2, 3, 4])

    def chunks(terms):
        _, final = jaxscan.associative_scan(combine, (rates[:2], terms[:2]), return_final=True)
        return jaxscan.associative_scan(
            combine, (rates[2:], terms[2:]), initial=final, resets=np.zeros(2, bool)
        )[1]

    expected = jax.vjp(lambda terms: loop(combine, (rates, terms))[1][2:], terms)[1](rates[:2])
    assert_close(jax.linear_transpose(chunks, terms)(rates[:2]), expected)


def test_a_collective_over_an_axis_of_vmap():
    def scan(x):
        return jaxscan.associative_scan(lambda x, y: x + y + lax.axis_index("i"), x)

    with pytest.warns(jaxscan.FallbackWarning, match="axis of vmap"):
        out = jax.vmap(scan, axis_name="i")(np.zeros((2, 3), np.int32))
    assert out.tolist() == [[0, 0, 0], [0, 1, 2]]


@pytest.mark.slow_when_emulated
def test_a_custom_vjp_is_followed_to_second_order(generating):
    times = jax.custom_vjp(lambda p, q: p * q)
    times.defvjp(lambda p, q: (p * q, (p, q)), lambda kept, g: (g * kept[1], g * kept[0]))
    hessian = jax.hessian(lambda x: jaxscan.associative_scan(times, x).sum())
    assert hessian(jnp.array([2.0, 3, 4])).tolist() == [[0, 5, 3], [5, 0, 2], [3, 2, 0]]


def test_a_surrogate_gradient_is_used(generated):
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))
    gradient = jax.grad(lambda x: jaxscan.associative_scan(lambda p, q: rounded(p + q), x).sum())
    assert gradient(jnp.ones(3)).tolist() == [3, 2, 1]


def test_a_custom_vjp_that_selects_and_multiplies_matrices_compiles(generated):
    masked = jax.custom_vjp(lambda x: x)
    masked.defvjp(lambda x: (x, x), lambda x, g: (jnp.where(x > -99, g, 0),))

    def combine(earlier, later):
        return matrix(earlier, jax.tree.map(masked, later))

    agree(lambda scan, elems: scan(combine, elems), elements("matrix recurrence", 5))
