"""Seeded random programs are fused, and keep their values and derivatives.

Every scan reads its input through an `atan`, and its output goes through an `asinh`. A reduction
has the first of these. These markers occur nowhere else, and each one that a result depends on
must be in a kernel. So a fusion that is lost shows, though the values stay right.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import partial_eval

import jaxscan
from tests.support.covering import sweep
from tests.support.custom import normal
from tests.support.transforms import same_fused
from tools import backends

SEEDS = int(os.environ.get("JAXSCAN_TEST_SEEDS", "8"))

# All keep their values near 1 in size, so that one tolerance serves.
ELEMENTWISE = [
    lambda x, y, z: jnp.tanh(x),
    lambda x, y, z: jax.nn.softplus(x) - 1,
    lambda x, y, z: jnp.sin(x * y),
    lambda x, y, z: (x - y) / 2,
    lambda x, y, z: x / (1 + y**2),
    lambda x, y, z: jnp.where(x > 0.1, y, z / 2),
    lambda x, y, z: jnp.maximum(x, y + 0.1),
    lambda x, y, z: jnp.exp(1j * x).imag * lax.stop_gradient(y),
    lambda x, y, z: x * (y > z + 0.1).astype(jnp.int8),
]
UNFUSABLE = [
    lambda x, axis: jnp.flip(x, axis),
    lambda x, axis: jnp.roll(x, 1, axis),
    lambda x, axis: x - x.mean(axis, keepdims=True),
    lambda x, axis: x.max(axis, keepdims=True),
    lambda x, axis: jax.scipy.special.i0e(x),
    lambda x, axis: jnp.diff(x, axis=axis, prepend=0.5),
    lambda x, axis: lax.slice_in_dim(x, x.shape[axis] - 1, None, axis=axis),
]


def scan(random, x, y, z, axis):
    def flip():
        return bool(random.integers(2))

    kind = random.choice(["cumsum", "cumprod", "cummax", "cumlogsumexp", "recurrence", "custom"])
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, y.shape))
    options = {"axis": axis, "reverse": flip(), "return_final": True}
    if flip():
        options["initial"] = 0.3
        options["exclusive"] = flip()
    elif flip():
        options["resets"] = (jnp.sin(z) if z.shape == x.shape else x) > 0.8
    x = lax.atan(x)
    if kind == "recurrence":
        out, final = jaxscan.linear_recurrence(jax.nn.sigmoid(y) / 2, x, **options)
    elif kind == "custom":
        options.pop("resets", None)
        out, final = jaxscan.associative_scan(lambda a, b: a + b - a * b, x / 99, **options)
    else:
        scaled = 1 + x / 99 if kind == "cumprod" else x / 4
        out, final = getattr(jaxscan, kind)(scaled, **options)
    # An exclusive custom scan leaves it to XLA to shift its output, so no more can be fused.
    if not (kind == "custom" and options.get("exclusive")):
        out = lax.asinh(out)
    return [out / 2, jnp.expand_dims(jnp.sin(final), axis)]


def program(seed, *inputs):
    random, values = np.random.default_rng(seed), list(inputs)
    for step in range(12):
        # The latest values are the likeliest, which makes both chains and sharing.
        x, y, z = (values[-random.geometric(0.3) % len(values)] for _ in range(3))
        axis = int(random.integers(3))
        kind = (
            "scan"
            if step in (3, 8)
            else random.choice(["map", "other", "reduce"], p=[0.7, 0.2, 0.1])
        )
        if kind == "scan":
            values += scan(random, x, y, z, axis)[::-1]
        elif kind == "map":
            values.append(random.choice(ELEMENTWISE)(x, y, z))
        elif kind == "other":
            values.append(random.choice(UNFUSABLE)(x, axis))
        else:
            op = random.choice(["mean", "max", "norm2", "logsumexp"])
            axes = tuple({axis, int(random.integers(3))})
            values.append(
                jnp.sin(jaxscan.reduce(lax.atan(jnp.cos(x + y)), op, axes, keepdims=True))
            )
    return [values[-1], values[-4], values[random.integers(len(values))], values[9]]


def markers(primitives):
    return sorted(name for name in primitives if name in ("atan", "asinh"))


def assert_markers_are_fused(function, inputs):
    jaxpr = jax.make_jaxpr(function)(*inputs).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    expected = markers(equation.primitive.name for equation in live.eqns)
    kernels = jaxscan.explain(jaxscan.fuse(function), *inputs)
    assert expected
    assert markers(name for kernel in kernels for name in kernel.fused) == expected


def check(seed):
    random = np.random.default_rng(seed)
    shape = random.permutation([random.choice(sizes) for sizes in ([1, 2, 3], [5, 9], [17, 70])])
    shapes = [np.where(random.random(3) < share, 1, shape) for share in (0.5, 0.3, 0, 0)]
    inputs = [normal(*dims, seed=i) for i, dims in enumerate(shapes)]
    function = functools.partial(program, seed)
    same_fused(function, *inputs, modes=("jvp", "vjp"), tolerance=1e-4)
    assert_markers_are_fused(function, inputs)


@pytest.mark.parametrize("seed", sweep(range(SEEDS), default=range(3)))
def test_on_the_cpu(generated, seed):
    check(seed)


@pytest.mark.ci
def test_on_cuda(cuda):
    with backends.generating_on(cuda):
        check(5)


def test_a_lost_fusion_is_noticed():
    def function(x):
        return lax.asinh(jaxscan.cumsum(lax.optimization_barrier(lax.atan(x))))

    with pytest.raises(AssertionError, match="atan"):
        assert_markers_are_fused(function, [normal(9)])
