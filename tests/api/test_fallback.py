"""A combine that cannot be compiled gets the reference's result, and one warning with a remedy."""

import functools
import shlex
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from tests.support.custom import elements, loop, matrix, normal, printing, top_two
from tests.support.internals import registry, scalars, toolchains
from tests.support.tolerance import assert_close
from tests.support.transforms import expect_derivatives, with_derivatives


def check_fallback(combine, elems, cause, modes=("vjp",)):
    with pytest.warns(jaxscan.FallbackWarning, match=cause) as caught:
        ours = with_derivatives(
            functools.partial(jaxscan.associative_scan, combine), (elems,), modes
        )
    assert len(caught) == 1
    assert_close(ours, expect_derivatives(functools.partial(loop, combine), (elems,), modes))


@pytest.mark.parametrize(
    ("combine", "elems", "cause"),
    [
        (top_two, np.sort(normal(3, 2)), r"`sort` \(custom.py:\d+\).*before or after the scan"),
        (
            lambda x, y: x + lax.fori_loop(0, 1025, lambda _, z: -z, y),
            normal(3),
            "`fori_loop`.*before or after the scan",
        ),
        (
            lambda x, y: jnp.linalg.cholesky(x + y),
            np.tile(np.eye(129, dtype="f"), (2, 1, 1)),
            "`cholesky`.* 129x129 .* 128x128. Use smaller",
        ),
        (printing, normal(3), "side effect.*before or after the scan"),
        (lambda x, y: x + jnp.i0(y), normal(3), "`i0` .*no kernel"),
    ],
)
def test_unsupported_combines(combine, elems, cause):
    check_fallback(combine, elems, cause)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(3, 20, 20)], "elems.* 400 scalars.* 256. Use smaller"),
        ([(3, 12, 12)] * 2, "288.*separate calls"),
    ],
)
def test_a_large_16_bit_state(shapes, cause):
    elems = [jnp.ones(shape, jnp.bfloat16) for shape in shapes]
    check_fallback(functools.partial(jax.tree.map, jnp.matmul), elems, cause, ())


def test_a_type_without_kernels():
    x = {"mass": jnp.ones(3, jnp.float8_e4m3fn)}
    with pytest.warns(jaxscan.FallbackWarning, match=r"elems\['mass'\] has type float8.*Convert"):
        out = jaxscan.associative_scan(functools.partial(jax.tree.map, jnp.add), x)
    assert out["mass"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("has_loops", [False, True])
def test_a_very_long_combine_is_refused_before_it_is_analysed(monkeypatch, has_loops):
    def repeat(count, function, x):
        return lax.scan(lambda x, _: (function(x), None), x, length=count)[0]

    def long(earlier, later):
        if has_loops:
            return earlier + repeat(50, functools.partial(repeat, 10, hundred_steps), later)
        return earlier + functools.reduce(lambda x, _: hundred_steps(x), range(500), later)

    hundred_steps = jax.jit(lambda x: functools.reduce(lambda x, _: -x, range(100), x))
    monkeypatch.setattr(scalars, "flatten", pytest.fail)
    with pytest.warns(jaxscan.FallbackWarning, match="about 50,001 scalar.*smaller elements"):
        jax.eval_shape(functools.partial(jaxscan.associative_scan, long), normal(2))


@pytest.mark.parametrize(
    "rule",
    [
        lambda y, g: jnp.clip(g, -0.5, 0.5),
        lambda y, g: g + 0.1 * y,
        lambda y, g: jnp.where(y > 0, 1.0, g),
        lambda y, g: y,
    ],
    ids=["clipped", "added to", "replaced in places", "ignored"],
)
def test_a_custom_vjp_that_is_not_linear_falls_back_only_backwards(generated, rule):
    add = jax.custom_vjp(lambda x, y: x + y)
    add.defvjp(lambda x, y: (x + y, y), lambda y, g: (g, rule(y, g)))
    x = (normal(5),)
    jaxscan.associative_scan(add, *x)
    with pytest.warns(jaxscan.FallbackWarning, match="`custom_vjp`.*not linear.*outside the scan"):
        ours = with_derivatives(functools.partial(jaxscan.associative_scan, add), x, ["vjp"])
    assert_close(ours, expect_derivatives(functools.partial(lax.associative_scan, add), x, ["vjp"]))


def _compiler_that(action):
    script = f"import time; from sys import argv, exit; '--version' in argv or {action}"
    return shlex.join([sys.executable, "-c", script])


@pytest.fixture
def fresh_toolchain(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSCAN_CACHE_DIR", str(tmp_path))
    for outcomes in ("_added", "_failures"):
        monkeypatch.setattr(registry.lookup("cpu").toolchain, outcomes, {})


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (None, "CXX names no program: '/absent'. Correct CXX, or unset it"),
        ("exit('error: too old')", "failed \\(error: too old\\)"),
        ("None", "writes no library. Set CXX"),
        ("open(argv[argv.index('-o') + 1], 'w')", "writes no library. Set CXX"),
        ("print(99 * 'text', file=open(argv[-1], 'w'), flush=True)", "does not load.*Set CXX"),
    ],
)
def test_compiler_trouble(fresh_toolchain, monkeypatch, action, cause):
    monkeypatch.setenv("CXX", _compiler_that(action) if action else "/absent")
    check_fallback(matrix, elements("matrix recurrence", 3), cause, ())


def test_a_stuck_compiler_is_an_error_and_does_not_choose_the_code(fresh_toolchain, monkeypatch):
    monkeypatch.setenv("CXX", _compiler_that("time.sleep(100)"))
    monkeypatch.setattr(toolchains, "_TIMEOUT", 1)
    with pytest.raises(RuntimeError, match=r"has not finished after 1 seconds\. Set CXX"):
        jaxscan.associative_scan(matrix, elements("matrix recurrence", 3))


def test_with_no_compiler_a_large_combine_warns_once(fresh_toolchain, monkeypatch):
    monkeypatch.setenv("CXX", "/absent")
    check_fallback(jnp.matmul, normal(3, 20, 20), "CXX names no program")
