"""What XLA's GPU compiler makes of the code around a call. Programs are compiled for an H100."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on
from numpy.testing import assert_array_equal

import jaxscan
from benchmarks import h100
from tests.support.internals import forget_warnings
from tests.support.meshes import mesh_of
from tests.support.processes import python
from tests.support.requirements import need_plugin

# Each maps an array to one of its shape, along the first axis. With ones, all give a cumsum.
CALLS = {
    "built-in": lambda x: jaxscan.cumsum(x, 0),
    "with a final state": lambda x: jaxscan.cumsum(x, 0, return_final=True)[0],
    "gradient": lambda x: jax.linear_transpose(
        lambda b: jaxscan.linear_recurrence(1.0, b, 0, reverse=True), x
    )(x)[0],
    "custom": lambda x: jaxscan.associative_scan(lambda p, q: jnp.abs(p) + q, x),
    "fused": jaxscan.fuse(lambda x: jnp.abs(jaxscan.cumsum(jnp.abs(x), 0))),
}
UPDATES = {
    "shifted": lambda call, x: x.at[1:].set(call(x[:-1])),
    "in place": lambda call, x: x.at[:-1].set(call(x[:-1])),
    "in a loop": lambda call, x: lax.fori_loop(
        0,
        2,
        lambda i, x: lax.dynamic_update_slice_in_dim(
            x, call(lax.dynamic_slice_in_dim(x, i, len(x) - 2)), i + 1, 0
        ),
        x,
    ),
}


def is_fused(program):
    """Whether a kernel's call is inside a fusion, where its arrays can be parts of one buffer."""
    computations = re.split(r"\n(?=\S)", program.as_text())
    fused = set(re.findall(r" fusion\(.* calls=(%[\w.-]+)", program.as_text()))
    return any(text.split()[0] in fused and "jaxscan_cuda_scan" in text for text in computations)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("call", CALLS)
def test_results_are_kept_apart_from_operands(call, update):
    need_plugin()
    x = jax.ShapeDtypeStruct((16_385, 64), jnp.float32)
    program = h100.lowered(functools.partial(UPDATES[update], CALLS[call]), x, donate=0).compile()
    assert "jaxscan_cuda_scan" in program.as_text()
    assert not is_fused(program)


def test_results_are_kept_apart_on_several_gpus():
    need_plugin()
    sharding = jax.NamedSharding(mesh_of((4,), "auto", h100.devices(4)), jax.P(None, "x"))
    x = jax.ShapeDtypeStruct((16_385, 256), jnp.float32, sharding=sharding)
    function = functools.partial(UPDATES["shifted"], CALLS["built-in"])
    program = jax.jit(function, donate_argnums=0).lower(x).compile()
    assert "f32[64,16384]" in program.as_text()  # The call is partitioned.
    assert not is_fused(program)


@pytest.mark.parametrize("call", CALLS)
def test_a_shifted_update_is_right(cuda, call):
    function = jax.jit(functools.partial(UPDATES["shifted"], CALLS[call]), donate_argnums=0)
    assert_array_equal(function(jnp.ones(16_385)), np.maximum(np.arange(16_385), 1))


def on_host(function):
    device = jax.memory.Space.Device
    return compute_on.compute_on(function, compute_type="device_host", out_memory_spaces=device)


def compile_offloaded():
    inside_fuse = jaxscan.fuse(lambda x: jnp.abs(on_host(CALLS["built-in"])(jnp.abs(x))))
    for function in (*map(on_host, CALLS.values()), inside_fuse):
        with pytest.warns(jaxscan.FallbackWarning, match='compute_on.*jax.devices."cpu"'):
            program = h100.compiled(function, jax.ShapeDtypeStruct((8,), jnp.float32))
        forget_warnings()
        assert "jaxscan_c" not in program.as_text()


def test_compute_on_the_host():
    """In a process of its own, as XLA aborts on a kernel that it does not know."""
    need_plugin()
    python("-c", "from tests.cuda.test_cuda_programs import *; compile_offloaded()")


def test_compute_on_the_host_keeps_the_kernels_of_a_cpu_program(native):
    assert_array_equal(jax.jit(on_host(CALLS["built-in"]))(jnp.ones(3)), [1, 2, 3])
