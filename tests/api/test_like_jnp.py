"""Every function keeps to JAX's settings and conventions as `jnp` does."""

import ctypes
import gc
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.custom import normal
from tests.support.meshes import mesh_of
from tests.support.problems import FUNCTIONS
from tests.support.reductions import OPS
from tests.support.tolerance import assert_close, expect


def shifted(x, y):
    return x + y + 1


def layer(module):
    return lambda x: 2 * module.cumsum(x * x, 0)


CALLS = {
    **{name: lambda m, x, name=name: getattr(m, name)(x, 0) for name in FUNCTIONS[:-1]},
    "linear_recurrence": lambda m, x: m.linear_recurrence(0.5, x, 0, initial=1),
    **{op: lambda m, x, op=op: m.reduce(x, op, 0, alpha=2) for op in OPS},
    "associative_scan": lambda m, x: m.associative_scan(shifted, x, initial=0),
    "associative_reduce": lambda m, x: m.associative_reduce(shifted, x),
    "fuse": lambda m, x: getattr(m, "fuse", jax.jit)(layer(m))(x),
}
each = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
X = normal(5, 3)
X[2, 1] = X[:, 2] = 0


@each
def test_strict_promotion_and_no_false_nans(native, call):
    def both(module):
        return jax.value_and_grad(lambda x: call(module, x).sum())

    expected = expect(both(jaxscan.reference), X)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):  # Ranks are always strict here.
        assert_close(both(jaxscan)(X), expected)


def test_strict_promotion_refuses_what_jnp_does():
    with jax.numpy_dtype_promotion("strict"):
        for function in (jnp.multiply, lambda a, b: jaxscan.linear_recurrence(a, b, 0)):
            with pytest.raises(ValueError, match="no available implicit dtype promotion"):
                function(X.astype(np.int32), X)


@each
def test_debug_nans_finds_one(native, call):
    x = jnp.asarray(X).at[1, 0].set(np.nan)
    for function in (call, jax.jit(call, static_argnums=0)):
        with jax.debug_nans(True), pytest.raises(FloatingPointError):
            function(jaxscan, x)


def test_debug_nans_and_infs_name_the_scan(native):
    x = jnp.array([np.inf, -np.inf, 1, 1])
    mesh = mesh_of((2,))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in jaxscan's cumsum"):
            jaxscan.cumsum(x)
        with pytest.raises(FloatingPointError, match="associative_scan"):
            jaxscan.associative_scan(shifted, sharded)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\).*cumprod"):
        jaxscan.cumprod(np.float32([1e30, 1e30]))


@pytest.mark.parametrize("name", [*FUNCTIONS, "associative_scan", "fuse"])
def test_a_donated_buffer(native, name):
    x = jnp.asarray(X) + 0
    result = jax.jit(CALLS[name], static_argnums=0, donate_argnums=1)(jaxscan, x)
    assert x.is_deleted()
    assert_array_equal(result, CALLS[name](jaxscan, X))


@each
def test_numpy_inputs(native, call):
    expected = call(jaxscan, jnp.asarray(X))
    frozen = np.broadcast_to(X, X.shape)
    for x in (np.asfortranarray(X), X.astype(np.float64), X[::-1].copy()[::-1], frozen):
        result = call(jaxscan, x)
        assert isinstance(result, jax.Array)
        assert_close(result, expected, 0)


@pytest.mark.parametrize("x", [True, 3, 2.5, np.float16(2), np.int8(3)], ids=repr)
def test_scalars(native, x):
    assert_close(jaxscan.cumsum(x), jnp.cumsum(x), 0)
    assert_close(jaxscan.reduce(x, "sum"), jnp.sum(x), 0)
    assert_close(jaxscan.reduce(x, "max"), jnp.max(x), 0)


def test_lists_are_refused():
    for function in (jnp.cumsum, jaxscan.cumsum):
        with pytest.raises(TypeError, match="list"):
            function([1, 2])


def allocated():
    """Bytes in use from malloc, and Python's own blocks. Resident memory moves in large steps."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Info
    gc.collect()
    counts = mallinfo2().counts
    mapped, in_the_heap = counts[4], counts[7]
    return np.array([mapped + in_the_heap, sys.getallocatedblocks()])


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it needs glibc 2.33")
@pytest.mark.parametrize("name", ["cumsum", "linear_recurrence", "max", "jitted combine", "fuse"])
@pytest.mark.optimised
@pytest.mark.ci
def test_thousands_of_calls_do_not_grow_memory(native, name):
    x = jnp.ones(2**17)  # This is long enough for threads and scratch.
    function = {
        "jitted combine": jax.jit(lambda x: jaxscan.associative_scan(shifted, x)),
        "fuse": jaxscan.fuse(layer(jaxscan)),
    }.get(name, lambda x: CALLS[name](jaxscan, x))

    def use(calls):
        for _ in range(calls):
            function(x).block_until_ready()
        time.sleep(0.1)  # XLA's threads free the last call's buffers.
        return allocated()

    before = use(300)
    malloc_bytes, python_blocks = use(3000) - before
    assert malloc_bytes < 3000 * 16  # Each call's least leak would be 32.
    assert python_blocks < 300
