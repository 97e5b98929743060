"""Seeded random loops agree with `lax.scan`, under the compilers and flags that users have."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxscan
from tests.support import reference_cache
from tests.support.covering import sweep
from tests.support.loops import check, differentiated
from tests.support.random_loops import RandomLoop
from tools import backends

_UNROLLED_STATE_SIZES = (
    1,
    2,
    3,
    8,
)  # A larger state may be too large for the kernel across problems.


def make_program(loop, scan):
    """Unoptimised, XLA can compute two copies of a maximum differently, and give a NaN gradient."""
    model = functools.partial(loop, functools.partial(scan, reverse=loop.reverse))
    options = {"xla_backend_optimization_level": 2}
    return jax.jit(differentiated(model, loop.mode), compiler_options=options)


def measure_errors(actual, exact):
    """Returns each array's largest error, over its largest element."""
    pairs = zip(*map(jax.tree.leaves, jax.device_get((actual, exact))), strict=True)
    return np.array([np.abs(x - y).max() / (np.abs(y).max() + 1e-30) for x, y in pairs])


@pytest.mark.ci
@pytest.mark.optimised
@pytest.mark.parametrize("seed", sweep(range(500), range(16)))
def test_optimised_kernels_under_gcc_and_clang(monkeypatch, seed):
    """The reference is `lax.scan` in float64. Where terms cancel, it is run in float32 too."""
    loop = RandomLoop(seed)
    arguments, reference = loop.make_arguments(), make_program(loop, lax.scan)
    with reference_cache.storing(), jax.enable_x64(True):
        exact = reference(*(x.astype("f8") for x in arguments))
    traced = make_program(loop, jaxscan.scan).trace(*arguments)
    for compiler in ("g++", "clang++"):
        monkeypatch.setenv("CXX", compiler)
        jax.clear_caches()  # Kernels are compiled as a program is lowered.
        with backends.generating_on(backends.default()):
            lowered = traced.lower()
            assert "stablehlo.while" not in lowered.as_text()
            errors = measure_errors(lowered.compile()(*arguments), exact)
        if not (errors < 1e-5).all():
            assert (errors < 1e-5 + 4 * measure_errors(reference(*arguments), exact)).all(), (
                compiler
            )


@pytest.mark.slow_when_emulated(but=("-501", "-502"))
@pytest.mark.parametrize("seed", sweep(range(500, 650), range(501, 505)))
def test_each_layout(generating, emitter, seed):
    loop = RandomLoop(seed, _UNROLLED_STATE_SIZES)
    check(loop, *loop.make_arguments(), modes=[loop.mode], reverse=loop.reverse, normwise=True)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("seed", sweep(range(650, 720), range(650, 653)))
def test_special_values(generating, emitter, seed):
    loop = RandomLoop(seed, _UNROLLED_STATE_SIZES)
    check(loop, *loop.make_arguments(True), modes=["value"], reverse=loop.reverse, normwise=True)
