"""Built-in scans on several devices: the same results, with only the carries exchanged."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxscan
from benchmarks import exchange
from tests.support.covering import sweep
from tests.support.custom import normal
from tests.support.meshes import mesh_of
from tests.support.problems import ALL_FLAGS, FUNCTIONS, Problem
from tests.support.requirements import need_empty_shards
from tests.support.sharded import ACROSS, BATCHED, RECURRENCE, SHAPE, TIME, TRAILING, scan_program
from tests.support.tolerance import assert_close, assert_same, expect
from tests.support.transforms import loss_of


def cases(table):
    return pytest.mark.parametrize(
        ("problem", "sizes", "spec"), table, ids=[f"{case[0]}-{case[1]}" for case in table]
    )


def cases_in_styles(table, styles):
    """Each case runs in one style by default, in turn. The other combinations are slow."""
    return pytest.mark.parametrize(
        ("problem", "sizes", "spec", "style"),
        sweep(
            [(*case, style) for case in table for style in styles],
            default=[(*case, style) for case, style in zip(table, itertools.cycle(styles))],
        ),
        ids=str,
    )


@cases_in_styles(ACROSS, ["shard_map", "explicit"])
def test_across_shards(native, problem, sizes, spec, style):
    scan_program(problem, spec).check(sizes, style)


@cases(ACROSS[5:6] + ACROSS[11:13])
def test_across_shards_on_cuda_kernels(emulated, problem, sizes, spec):
    scan_program(problem, spec).check(sizes, "explicit")


@cases(ACROSS[3:6] + ACROSS[-4:-2])
def test_the_reference_across_shards(problem, sizes, spec):
    style = "shard_map" if problem.resets else "explicit"
    scan_program(problem, spec, jaxscan.reference).check(sizes, style, native=False)


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(f, SHAPE, 1, specials=True, resets=True, final=True) for f in FUNCTIONS),
        Problem("cummax", SHAPE, 1, specials=True, nan="ignore", indices=True, ties="first"),
        Problem("cumsum", SHAPE, 1, "int8", final=True),
        Problem("cummin", SHAPE, 1, "uint16", final=True, exclusive=True),
        Problem("cummax", SHAPE, 1, "bool", final=True),
        Problem("linear_recurrence", SHAPE, 1, "int32", thin=(1,)),
        Problem("linear_recurrence", SHAPE, 1, "bool", final=True),
        Problem("cummax", SHAPE, 1, "bfloat16", final=True),
    ],
    ids=str,
)
def test_types_and_special_values(native, problem):
    scan_program(problem, TIME).check((4,), "shard_map", differentiated=False)


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
def test_an_empty_axis(style):
    if style == "shard_map":
        need_empty_shards()
    program = scan_program(Problem("cumsum", (3, 0), 1, initial=True, final=True), (None, "x"))
    x = jax.device_put(program.args[0], NamedSharding(mesh_of((4,), style), P(None, "x")))
    program = dataclasses.replace(program, in_specs=([P(None, "x")], P()))
    assert_close(program.on(mesh_of((4,)), style)(x, program.args[1]), program.whole(*program.args))


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    "scan",
    [jaxscan.cumsum, functools.partial(jaxscan.associative_scan, lambda x, y: x + y + 1)],
    ids=["built-in", "custom"],
)
def test_vmap_over_an_explicit_axis_with_no_kernel(scan, platform, size):
    """No kernel serves an empty batch, or another platform."""
    x = normal(3, size)
    placed = jax.device_put(x, NamedSharding(mesh_of((4,), "explicit"), P(None, "x")))
    function = jax.jit(jax.vmap(functools.partial(scan, initial=2.0, return_final=True), 1))
    lowered = function.trace(placed).lower(lowering_platforms=(platform,))
    assert [info.shape for info in lowered.out_info] == [(size, 3), (size,)]
    if platform == "cpu":
        assert_close(jax.export.export(function)(placed).call(placed), function(x))
        assert_close(function(placed), function(x))


def test_an_explicit_axis_of_size_one(native):
    scan_program(dataclasses.replace(RECURRENCE, **ALL_FLAGS), ("y", "x", None)).check(
        (1, 2), "mixed"
    )


@cases(BATCHED)
def test_batch_axes_stay_local_under_plain_jit(native, problem, sizes, spec):
    scan_program(problem, spec).check(sizes, "auto")


@cases_in_styles(BATCHED, ["explicit", "shard_map"])
def test_batch_axes_stay_local(native, problem, sizes, spec, style):
    scan_program(problem, spec).check(sizes, style)


@cases(TRAILING)
def test_trailing_axes_on_an_explicit_mesh(native, problem, sizes, spec):
    scan_program(problem, spec).check(sizes, "explicit")


@cases(BATCHED + TRAILING)
def test_cuda_kernels_keep_every_other_axis_local(emulated, problem, sizes, spec):
    scan_program(problem, spec).check(sizes, "auto")


@pytest.mark.parametrize("spec", [TIME, ("y", None, "x")])
def test_other_shardings_are_gathered(native, spec):
    program = scan_program(dataclasses.replace(RECURRENCE, **ALL_FLAGS), spec)
    dataclasses.replace(program, carry=np.prod(SHAPE)).check((2, 2), "auto")


def test_a_sharded_batch_is_not_copied(native):
    problem = Problem("linear_recurrence", (8, 1, 300, 16), 2, thin=(0, 2))
    program = scan_program(problem, ("x", None, None, None)).check(
        (4,), "auto", differentiated=False
    )
    assert program.memory_analysis().temp_size_in_bytes < 300 * 16 * 4


def test_uneven_shards(native):
    sharding = NamedSharding(mesh_of((4,)), P("x"))

    def scan(a, b):
        return jaxscan.linear_recurrence(a, jax.lax.with_sharding_constraint(b, sharding), 1)

    for rows in (3, 5):
        a, b = normal(1, 9), normal(rows, 9)
        assert_same(scan, functools.partial(jaxscan.linear_recurrence, axis=1), a, b)


def test_a_shared_operand_is_cut_to_fit_the_sharded_one(native):
    program = scan_program(RECURRENCE, ("x", None, None))
    for specs in ([P(), P("x")], [P("x"), P()]):
        for style in ("auto", "explicit"):
            changed = dataclasses.replace(program, in_specs=(specs, {}))
            changed.check((4,), style, differentiated=False)


@pytest.mark.parametrize(
    ("style", "spec", "batch"),
    [
        ("auto", ("x", None, None), "y"),
        ("explicit", TIME, "y"),
        ("explicit", (None, None, None), "x"),
        ("shard_map", TIME, "y"),
        ("mixed", TIME, "y"),
    ],
)
def test_vmap(native, style, spec, batch):
    program = scan_program(dataclasses.replace(RECURRENCE, **ALL_FLAGS), spec).batched(batch)
    dataclasses.replace(program, carry=48).check((2, 2), style)


@pytest.mark.parametrize("function", ["cumlogsumexp", "linear_recurrence"])
def test_higher_derivatives(native, function):
    program = scan_program(Problem(function, (2, 8), 1, **ALL_FLAGS), (None, "x"))
    inputs, arrays = program.args

    def hessian(scan):
        return jax.hessian(loss_of(lambda inputs: scan(inputs, arrays)))

    assert_same(hessian(program.on(mesh_of((4,)), "shard_map")), hessian(program.whole), inputs)


def test_ignored_gains_have_no_effect(module):
    if module is jaxscan.reference:
        need_empty_shards()  # Some of its residuals are empty.
    a, resets = np.full(8, 0.5, np.float32), np.arange(8) == 3
    a[[0, 3]] = np.nan

    def scan(a, resets):
        return module.linear_recurrence(a, 1.0, resets=resets, axis_name="x")

    sharded = jax.shard_map(scan, mesh=mesh_of((4,)), in_specs=P("x"), out_specs=P("x"))
    h, pullback = jax.vjp(lambda a: jax.jit(sharded)(a, resets), a)
    assert h.tolist() == [1, 1.5, 1.75, 1, 1.5, 1.75, 1.875, 1.9375]
    assert pullback(np.ones(8, "f4"))[0].tolist() == [0, 1.5, 1.5, 0, 1.875, 2.625, 2.625, 1.875]


def test_the_first_element_can_be_the_identity(native):
    def scan(x):
        return jaxscan.cummax(x, return_indices=True, ties="first", axis_name="x")[1]

    sharded = jax.shard_map(scan, mesh=mesh_of((3,)), in_specs=P("x"), out_specs=P("x"))
    assert sharded(np.float32([-np.inf] * 4 + [1, 1])).tolist() == [0, 0, 0, 0, 4, 4]


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_eager_calls_and_flattening(native, style):
    mesh = mesh_of((2, 2), style)
    x = jax.device_put(np.ones(8, np.float32), NamedSharding(mesh, P("x")))
    assert_array_equal(jaxscan.cumsum(x), np.arange(1, 9))
    assert jax.typeof(jaxscan.cumsum(x)).sharding == jax.typeof(x).sharding
    x = jax.device_put(np.ones((2, 4), np.float32), NamedSharding(mesh, P("x", "y")))
    assert_array_equal(jaxscan.cumsum(x, None), np.arange(1, 9))
    assert_array_equal(jax.vmap(jaxscan.cumsum)(x), [[1, 2, 3, 4]] * 2)


def test_operands_whose_shardings_conflict(native):
    mesh, a = mesh_of((2, 2), "explicit"), normal(4, 6)
    placed = [jax.device_put(a, NamedSharding(mesh, spec)) for spec in (P("x"), P("y", "x"))]
    scan = functools.partial(jaxscan.linear_recurrence, axis=1)
    assert_close(scan(*placed), expect(scan, a, a))


def test_without_check_vma(native):
    program = scan_program(dataclasses.replace(RECURRENCE, **ALL_FLAGS), TIME)
    inputs, arrays = program.args
    sharded = jax.shard_map(
        lambda *args: program.function(*args, axis_name="x"),
        mesh=mesh_of((4,)),
        in_specs=program.in_specs,
        out_specs=program.out_specs,
        check_vma=False,
    )
    losses = (loss_of(lambda inputs, f=f: f(inputs, arrays)) for f in (sharded, program.whole))
    assert_same(*map(jax.value_and_grad, losses), inputs)


def test_an_axis_that_vmap_names(native):
    def rows(x):
        out, final = jaxscan.cumprod(x, reverse=True, initial=2.0, return_final=True, axis_name="i")
        return out * final

    def whole(x):
        out, final = jaxscan.cumprod(x, None, reverse=True, initial=2.0, return_final=True)
        return out * final

    x = 1 + normal(3, 5) / 8
    assert_same(
        *(jax.value_and_grad(loss_of(f)) for f in (jax.vmap(rows, axis_name="i"), whole)), x
    )
    assert jax.vmap(
        lambda: jaxscan.cumsum(1, axis_name="i"), axis_name="i", axis_size=3
    )().tolist() == [[1], [2], [3]]


def test_the_exchanges_are_about_log2_of_the_devices():
    for count, exchanges in ((2, 1), (4, 3), (64, 7)):
        mesh = jax.sharding.AbstractMesh((count,), ("x",), (jax.sharding.AxisType.Auto,))
        scan = jax.shard_map(
            lambda x: jaxscan.cumsum(x, axis_name="x"), mesh=mesh, in_specs=P("x"), out_specs=P("x")
        )
        lowered = jax.jit(scan).trace(jnp.ones(128)).lower(lowering_platforms=("cpu",))
        assert len(re.findall("stablehlo.collective_permute", lowered.as_text())) == exchanges


def test_export_across_shards():
    sharding = NamedSharding(mesh_of((4,), "explicit"), P("x"))
    x = jax.device_put(np.ones(8, np.float32), sharding)
    exported = jax.export.export(jax.jit(jaxscan.cumsum))(x)
    assert "custom_call @jaxscan" not in exported.mlir_module()
    assert_array_equal(exported.call(x), np.arange(1, 9))


def test_the_traffic_of_stock_jax_is_seen():
    x = jax.device_put(np.ones(64, np.float32), NamedSharding(mesh_of((4,)), P("x")))
    program = jax.jit(lambda x: jnp.sort(x)).lower(x).compile()
    assert [exchange.Transfer(64, 256)] in exchange.collectives(program)


def test_bad_axis_names():
    def inside(function, x):
        sharded = jax.shard_map(function, mesh=mesh_of((4,)), in_specs=P("x"), out_specs=P("x"))
        return jax.eval_shape(sharded, x)

    with pytest.raises(ValueError, match="cumsum: axis_name='x' is no axis"):
        jaxscan.cumsum(jnp.ones(4), axis_name="x")
    with pytest.raises(ValueError, match="distinct axes"):
        inside(lambda x: jaxscan.cumsum(x, axis_name=("x", "x")), jnp.ones(4))
    with pytest.raises(ValueError, match="cannot index an axis of 4,294,967,296"):
        inside(
            lambda x: jaxscan.cummax(x, return_indices=True, axis_name="x"),
            jax.ShapeDtypeStruct((2**32,), np.float32),
        )
