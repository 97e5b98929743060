"""`fuse` under every transform, and on several devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxscan
from jaxscan import fuse
from tests.support.custom import normal
from tests.support.meshes import Program
from tests.support.tolerance import assert_close, assert_same, expect
from tests.support.transforms import (
    assert_same_derivatives,
    loss_of,
    lowered_for,
    round_trip,
)

ARGS = normal(2, 12, 4), normal(2, 12, 4, seed=1), normal(1, 1, 4)


def layer(z, h, bias, axis_name=None):
    z = jax.nn.sigmoid(z + bias)
    return jnp.tanh(jaxscan.linear_recurrence(1 - z, z * h, 1, axis_name=axis_name))


def in_a_loop(f, z, h, bias):
    def step(z, _):
        return f(z, h, bias), None

    return jax.grad(lambda z: lax.scan(step, z, length=2)[0].sum())(z)


def in_a_jvp_rule(wrap):
    outer = jax.custom_jvp(layer)
    outer.defjvp(wrap(lambda primals, tangents: jax.jvp(layer, primals, tangents)))
    return jax.grad(loss_of(outer))


TRANSFORMS = {
    "vmap of grad": lambda f, z, h, bias: jax.vmap(jax.grad(loss_of(f), (0, 2)), (None, 3, None))(
        z, jnp.stack([h, z, h * z], 3), bias
    ),
    "grad of vmap": lambda f, z, h, bias: jax.grad(loss_of(jax.vmap(f, (None, None, 0))), (0, 2))(
        z, h, jnp.stack([bias, -bias, bias / 2])
    ),
    "hessian": lambda f, *args: jax.hessian(loss_of(f), 2)(*args),
    "grad of grad": lambda f, *args: jax.grad(loss_of(jax.grad(loss_of(f))), 1)(*args),
    "checkpoint": lambda f, *args: jax.grad(loss_of(jax.checkpoint(f)))(*args),
    "lax.scan": in_a_loop,
    "a closure": lambda f, z, h, bias: jax.grad(lambda z: fuse(lambda h: f(z, h, bias))(h).sum())(
        z
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(generated, transform):
    assert_same(*(functools.partial(TRANSFORMS[transform], f) for f in (fuse(layer), layer)), *ARGS)


def test_in_a_users_jvp_rule(generated):
    assert_close(in_a_jvp_rule(fuse)(*ARGS), expect(in_a_jvp_rule(jax.jit), *ARGS))


def test_linear_transpose(generated):
    def linear(x):
        return 2 * jaxscan.cumsum(x * ARGS[1], 1)

    assert_same(*(jax.linear_transpose(f, ARGS[0]) for f in (fuse(linear), linear)), ARGS[1])


def test_vmap_leaves_unbatched_results_alone(generated):
    function = fuse(lambda x, y: (jaxscan.cumsum(2 * x), y + 1, lax.psum(x, "i")))
    sums, shared, total = jax.vmap(function, (0, None), (0, None, None), axis_name="i")(
        np.eye(2), 1
    )
    assert (sums.tolist(), shared, total.tolist()) == ([[2, 2], [0, 2]], 2, [1, 1])


def test_rules_and_control_flow_within(generated):
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, ct: (-ct,))

    def function(x):
        x = lax.cond(x.sum() > 0, jnp.sin, jnp.cos, jax.checkpoint(jnp.tanh)(x))
        return jax.nn.relu(jaxscan.cumsum(jax.nn.softplus(reversed_gradient(x)) - 1, 1))

    def looping(x):
        return jaxscan.cumsum(-lax.while_loop(lambda x: abs(x).max() < 9, lambda x: 2 * x, x), 1)

    assert_same_derivatives(fuse(function), function, ARGS[0])
    assert_same_derivatives(fuse(looping), looping, ARGS[0], modes=("jvp",))


def test_jvp_rules_that_cannot_be_split(native):
    seen = []

    def mixed(primals, tangents):
        return tuple(jnp.sin(jnp.stack([primals[0], tangents[0]])))

    def reporting(primals, tangents):
        jax.debug.callback(lambda: seen.append("rule"))
        return primals[0], tangents[0]

    for rule in (mixed, reporting):
        inner = jax.custom_jvp(lambda x: x)
        inner.defjvp(rule)

        def function(x, inner=inner):
            return jaxscan.cumsum(inner(x), 1)

        assert_close(*(jax.jvp(f, ARGS[:1], ARGS[1:2]) for f in (fuse(function), function)))
    jax.effects_barrier()
    assert seen == ["rule"] * 2


def test_export_and_other_platforms(generated):
    restored = round_trip(fuse(layer), *ARGS)
    assert_close(restored(*ARGS), expect(fuse(layer), *ARGS))
    assert "custom_call" not in lowered_for("tpu", fuse(lambda x: jaxscan.cumsum(-x).sum()))
    doubled = fuse(lambda x: jaxscan.cumsum(2 * x))
    restored = round_trip(doubled, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4"))
    assert restored(np.ones(3, "f4")).tolist() == [2, 4, 6]


def test_debugging(native):
    function = fuse(lambda x: jaxscan.cumsum(jnp.log(x)))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        function(-np.ones(2))
    with jax.disable_jit():
        assert fuse(lambda x: jaxscan.cumsum(x) if x[0] > 0 else x)(jnp.ones(2)).tolist() == [1, 2]


def layer_program(spec):
    def function(*args, axis_name):
        return fuse(layer, static_argnums=3)(*args, axis_name)

    specs = P(*spec), P(*spec), P(None, None, spec[2])
    return Program(function, ARGS, specs, P(*spec), spec[1], 8)


@pytest.mark.parametrize(
    ("style", "spec"),
    [
        ("auto", ("x", None, None)),
        ("explicit", ("x", None, "y")),
        ("explicit", ("y", "x", None)),
        ("shard_map", ("y", "x", None)),
    ],
)
def test_sharding(generated, style, spec):
    program = layer_program(spec)
    text = program.check((2, 2), style).as_text()
    if style != "explicit" or not spec[1]:
        assert {
            len(name) for name in re.findall(r'operator = \\?"(\w+)', text) if name != "reduce_sum"
        } == {32}
    assert_close(program.whole(*ARGS), expect(layer, *ARGS))
