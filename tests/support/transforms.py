"""Takes a function through JAX's transforms, and through `fuse`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxscan
from tests.support.tolerance import assert_close, expect


def like(tree, seed):
    """Draws a tangent or cotangent for a tree of arrays."""
    random = np.random.default_rng(seed)

    def draw(x):
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return np.zeros(x.shape, jax.dtypes.float0)
        parts = random.normal(size=(2, *x.shape))
        return (parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0]).astype(x.dtype)

    return jax.tree.map(draw, tree)


def _differentiated(function, modes, args, tangents, cotangents=None):
    if "vjp" in modes:
        value, pullback = jax.vjp(function, *args)
        results = {"vjp": pullback(like(value, 2) if cotangents is None else cotangents)}
    else:
        value, results = function(*args), {}
    if "jvp" in modes:
        results["jvp"] = jax.jvp(function, args, tangents)[1]
    return results | {"value": value}


def with_derivatives(function, args, modes=("jvp", "vjp")):
    """The function's value and its derivatives in seeded directions, from one program."""
    program = jax.jit(functools.partial(_differentiated, function, modes))
    return jax.block_until_ready(program(args, like(args, 1)))


def expect_derivatives(function, args, modes=("jvp", "vjp")):
    """What `with_derivatives` should return, according to a trusted function."""
    function = jax.jit(function)  # It is traced once for its shapes and for every mode.
    directions = like(args, 1), like(function.eval_shape(*args), 2)
    return expect(functools.partial(_differentiated, function, modes), args, *directions)


def assert_same_derivatives(ours, theirs, *args, modes=("vjp",), tolerance=1e-5):
    expected = expect_derivatives(theirs, args, modes)
    assert_close(with_derivatives(ours, args, modes), expected, tolerance)


def loss_of(function):
    return lambda *args: sum(jnp.sin(x).real.sum() for x in jax.tree.leaves(function(*args)))


def same_fused(function, *args, modes=(), tolerance=2e-5):
    fused = jaxscan.fuse(function)
    if modes:
        assert_same_derivatives(fused, function, *args, modes=modes, tolerance=tolerance)
    else:
        assert_close(fused(*args), expect(function, *args), tolerance)


def round_trip(function, *specs):
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(*specs)
    for program in (exported, exported.vjp()):
        assert "custom_call @jaxscan" not in program.mlir_module()
    return jax.export.deserialize(exported.serialize(vjp_order=1)).call


def lowered_for(platform, function=lambda a: jaxscan.linear_recurrence(a, a).sum()):
    gradient = jax.value_and_grad(function)
    return jax.jit(gradient).trace(jnp.ones(5)).lower(lowering_platforms=(platform,)).as_text()
