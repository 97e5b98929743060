"""`explain` reports what would run, and runs nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import lax
from jaxscan_native import cpu

import jaxscan
from benchmarks.layers import gated_layer
from jaxscan import Schedule, explain
from tests.support.custom import elements, matrix, printing, top_two
from tests.support.meshes import mesh_of
from tests.support.requirements import need_nvrtc

X = Spec((8, 4096, 64), np.float32)


def operations(*args, **options):
    return [entry.operation for entry in explain(*args, **options)]


def test_a_built_in():
    before = cpu.calls()
    (entry,) = report = explain(jaxscan.cumsum, X, np.int64(1))
    assert cpu.calls() == before
    assert (entry.operation, entry.kind, entry.origin) == ("cumsum", "built-in", "planner")
    assert entry.view == ((8, "lines"), (4096, "steps"), (64, "lines"))
    assert (entry.bytes_moved, entry.fused, entry.source) == (2 * 8 * 2**20, (), None)
    for text in ("1. cumsum: built-in", "8 lines x 4,096 steps", "for tile in range(", "16 MiB"):
        assert text in str(report)


@pytest.mark.parametrize(("strategy", "passes"), [("serial", 2), ("chained", 2), ("two_pass", 3)])
def test_bytes_and_scratch(strategy, passes):
    function = functools.partial(jaxscan.cumsum, axis=1, schedule=Schedule(strategy))
    (entry,) = explain(function, X)
    assert entry.bytes_moved == passes * 8 * 2**20
    assert (entry.scratch_bytes == 0) == (strategy == "serial")
    assert jax.jit(function).lower(X).compile().memory_analysis().temp_size_in_bytes <= 128


def test_every_call_that_counts_in_order():
    def function(x):
        jaxscan.cumprod(x, 0)  # Nothing uses it.
        x = jaxscan.cumsum(jaxscan.cumsum(x, 1), 1)
        _, x = lax.scan(lambda _, row: (None, jaxscan.cummin(row, 0)), None, x)
        x = lax.cond(x.sum() > 0, jax.jit(lambda x: jaxscan.cumlogsumexp(x, 2)), jnp.sin, x)
        return jaxscan.reduce(jax.vmap(lambda row: jaxscan.cummax(row, 0))(x), "absmax")

    expected = ["cumsum", "cumsum", "cummin", "cumlogsumexp", "cummax", "reduce, absmax"]
    jitted = jax.jit(function)
    jitted.lower(X)  # What JAX has cached hides nothing.
    assert operations(jitted, X) == operations(jitted, X) == expected
    assert "jaxscan_note" not in jitted.lower(X).as_text()


def test_no_calls():
    assert explain(jnp.sin, X) == ()
    assert "no jaxscan call" in str(explain(jnp.sin, X))


def test_a_backward_pass():
    gradient = jax.grad(lambda a, b: jaxscan.linear_recurrence(a, b, 1).sum(), (0, 1))
    assert operations(gradient, X, X) == ["linear_recurrence", "linear_recurrence, backward"]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_generated_and_fused(platform):
    if platform == "cuda":
        need_nvrtc()
    scan = functools.partial(jaxscan.associative_scan, matrix)
    (entry,) = explain(scan, elements("matrix recurrence", 99), platform=platform)
    assert (entry.operation, entry.kind, entry.fused) == ("associative_scan", "generated", ())
    assert f'#include "{platform}/generated.h"' in entry.source
    assert "State combine(" in entry.source

    (entry,) = explain(jaxscan.fuse(gated_layer), X, X, Spec((64,), np.float32), platform=platform)
    assert (entry.operation, entry.kind) == ("linear_recurrence", "generated")
    assert sorted(entry.fused) == ["add", "logistic", "mul", "sub", "tanh"]
    assert entry.bytes_moved == 3 * 8 * 2**20 + 256


def test_cuda_with_no_gpu():
    need_nvrtc()
    (entry,) = explain(jaxscan.cumsum, Spec((2**26,), np.float32), platform="cuda")
    assert (entry.schedule.strategy, entry.schedule.family) == ("chained", "long_lines")
    assert "a block of 256 threads" in entry.loops

    unrolled = functools.partial(jaxscan.cumsum, axis=1, schedule=Schedule(unroll=4))
    assert "JAXSCAN_UNROLL_BY 4" in explain(unrolled, X, platform="cuda")[0].source


@pytest.mark.parametrize(("combine", "cause"), [(top_two, "`sort`"), (printing, "side effect")])
def test_a_fallback_says_why_and_keeps_its_warning(combine, cause):
    scan, x = functools.partial(jaxscan.associative_scan, combine), np.ones((3, 2), np.float32)
    (entry,) = explain(scan, x)
    assert entry.kind == "fallback"
    assert cause in entry.reason
    assert cause in str(entry)
    transformed = jax.vmap(jax.value_and_grad(lambda x: scan(x).sum()))
    assert {entry.kind for entry in explain(transformed, x[None])} == {"fallback"}
    with pytest.warns(jaxscan.FallbackWarning, match=cause):
        scan(x)


def test_other_platforms(no_cuda_kernels):
    assert "no kernels" in explain(jaxscan.cumsum, X, 0, platform="tpu")[0].reason
    assert "needs NVRTC" in explain(jaxscan.cumsum, X, 0, platform="cuda")[0].reason


def test_inside_shard_map():
    mesh = mesh_of((4,))
    spec = jax.P(None, "x")
    scan = functools.partial(jaxscan.cumsum, axis=1, axis_name="x")
    report = explain(jax.shard_map(scan, mesh=mesh, in_specs=spec, out_specs=spec), X)
    assert [entry.view[1] for entry in report] == [(1024, "steps")] * 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="explain: fn must be callable"):
        explain(X)
    with pytest.raises(ValueError, match="explain: platform must be"):
        explain(jaxscan.cumsum, X, 0, platform="gpu")
    with pytest.raises(TypeError, match="explain: it is being traced"):
        jax.grad(lambda x: explain(jaxscan.cumsum, x, 0))(np.ones(3, np.float32))
    with pytest.raises(TypeError, match="explain: it is being traced"):
        jax.jit(lambda: explain(jaxscan.cumsum, X, 0)).lower()


def test_it_says_what_is_dropped_with_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/absent")
    (entry,) = explain(functools.partial(jaxscan.cumsum, schedule=Schedule(unroll=3)), X, 1)
    assert entry.schedule.unroll is None
    assert "needs a C++20 compiler" in str(entry)
