"""Compares a function of `jaxscan.scan` with the same function of `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxscan
from benchmarks.workloads import WORKLOADS
from tests.support.tolerance import Expected, assert_close, expect, is_inexact
from tests.support.transforms import like

# Each has more than one chunk of steps, and a last group and a last chunk that are not full.
_SMALL = {
    "egarch": {},
    "egarch, 64 series": {"batch": 37},
    "lorenz": {"batch": 35},
    "diffusion": {"batch": 35},
    "spiking": {"batch": 150},
    "kalman, 4 states": {},
    "mamba": {"channels": 70, "states": 4},
    "gated delta": {"heads": 2, "width": 18},
    "kalman, 16 states": {"states": 13},
    "hmm": {"states": 19},
    "hmm, normalised": {"states": 19},
    "gru": {"batch": 6, "width": 20},
}
SMALL = {name: WORKLOADS[name].resized(steps=41, **sizes) for name, sizes in _SMALL.items()}


def normal(*shape, seed=0, dtype=np.float32):
    random = np.random.default_rng([seed, *shape])
    values = random.normal(size=shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * random.normal(size=shape)
    return values.astype(dtype)


def mapped(function):
    """Returns a model whose loop has no carry, and applies the function at each step."""
    return lambda scan, *arrays: scan(lambda _, x: (None, function(*x)), None, arrays)[1]


def _plain(tree):
    """NumPy cannot compare keys."""
    return jax.tree.map(
        lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x,
        tree,
    )


def differentiated(function, mode):
    """Adds derivatives, along fixed random directions, to a function's results.

    `mode` is "value", "jvp", "vjp", or "squares" for the gradient of half the sum of squares.
    """

    def program(*args):
        if mode == "value":
            return _plain(function(*args))
        floats = {i: x for i, x in enumerate(args) if is_inexact(x)}

        def of_floats(chosen):
            results = function(*(dict(enumerate(args)) | chosen).values())
            return list(filter(is_inexact, jax.tree.leaves(results))), _plain(results)

        if mode == "jvp":
            return jax.jvp(of_floats, (floats,), (like(floats, 1),), has_aux=True)[1:]
        outputs, pullback, results = jax.vjp(of_floats, floats, has_aux=True)
        return results, pullback(outputs if mode == "squares" else like(outputs, 2))

    return program


def _expect_in_float64(function, *args):
    def convert(tree, old, new):
        return jax.tree.map(lambda x: x.astype(new) if x.dtype == old else x, tree)

    with jax.enable_x64(True):
        return expect(lambda *x: convert(function(*convert(x, "f4", "f8")), "f8", "f4"), *args)


def check(
    model,
    *args,
    modes=("vjp",),
    reverse=False,
    tolerance=1e-5,
    schedule=None,
    normwise=False,
    in_float64=False,
):
    """`model` takes the scan, and then the arguments. No loop of ours may be left to XLA.

    With `normwise`, each error is measured against the largest element of its array. That is for
    terms such as `a - a`, which cancel whatever the inputs, so that `expect` cannot see their size.
    With `in_float64`, `lax.scan` runs in that type, where its own error would exceed the tolerance.
    """
    ours = functools.partial(jaxscan.scan, reverse=reverse, schedule=schedule)
    theirs = functools.partial(lax.scan, reverse=reverse)
    for mode in modes:
        programs = [differentiated(functools.partial(model, x), mode) for x in (ours, theirs)]
        program = jax.jit(programs[0])
        text = program.lower(*args).as_text()
        assert "@jaxscan" in text
        assert "stablehlo.while" not in text
        expected = (_expect_in_float64 if in_float64 else expect)(programs[1], *args)
        if normwise:
            expected = Expected.normwise(expected.values)
        assert_close(program(*args), expected, tolerance)


def check_workload(workload, **options):
    """Checks one of the benchmark's recurrences on its own data. `options` are those of `check`."""
    check(lambda scan, *data: workload.on(scan)(*data), *workload.data(), **options)
