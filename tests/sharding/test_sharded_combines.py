"""Custom combines on several devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxscan
from benchmarks.combines import MODELS
from tests.support.custom import elements, matrix, normal
from tests.support.meshes import STYLES, Program, mesh_of
from tests.support.sharded import decay_program, full_program
from tests.support.tolerance import assert_close, expect


@functools.cache
def model_program(model, spec=("x",), *sizes, module=jaxscan, **options):
    elems = elements(model, 60, *sizes)
    return Program(
        lambda elems, axis_name: module.associative_scan(
            MODELS[model].combine, elems, axis_name=axis_name, **options
        ),
        (elems,),
        (P(*spec),),
        P(*spec),
        spec[0],
        max(x[0].size for x in jax.tree.leaves(elems)),
    )


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
@pytest.mark.parametrize(
    ("program", "sizes"),
    [
        pytest.param(lambda: model_program("matrix recurrence"), (3,), id="matrix"),
        pytest.param(
            lambda: model_program("complex diagonal", ("x", "y"), 6), (2, 2), id="builtin"
        ),
        pytest.param(
            lambda: model_program("tables", (("y", "x"),), reverse=True), (2, 2), id="tables"
        ),
        pytest.param(full_program, (4,), id="options"),
        pytest.param(lambda: decay_program((None, "x", "y")), (2, 2), id="closure"),
    ],
)
def test_across_shards(native, program, sizes, style):
    program().check(sizes, style)


def test_across_shards_on_cuda_kernels(emulated):
    model_program("matrix recurrence").check((4,), "explicit")


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
def test_the_reference(style):
    full_program(jaxscan.reference).check((3,), style, native=False)


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
@pytest.mark.parametrize("initial", [None, (normal(2, 2), normal(2))], ids=["", "initial"])
def test_associative_reduce(generated, style, initial):
    def reduce(elems, axis_name):
        return jaxscan.associative_reduce(matrix, elems, initial=initial, axis_name=axis_name)

    Program(reduce, (elements("matrix recurrence", 12),), (P("x"),), P(), "x", 4).check((3,), style)


@pytest.mark.parametrize("style", STYLES)
def test_batch_axes_stay_local(generated, style):
    decay_program((("x", "y"), None, None)).check((2, 2), style)


def test_cuda_kernels_keep_every_other_axis_local(emulated):
    decay_program(("x", None, "y")).check((2, 2), "auto")


@pytest.mark.parametrize("style", STYLES)
def test_vmap(generated, style):
    program = model_program("matrix recurrence", (None if style == "auto" else "x",))
    program.batched("y").check((2, 2), style)


@pytest.mark.parametrize("style", STYLES)
def test_a_large_combine(generated, style):
    """Its batch stays local, and outside plain `jit` so do its steps."""

    def scan(x, axis_name):
        return jaxscan.associative_scan(jnp.matmul, x, axis=1, axis_name=axis_name)

    x, along = np.linalg.qr(normal(2, 36, 9, 9))[0], None if style == "auto" else "x"
    Program(scan, (x,), (P("y", along),), P("y", along), along, 81).check((2, 2), style)


def test_packed_blocks(generated):
    """Their batch stays local, with no copy. The packed axis is coupled, so it is gathered."""
    program = model_program("packed blocks", (None,), 16).batched("x", 4)
    compiled = dataclasses.replace(program, carry=0).check((4,), "auto", differentiated=False)
    assert compiled.memory_analysis().temp_size_in_bytes < 60 * 16 * 4
    program = model_program("packed blocks", (None, "x"), 16)
    dataclasses.replace(program, carry=60 * 64).check((2,), "explicit", differentiated=False)


@pytest.mark.parametrize("style", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")])
def test_eager_calls(generated, style, spec):
    def scan(elems):
        return jaxscan.associative_scan(lambda x, y: (y[0], x[1] | y[1]), elems, initial=(0, 1))

    elems = normal(8, 4), np.arange(32).reshape(8, 4)
    assert_close(
        scan(jax.device_put(elems, NamedSharding(mesh_of((2,), style), spec))), scan(elems)
    )


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
def test_with_no_compiler(monkeypatch, style):
    monkeypatch.setenv("CXX", "absent")
    with pytest.warns(jaxscan.FallbackWarning, match="needs a C"):
        decay_program((None, "x", "y")).check((2, 2), style, native=False)


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
def test_pairs_that_no_scan_combines_leave_no_nan(generated, style):
    """Out of order this combine overflows, and on equal times it has no derivative."""

    def scan(elems, power, axis_name):
        def combine(earlier, later):
            gap = later[0] - earlier[1]
            return earlier[0], later[1], earlier[2] + later[2] + jnp.exp(-gap) * gap**power

        return jaxscan.associative_scan(combine, elems, axis_name=axis_name)[2]

    times = 20 * np.arange(12, dtype=np.float32)
    args = (times, times, np.zeros_like(times)), np.float32([0.5])
    program = Program(scan, args, (P("x"), P()), P("x"), "x", 1)
    program.check((4,), style)


def test_a_table_lookup_on_an_explicit_mesh(generated):
    table = jnp.asarray((np.arange(4)[:, None] + np.arange(4)) % 4)

    def scan(x, axis_name):
        return jaxscan.associative_scan(lambda x, y: table[x, y], x, axis_name=axis_name)

    Program(scan, (np.arange(12, dtype=np.int32) % 4,), (P("x"),), P("x"), "x", 1).check(
        (4,), "explicit"
    )


@pytest.mark.parametrize(
    "specs", [(P("y", "x"), P("y", "x"), P()), (P(), P(), P("y")), (P(), P("y"), P("x"))], ids=str
)
def test_resets_that_are_sharded_otherwise(generated, specs):
    def scan(a, b, resets):
        options = {"resets": resets, "exclusive": True, "identity": (0, 0)}
        return jaxscan.associative_scan(lambda x, y: (y[0], x[1] + y[1]), (a, b), axis=1, **options)

    args, mesh = (normal(4, 6), normal(4, 6), normal(4, 6, seed=1) > 1), mesh_of((2, 2), "explicit")
    placed = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
    assert_close(jax.jit(scan)(*placed), expect(scan, *args))


def test_check_associative_takes_sharded_arrays():
    x = jax.device_put(normal(8), NamedSharding(mesh_of((4,), "explicit"), P("x")))
    with pytest.raises(ValueError, match="not associative"):
        jaxscan.check_associative(jnp.subtract, x)
