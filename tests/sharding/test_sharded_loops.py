"""A loop's sharded batch axes stay on their devices."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxscan
from benchmarks import layer_data
from tests.support.covering import sweep
from tests.support.loops import normal
from tests.support.meshes import STYLES, Program
from tests.support.requirements import need_plugin
from tools import backends


def _lines(weights, start, xs, axis_name):
    """Every device has the weights and the counter. Only the weights' cotangents are exchanged."""

    def step(carry, x):
        h = jnp.tanh(weights[0] * carry[0] + x) + weights[1] * jnp.cos(carry[1])
        return (h, carry[1] + 1), h

    (final, count), ys = jaxscan.scan(step, (start, 0), xs)
    return final, count, ys


def _sequences(rates, u, b, axis_name):
    """The cotangents of `b` are summed over the channels, which are not sharded."""

    def sequence(u, b):
        def step(h, x):
            h = rates * h + x[0][:, None] * x[1][None]
            return h, jnp.tanh(h).sum(1)

        return jaxscan.scan(step, u[0, :, None] * b[0][None], (u, b))[1]

    return jax.vmap(sequence)(u, b)


def _layer(weights, xs, axis_name):
    """Its state is large enough for the lanes to go along it."""

    def step(h, x):
        return (jnp.tanh(h @ weights + x),) * 2

    return jaxscan.scan(step, xs[0], xs)[1]


def layer():
    batch = P(None, ("x", "y"))
    return Program(_layer, (normal(40, 40) / 9, normal(35, 8, 40)), (P(), batch), batch, carry=1600)


def lines():
    arrays = normal(2) / 2, normal(8, 20), normal(35, 8, 20)
    whole, steps = P("x", "y"), P(None, "x", "y")
    return Program(_lines, arrays, (P(), whole, steps), (whole, P(), steps), carry=2)


def sequences():
    arrays = normal(20, 3) / 4, normal(4, 35, 20), normal(4, 35, 3)
    batch = P(("x", "y"))
    return Program(_sequences, arrays, (P(), batch, batch), batch, carry=60)


@pytest.mark.slow_when_emulated(but=("auto-sequences",))
@pytest.mark.parametrize("program", [lines, sequences, layer])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "generating", [backends.default(), backends.Emulator()], indirect=True, ids=lambda x: x.name
)
def test_batch_axes_stay_local(generating, program, style):
    """The mesh is of CPU devices, so a GPU takes no part."""
    program().check((2, 2), style)


@pytest.mark.ci
@pytest.mark.parametrize("style", STYLES[:2])
def test_for_an_h100(style):
    need_plugin()
    sequences().check_for_h100((2, 2), style)


def _attention(q, k, v, g, beta, state, axis_name):
    return jaxscan.nn.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, output_final_state=True
    )


@pytest.mark.parametrize("style", sweep(STYLES, ["explicit"]))
def test_a_layers_batch_and_heads_stay_local(generated, style):
    arrays = *layer_data.gated_delta_rule(2, 70, (2, 4), (3, 16)).values(), normal(2, 4, 3, 16)
    steps, states = P("x", None, "y"), P("x", "y")
    Program(_attention, arrays, (*[steps] * 5, states), (steps, states), carry=0).check(
        (2, 2), style
    )


@pytest.mark.parametrize("style", sweep(STYLES, ["explicit", "shard_map"]))
def test_mambas_batch_and_a_filters_channels_stay_local(generated, style):
    def function(u, delta, rates, b, c, axis_name):
        y, _ = jaxscan.nn.selective_scan(u, delta, rates, b, c)
        return jaxscan.signal.lfilter(rates[0], [1, -0.5], y, 1)

    arrays, batch = tuple(layer_data.selective_scan(4, 40, 16, 3).values()), P(("x", "y"))
    Program(function, arrays, (batch, batch, P(), batch, batch), batch, carry=48).check(
        (2, 2), style
    )


def test_on_an_explicit_mesh_states_and_segments_need_no_sharding(generated):
    def function(q, k, v, axis_name):
        ids, state = jnp.arange(20) // 7, jnp.ones((2, 4, 3, 16))
        y, _ = jaxscan.nn.linear_attention(q, k, v, initial_state=state, segment_ids=ids)
        return jaxscan.signal.sosfilt([1, 2, 1, 1, -0.5, 0.1], y, 1)

    arrays = normal(2, 20, 2, 3), normal(2, 20, 2, 3, seed=1), normal(2, 20, 4, 16)
    steps = P("x", None, "y")
    Program(function, arrays, (steps, P(), steps), steps).check((2, 2), "explicit", False)
