"""The families of CUDA kernels: their results, and which calls the planner gives to each.

`pytest -k emulator --family NAME` puts the rest of the suite on a family.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxscan_native import cuda as native
from numpy.testing import assert_allclose

import jaxscan
from benchmarks.layers import gated_layer
from jaxscan import Schedule
from tests.support import reductions
from tests.support.covering import sweep
from tests.support.custom import elements, loop, matrix, normal
from tests.support.derivatives import check_derivatives
from tests.support.families import SMALL_TILES
from tests.support.internals import Unsupported, encode, with_schedule
from tests.support.meshes import mesh_of
from tests.support.problems import (
    FLAGS,
    FUNCTIONS,
    Problem,
    check_against_loop,
    covering_flags,
    dtypes_of,
    sums_of,
)
from tests.support.tolerance import assert_close, assert_same, expect
from tools import backends, emulator

EPS = float(np.finfo(np.float32).eps)
# Each has a family's small tiles, and a shape that ends within a tile, a run and a word.
LAYOUTS = {
    "rows": (SMALL_TILES["rows"], (3, 1021, 1)),
    "packed rows": (SMALL_TILES["rows"], (61, 7, 1)),
    "rows of 2 columns": (SMALL_TILES["rows"], (3, 251, 2)),
    "long lines": (SMALL_TILES["long_lines"], (2, 8451, 1)),
    "long lines of 2 columns": (SMALL_TILES["long_lines"], (1, 777, 2)),
    "serial panels": (SMALL_TILES["serial_panels"], (2, 41, 35)),
    "chained panels": (SMALL_TILES["chained_panels"], (1, 113, 35)),
}
SCANS = ["rows", "packed rows", "long lines", "serial panels", "chained panels"]
REDUCTIONS = LAYOUTS | {"row reductions": (SMALL_TILES["row_reductions"], (5, 1500, 1))}


@pytest.fixture
def family(cuda):
    """Is like `cuda`, and fails the test unless every kernel was an instance of a family."""
    with backends.on_a_family(cuda.platform):
        yield cuda


@pytest.mark.parametrize(
    ("layout", "function", "dtypes"),
    sweep(
        [
            (layout, function, dtypes)
            for layout in LAYOUTS
            for function in FUNCTIONS
            for dtypes in ("float32 bfloat16 float16", "float64", "int32", "complex64")
            if dtypes.split()[0] in dtypes_of(function)
            and ("columns" not in layout or dtypes != "float64" or function == "cumsum")
        ],
        default=[
            (layout, function, "float32 bfloat16 float16")
            for layout, function in [
                *((layout, "cumlogsumexp") for layout in ("packed rows", "serial panels")),
                *((layout, "cummax") for layout in ("rows", "chained panels")),
                ("long lines of 2 columns", "cumsum"),
            ]
        ],
    ),
)
def test_scans(family, layout, function, dtypes):
    schedule, shape = LAYOUTS[layout]
    flag_sets = covering_flags((*FLAGS, "final", "specials"))
    with with_schedule(schedule):
        for dtype, flags in zip(dtypes.split() * len(flag_sets), flag_sets, strict=False):
            check_against_loop(Problem(function, shape, 1, dtype, indices=True, **flags))


@pytest.mark.parametrize("layout", sweep(SCANS, default=["rows", "chained panels"]))
def test_the_backward_pass(family, layout):
    schedule, shape = LAYOUTS[layout]
    cases = [Problem("linear_recurrence", shape, 1, final=True, **x) for x in covering_flags()]
    with with_schedule(schedule):
        check_derivatives(cases, modes=("vjp",), roundings=400)


@pytest.mark.parametrize(
    ("layout", "op"),
    sweep(
        [(layout, op) for layout in (*SCANS, "row reductions") for op in reductions.OPS],
        default=[
            *(("packed rows", "sum"), ("row reductions", "max")),
            *(("serial panels", "norm2"), ("chained panels", "min")),
        ],
    ),
)
def test_reductions(family, layout, op):
    schedule, shape = REDUCTIONS[layout]
    for specials, nan, ties in ((0, "propagate", "first"), (1 / shape[1], "ignore", "last")):
        x = reductions.draw(op, shape, specials=specials)
        reductions.check(x, op, [(1,)], nan=nan, ties=ties, schedule=schedule)


@pytest.mark.parametrize("name", sweep(["rows", "long_lines", "panels"], default=["long_lines"]))
def test_a_generated_kernel(family, name):
    schedule = Schedule(family=name, threads=64)
    scan = functools.partial(jaxscan.associative_scan, matrix, schedule=schedule)
    assert_same(scan, functools.partial(loop, matrix), elements("matrix recurrence", 1001))


@pytest.mark.parametrize(
    "name", sweep(["serial_panels", "chained_panels"], default=["serial_panels"])
)
def test_a_fused_kernel(family, name):
    operands = normal(2, 41, 35), normal(2, 41, 35, seed=1), normal(35)
    expected = expect(lambda *xs: gated_layer(*xs, jaxscan.reference.linear_recurrence), *operands)
    with with_schedule(SMALL_TILES[name]):
        assert_close(jaxscan.fuse(gated_layer)(*operands), expected)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        ((1, 200_000, 1), {"family": "rows"}),
        ((1, 2**20, 1), {}),
        ((1, 60_000, 2), {"family": "panels", "strategy": "serial"}),
        ((1, 60_000, 2), {"family": "panels", "strategy": "chained"}),
    ],
    ids=str,
)
def test_sums_of_a_flat_signal(family, shape, fields):
    x = np.full(shape, 0.1, np.float32)
    sums = jaxscan.cumsum(x, 1, schedule=Schedule(**fields))
    assert_allclose(sums, x.cumsum(1, float), rtol=6 * EPS)


def test_a_serial_sum_over_many_tiles_errs_no_more_than_the_manual_says(family):
    schedule, tiles = SMALL_TILES["serial_panels"], 4096
    x = np.full(tiles * schedule.tile, 0.1, np.float32)
    sums = jaxscan.cumsum(x, schedule=schedule)
    assert_allclose(sums, x.cumsum(dtype=float), rtol=(6 + tiles / 64) * EPS)


@pytest.mark.parametrize(("name", "columns"), [("rows", 1), ("panels", 2)])
def test_logsumexp_does_not_drift_on_a_slow_ramp(family, name, columns):
    """Every step is a new peak, and every factor that rescales the sum rounds the same way."""
    x = np.linspace(0, 0.1, 2**15, dtype=np.float32)[:, None].repeat(columns, 1)
    sums = jaxscan.cumlogsumexp(x, 0, schedule=Schedule("serial", family=name))
    assert_allclose(sums, np.logaddexp.accumulate(x.astype(float)), rtol=6 * EPS)


def plan(shape, operator="sum", schedule=None):
    """Asks the planner about float32 arrays whose axis is the middle one."""
    result = (shape[0], 1, shape[2]) if operator.startswith("reduce") else shape
    arrays = {1: ("float32", shape), 3: ("float32", result)}
    fields = encode(native, schedule or Schedule())
    return native.plan(operator, "float32", arrays, [-2], fields, [], 1, {})


@pytest.mark.parametrize(
    ("operator", "shape", "kernel"),
    [
        ("sum", (8192, 8192, 1), "Rows"),
        ("sum", (2**22, 16, 1), "PackedRows"),
        ("sum", (2**20, 3, 3), "PackedRows"),
        ("sum", (1, 2**33, 1), "LongLines"),
        ("sum", (8, 2**20, 2), "LongLines"),
        ("sum", (1, 8191, 8193), "SerialPanels"),
        ("sum", (1, 2**20, 64), "ChainedPanels"),
        ("sum", (1, 2**20, 16), None),
        ("sum", (2**20, 3, 64), None),
        ("sum", (1, 100_000, 1), None),
        ("reduce_sum", (8192, 8192, 1), "RowReductions"),
        ("reduce_sum", (2**22, 16, 1), "PackedRows"),
        ("reduce_sum", (1, 8192, 8192), "PanelReductions"),
        ("reduce_sum", (1, 2**33, 64), "ChainedPanelReductions"),
        ("reduce_sum", (1, 2**26, 1), "LongLines"),
    ],
    ids=str,
)
def test_the_planners_choice(operator, shape, kernel):
    assert plan(shape, operator)["instance"].split()[2:3] == ([kernel] if kernel else [])


@pytest.mark.parametrize(
    "fields",
    [{"strategy": "serial"}, {"tile": 896}, {"lanes": "steps"}, {"threads": 128}, {"unroll": 2}],
    ids=str,
)
def test_a_schedule_of_the_first_release_runs_on_the_general_kernel(fields):
    answer = plan((8192, 8192, 1), schedule=Schedule(**fields))
    assert (answer["instance"], answer["error"]) == ("", "")


def test_the_planners_schedule_can_be_given():
    x = jax.ShapeDtypeStruct((2**20,), jnp.float32)

    def planned(schedule):
        return jaxscan.explain(functools.partial(jaxscan.cumsum, schedule=schedule), x)[0]

    with backends.Emulator().active():
        usual = planned(None)
        assert usual.schedule.family == "long_lines"
        assert "LongLines" in usual.source
        assert planned(usual.schedule).schedule == usual.schedule


@pytest.mark.parametrize("shape", [(1, 2**20, 1), (2048, 16384, 1), (1, 65536, 64)], ids=str)
def test_a_changed_copy_of_the_planners_schedule_runs_on_the_general_kernel(shape):
    def planned(schedule):
        scan = functools.partial(jaxscan.cumsum, axis=1, schedule=schedule)
        return jaxscan.explain(scan, jax.ShapeDtypeStruct(shape, jnp.float32))[0].schedule

    with backends.Emulator().active():
        usual = planned(None)
        assert usual.family
        assert planned(Schedule(*dataclasses.astuple(usual)[:5])).strategy == usual.strategy
        for more in ({}, {"tile": None}):
            changed = planned(dataclasses.replace(usual, strategy="two_pass", **more))
            assert (changed.family, changed.strategy) == (None, "two_pass")
        general = planned(Schedule("serial"))
        assert planned(general) == general
        with pytest.raises(ValueError, match=r"threads=1000.* is illegal"):
            planned(dataclasses.replace(usual, threads=1000))


def test_the_general_kernel_stands_in_for_an_instance_that_does_not_compile(monkeypatch):
    x = normal(3, 30_000)
    # No other test loads an instance with this block.
    scan = functools.partial(jaxscan.cumsum, axis=1, schedule=Schedule(family="rows", threads=32))

    def refuse(*_):
        raise Unsupported("there is no compiler", "Install one")

    with backends.running_on(backends.Emulator()):
        before = emulator.module().family_calls()
        with monkeypatch.context() as patch:
            patch.setattr(emulator.EmulatorToolchain, "settings", refuse)
            with pytest.warns(jaxscan.FallbackWarning, match="general CUDA kernel.*Install one"):
                lowered = jax.jit(scan).lower(x)
            assert_close(lowered.compile()(x), sums_of(x, 1))
            assert jaxscan.explain(scan, x)[0].schedule.family is None
        assert emulator.module().family_calls() == before
        jax.clear_caches()
        assert jax.jit(scan).lower(x).as_text() == lowered.as_text()


def test_each_shard_finds_its_instance():
    """The whole array has enough panels to be serial, and a shard is chained."""
    x = normal(4, 800, 2048)
    sharded = jax.device_put(x, NamedSharding(mesh_of((4,)), P("x")))
    assert "Serial" in plan(x.shape)["instance"]
    assert "Chained" in plan((1, *x.shape[1:]))["instance"]
    with backends.Emulator().active(), backends.on_a_family("cpu"):
        assert_close(jax.jit(functools.partial(jaxscan.cumsum, axis=1))(sharded), sums_of(x, 1))
