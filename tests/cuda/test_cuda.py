"""What is particular to the CUDA back end, through the public API."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxscan
from benchmarks import traffic
from benchmarks.rows import CUDA_ROWS, ReductionRow, Row
from tests.support import reductions
from tests.support.covering import sweep
from tests.support.derivatives import check_derivatives
from tests.support.internals import STRATEGIES, with_schedule
from tests.support.problems import (
    ALL_FLAGS,
    FUNCTIONS,
    Problem,
    check_against_loop,
)
from tools import backends, emulator

_NEW_CONTEXTS = itertools.count(2)  # No kernel is loaded in these yet.


def on_small_tiles(strategy):
    return with_schedule(jaxscan.Schedule(strategy, tile=7, threads=32))


@contextlib.contextmanager
def emulated(**machine):
    with backends.Emulator().active():
        emulator.module().configure(**machine)
        yield emulator.module()


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shape", [(2, 2100, 1), (1, 700, 3), (2, 210, 44)], ids=str)
@pytest.mark.parametrize("flags", [{"final": True}, ALL_FLAGS], ids=["plain", "options"])
def test_strategies_on_small_tiles(cuda, function, shape, flags):
    problem = Problem(function, shape, 1, indices=function == "cummax", **flags)
    results = {}
    for strategy in STRATEGIES:
        with on_small_tiles(strategy):
            results[strategy] = check_against_loop(problem)
    jax.tree.map(assert_array_equal, results["chained"], results["two_pass"])


@pytest.mark.parametrize("shape", [(2, 2100, 1), (2, 210, 44)], ids=str)
@pytest.mark.parametrize("flags", [{}, {"reverse": True}, ALL_FLAGS], ids=str)
def test_backward_pass_on_small_tiles(cuda, shape, flags):
    problem = Problem("linear_recurrence", shape, 1, "float64", **flags)
    for strategy in STRATEGIES:
        with on_small_tiles(strategy):
            check_derivatives([problem], modes=("vjp",), roundings=400)


@pytest.mark.parametrize("op", reductions.OPS)
def test_reduction_strategies_on_small_tiles(cuda, op):
    x, results = reductions.draw(op, (23, 3, 20, 2)), {}
    for strategy in STRATEGIES:
        with on_small_tiles(strategy):
            results[strategy] = reductions.check(x, op, [(0, 1, 2, 3), (0, 2), (0, 2, 3)])
    jax.tree.map(assert_array_equal, results["chained"], results["two_pass"])


@pytest.mark.parametrize(
    "function", [jaxscan.cumsum, lambda x: jaxscan.reduce(x, "sum")], ids=["scan", "reduce"]
)
def test_same_bits_in_any_order_of_blocks(function):
    x = np.random.default_rng(0).normal(size=2**22).astype(np.float32)
    results = set()
    for seed, resident_blocks in enumerate([1, 7, 64]):
        with emulated(seed=seed, resident_blocks=resident_blocks) as module:
            results.add(np.asarray(function(x)).tobytes())
            assert module.traffic()["memsets"] == 1  # It was chained.
    assert len(results) == 1


# The benchmark's rows take the emulator seconds each, so by default they are made smaller.
SMALLER_ROWS = [
    *(Row("cumsum", (2**22,), 0), Row("cumsum", (2048, 1024), 0), Row("cumsum", (512, 4096), 1)),
    Row("linear_recurrence+vjp", (1, 2048, 512), 1),
    ReductionRow("sum", (32, 32, 32, 64), (0, 2)),
    ReductionRow("max+indices", (2048, 1024), 0),
]


@pytest.mark.parametrize(
    "row", sweep(SMALLER_ROWS + CUDA_ROWS, default=SMALLER_ROWS), ids=lambda row: row.label
)
@pytest.mark.ci
def test_launches_and_bytes(row):
    table = traffic.without_gpu([row])
    assert table.misses == 0, table
    assert all(row["bytes / least"] >= 1 for row in table.rows)


@pytest.mark.parametrize(
    ("shape", "limit"),
    [
        ((4099, 257, 1), 1.03),
        ((1, 300_001, 3), 1.03),
        ((99_991, 3, 3), 1.03),
        ((1, 2050, 515), 1.3),
    ],
    ids=str,
)
def test_odd_shapes_are_read_in_whole_sectors(shape, limit):
    """Rows of a panel that start within a sector touch five sectors for every four."""
    (row,) = traffic.without_gpu([Row("cumsum", shape, 1)]).rows
    assert 1 <= row["bytes / least"] <= limit
    assert row["scratch %"] < 10


@pytest.mark.parametrize(
    "function",
    [jaxscan.cumsum, lambda x: jaxscan.associative_scan(jnp.bitwise_or, x)],
    ids=["built-in", "generated"],
)
def test_only_the_initialize_stage_loads_a_kernel(function):
    """The emulator's driver also refuses to load while a handler executes."""
    x, context = jnp.arange(5, dtype=jnp.uint32), next(_NEW_CONTEXTS)
    with emulated():
        compiled = jax.jit(function).lower(x).compile()
        expected = np.asarray(compiled(x))
    with emulated(context=context, initializes=False), pytest.raises(Exception, match="not loaded"):
        compiled(x).block_until_ready()
    for initializes in (True, False):
        with emulated(context=context, initializes=initializes):
            assert_array_equal(compiled(x), expected)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"driver_version": 0}, "there is no NVIDIA driver"),
        ({"architecture": 75}, "no code for an sm_75 GPU"),
    ],
)
def test_a_program_for_another_machine_is_explained(machine, message):
    with emulated(context=next(_NEW_CONTEXTS), **machine), pytest.raises(Exception, match=message):
        jaxscan.cumsum(jnp.ones(5)).block_until_ready()
