"""In the tests, a byte of a result or of scratch that no kernel writes has the value 0xff."""

import os
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jaxscan_native import cpu
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.internals import toolchains
from tests.support.processes import ROOT, python
from tools import backends

POISON_BYTE = 0xFF
OPERAND = np.arange(3 * 64, dtype=np.uint8).reshape(3, 64)


@pytest.fixture(scope="module")
def probe_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("poison") / "probe.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-I", ROOT / "csrc", "-o", path]
    source = ROOT / "tests/support/poison_probe.cc"
    subprocess.run([*toolchains.find_compiler(), *flags, source], check=True)
    return path


def run_probe(library_path):
    """Returns the loop's scratch, a scan's scratch, an unwritten result and an aliased one."""
    cpu.load_kernel("poison probe", os.fsencode(library_path))
    result_types = [jax.typeof(OPERAND)] * 4 + [ShapeDtypeStruct((0,), np.uint8)]
    call = jax.ffi.ffi_call(backends.default().target, result_types, input_output_aliases={0: 3})
    return call(
        OPERAND,
        operator="poison probe",
        slots=np.arange(5, dtype=np.int32),
        length=np.int64(1),
        extents=np.int64([len(OPERAND)]),
        boxes=np.int64([1]),
        sources=np.int64([-1, -1]),
        width=np.int32(1),
        cost=np.int64(1),
        threads=np.int32(1),
        splits=False,
    )[:-1]


def test_scratch_and_results_are_poisoned_but_an_aliased_operand_is_not(generated, probe_library):
    *poisoned, aliased = run_probe(probe_library)
    assert_array_equal(poisoned, POISON_BYTE)
    assert_array_equal(aliased, OPERAND)


def test_poison_is_disabled_by_default(probe_library):
    program = f"""
import os
del os.environ["JAXSCAN_POISON_BUFFERS"]
from tests.api.test_poison import run_probe
print(run_probe({str(probe_library)!r})[0][1:].max())"""
    assert python("-c", program).strip() == "0"  # The previous box wrote these zeros.


@pytest.mark.parametrize("kernels", [backends.default(), backends.Emulator()], ids=lambda x: x.name)
def test_a_row_that_a_loop_does_not_write_is_nan(kernels, monkeypatch):
    ffi_call = jax.ffi.ffi_call

    def call_with_extra_row(target, result_types, **options):
        *arrays, scratch = result_types
        extended = [ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype) for x in arrays]
        call = ffi_call(target, [*extended, scratch])

        def drop_first_row(*operands, **attributes):
            *results, scratch = call(*operands, **attributes)
            return [*(x[1:] for x in results), scratch]

        return drop_first_row

    monkeypatch.setattr(jax.ffi, "ffi_call", call_with_extra_row)
    xs = np.ones((5, 8), np.float32)
    with backends.generating_on(kernels):
        ys = jax.jit(lambda xs: jaxscan.scan(lambda h, x: (h + x,) * 2, xs[0], xs)[1])(xs)
        ys.block_until_ready()
    assert_array_equal(ys[:-1], xs[:-1].cumsum(0) + 2)
    assert np.isnan(ys[-1]).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxscan.cumsum(x, 1),
        lambda x: jaxscan.reduce(x, "max", 1),
        lambda x: jaxscan.associative_scan(lambda a, b: jnp.abs(a) + b, x, axis=1),
    ],
    ids=["scan", "reduction", "generated scan"],
)
def test_an_unwritten_result_of_a_scan_is_poisoned(native, monkeypatch, function):
    """A CPU kernel does not write the call's last result, which is scratch for CUDA."""
    ffi_call, observed = jax.ffi.ffi_call, []

    def call_with_scratch(target, result_types, **options):
        scratch_type = ShapeDtypeStruct((64,), np.uint8)
        call = ffi_call(target, [*result_types[:-1], scratch_type], **options)

        def record_scratch(*operands, **attributes):
            results = call(*operands, **attributes)
            jax.debug.callback(observed.append, results[-1])
            return results

        return record_scratch

    monkeypatch.setattr(jax.ffi, "ffi_call", call_with_scratch)
    jax.block_until_ready(jax.jit(function)(np.ones((3, 37), np.float32)))
    jax.effects_barrier()
    assert_array_equal(observed, np.full((1, 64), POISON_BYTE))
