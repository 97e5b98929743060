"""Programs that XLA compiles for an H100, with the real handler and NVRTC."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxscan
from benchmarks import h100
from benchmarks.combines import MODELS
from benchmarks.gpu_rows import GPU_ROWS
from benchmarks.layers import advantages, gated_layer, masked_distance
from tests.support.covering import sweep
from tests.support.custom import CHECKED, TABLE, TRANSCENDENTAL, elements
from tests.support.meshes import STYLES, mesh_of
from tests.support.problems import FUNCTIONS, Problem
from tests.support.requirements import need_plugin
from tests.support.sharded import (
    ACROSS,
    BATCHED,
    TRAILING,
    decay_program,
    full_program,
    reduce_program,
    scan_program,
)
from tests.support.transforms import like

pytestmark = pytest.mark.ci


@pytest.fixture
def plugin():
    need_plugin()


@pytest.mark.parametrize("row", GPU_ROWS, ids=lambda row: row.label)
def test_kernel_count_and_temporaries(plugin, row):
    largest = row.specs[0].size * row.specs[0].dtype.itemsize
    assert largest >= 256 << 20
    program = h100.compiled(row.ours(), *row.specs)
    launches = h100.launches(program)
    assert len(launches) == row.kernels
    assert all('custom_call_target="jaxscan_cuda_scan"' in line for line in launches)
    # The published totals of a panel are the largest scratch: 16 bytes for 121 steps of a column.
    assert program.memory_analysis().temp_size_in_bytes < 0.07 * largest


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_compile_to_kernels(plugin, function):
    def loss(x):
        inputs = (x, x) if function == "linear_recurrence" else (x,)
        return getattr(jaxscan, function)(*inputs, 1, resets=x > 0).astype(jnp.float32).sum()

    x = jax.ShapeDtypeStruct((3, 100_000), jnp.bfloat16)
    text = h100.compiled(jax.value_and_grad(loss), x).as_text()
    assert text.count('custom_call_target="jaxscan_cuda_scan"') >= 2


# The default ones have a state that is small, mixed, or has a lookup.
@pytest.mark.parametrize(
    "model",
    sweep(CHECKED, ["matrix recurrence", "mean and variance", "tables"]),
)
def test_custom_combines_compile_with_nvrtc(plugin, model):
    """Compiles the scan and its backward pass. A fallback would warn, which is an error here."""

    def both(elems):
        out, pullback = jax.vjp(
            lambda elems: jaxscan.associative_scan(MODELS[model].combine, elems), elems
        )
        return out, pullback(like(out, 0)) if model != "tables" else None

    elems = elements(model, 3000)
    text = h100.compiled(
        lambda *leaves: both(jax.tree.structure(elems).unflatten(leaves)), *jax.tree.leaves(elems)
    ).as_text()
    assert text.count('custom_call_target="jaxscan_cuda_scan"') >= 1 + (model != "tables")


@pytest.mark.parametrize(
    ("program", "sizes", "style"),
    [
        *(
            pytest.param(
                lambda p=p, spec=spec: scan_program(p, spec),
                sizes,
                style,
                id=f"{p}-{sizes}-{style}",
                marks=[pytest.mark.slow] * (number % 3 != 2),
            )
            for table, styles in (
                (ACROSS, ("explicit", "shard_map")),
                (BATCHED + TRAILING, STYLES[:1]),
            )
            for number, ((p, sizes, spec), style) in enumerate(zip(table, itertools.cycle(styles)))
        ),
        (lambda: reduce_program("max", (0, 2), ("x", None, "y")), (2, 2), "explicit"),
        (lambda: reduce_program("sum", (0, 2), (None, "x", None)), (4,), "auto"),
        (full_program, (4,), "shard_map"),
        (lambda: decay_program((None, "x", "y")), (2, 2), "explicit"),
        (lambda: decay_program(("x", None, "y")), (2, 2), "auto"),
    ],
)
def test_sharded_programs_compile_for_four_h100s(plugin, program, sizes, style):
    program().check_for_h100(sizes, style)


def test_sharded_features_are_not_copied(plugin):
    program = scan_program(Problem("linear_recurrence", (4, 4096, 256), 1), ("x", None, "y"))
    compiled, *_ = program.compiled(mesh_of((2, 2), "auto", h100.devices(4)), "auto", False)
    assert len(h100.launches(compiled)) == 1


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gated_layer, [(8, 4096, 512), (8, 4096, 512), (512,)]),
        (masked_distance, [(4096, 4096), (1, 4096), (4096, 4096)]),
        (advantages, [(2048, 4096), (2049, 4096), (2048, 4096)]),
    ],
    ids=["gated", "distance", "advantages"],
)
def test_a_fused_layer_is_one_kernel(plugin, function, shapes):
    types = ("f4", "f4", "f4" if function is gated_layer else "?")
    operands = list(map(jax.ShapeDtypeStruct, shapes, types))
    program = h100.compiled(jaxscan.fuse(function), *operands)
    (launch,) = h100.launches(program)
    assert 'custom_call_target="jaxscan_cuda_scan"' in launch
    assert program.memory_analysis().temp_size_in_bytes < operands[0].size * 4 / 3


def test_every_kind_of_operation_compiles_with_nvrtc(plugin, x64):
    def combine(earlier, later):
        x, y, i = earlier[0], later[0], later[1]
        for function in (
            *(function for function, _ in TRANSCENDENTAL.values()),
            jnp.rint,
            lax.round,
            jnp.log2,
        ):
            x = function(x).astype(jnp.bfloat16).astype("f4") + function(x.astype("f8")).astype(
                "f4"
            )
        x = jnp.asarray(TABLE)[0, i] + x**y + x % y + jnp.arctan2(x, y) + jnp.abs(jnp.sqrt(x + 1j))
        return jnp.maximum(x, y).astype("f2"), (earlier[1] >> i << i) // i

    shapes = [jax.ShapeDtypeStruct((99, 3), dtype) for dtype in ("f2", "i2")]
    program = h100.compiled(lambda *elems: jaxscan.associative_scan(combine, elems), *shapes)
    assert len(h100.launches(program)) == 1


def test_an_unregistered_handler_would_not_compile(plugin):
    x = jax.ShapeDtypeStruct((3,), jnp.float32)
    with pytest.raises(Exception, match="jaxscan_absent"):
        h100.compiled(jax.ffi.ffi_call("jaxscan_absent", x), x)
