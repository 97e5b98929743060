"""The machine code of nvcc and NVRTC gives NumPy's results when tools/sass executes it."""

import ctypes
import subprocess

import numpy as np
import pytest

import jaxscan
from benchmarks import instructions
from benchmarks.layers import gated_layer
from tests.support import derivatives, problems, reductions
from tests.support.covering import sweep
from tests.support.custom import elements, loop, matrix, normal
from tests.support.internals import nvrtc, toolchains, with_schedule
from tests.support.loops import SMALL, check_workload
from tests.support.problems import ALL_FLAGS, FUNCTIONS, Problem, dtypes_of
from tests.support.requirements import need
from tests.support.tolerance import assert_close, assert_same, expect
from tools import backends, sass
from tools.sass.cubin import ExecutionError, find_nvdisasm

pytestmark = pytest.mark.ci


@pytest.fixture(autouse=True)
def _tools():
    need(not sass.missing(), sass.missing())


@pytest.fixture
def launches():
    with sass.executing() as launched:
        yield launched
    assert launched, "no machine code ran"


@pytest.mark.parametrize(
    "problem",
    [
        Problem("cumsum", (25_001,), 0),
        Problem("cumsum", (500, 67), 0, reverse=True),
        Problem("cumsum", (700, 16), 1, "bfloat16"),
        Problem("cumsum", (3, 300, 5), 1, "float16", thin=(0,), **ALL_FLAGS),
        Problem("cumlogsumexp", (2, 900), 1, specials=True),
        Problem("cummax", (9, 200), 1, indices=True, specials=True, **ALL_FLAGS),
        Problem("linear_recurrence", (1, 300, 64), 1, "complex64"),
    ],
    ids=str,
)
def test_scans(launches, problem):
    problems.check_against_loop(problem)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "dtype"), [(f, dtype) for f in FUNCTIONS for dtype in dtypes_of(f)]
)
def test_every_scan_kernel(launches, function, dtype):
    problem = Problem(function, (2, 150, 3), 1, dtype, indices=function == "cummax", **ALL_FLAGS)
    with with_schedule(jaxscan.Schedule("chained", tile=64)):
        problems.check_against_loop(problem)


@pytest.mark.parametrize("strategy", ["serial", "chained", "two_pass"])
def test_strategies_and_a_tree_of_several_levels(launches, strategy):
    with with_schedule(jaxscan.Schedule(strategy, tile=8)):
        problems.check_against_loop(Problem("cumsum", (150, 32), 0, resets=True))
    assert len(launches) == (4 if strategy == "two_pass" else 1)


@pytest.mark.parametrize(
    ("family", "strategy", "shape"),
    [
        *(("general", "serial", (300, 2)), ("general", "chained", (6000, 1))),
        *(("rows", None, (300, 2)), ("panels", "serial", (300, 32))),
    ],
)
def test_a_flagged_line_is_scanned_in_order(launches, family, strategy, shape):
    gains, terms = np.ones(shape, "f"), np.zeros(shape, "f")
    gains[:290], terms[0, -1] = 0.25, np.inf
    out = jaxscan.linear_recurrence(
        gains, terms, 0, schedule=jaxscan.Schedule(strategy, family=family)
    )
    assert (out == terms[:1]).all()


def test_the_backward_pass(launches):
    derivatives.check_derivatives([Problem("linear_recurrence", (2, 5000), 1)], modes=("vjp",))


@pytest.mark.parametrize(
    "op", sweep(["sum", "max", "prod", "mean", "norm2", "logsumexp"], default=["sum", "max"])
)
def test_reductions(launches, op):
    reductions.check(reductions.draw(op, (7, 5, 900)), op, [(2,), (0, 2)])


def test_a_generated_kernel(launches):
    elems = elements("matrix recurrence", 5000)
    assert_same(lambda x: jaxscan.associative_scan(matrix, x), lambda x: loop(matrix, x), elems)


def test_a_fused_kernel(launches):
    operands = normal(1, 200, 32), normal(1, 200, 32, seed=1), normal(32)
    expected = expect(lambda *xs: gated_layer(*xs, jaxscan.reference.linear_recurrence), *operands)
    assert_close(jaxscan.fuse(gated_layer)(*operands), expected)
    assert len(launches) == 1


ON_FAMILIES = [
    ("rows", Problem("cumsum", (5, 1999), 1)),
    ("rows", Problem("cumlogsumexp", (3, 1000), 1, specials=True, **ALL_FLAGS)),
    ("rows", Problem("cumlogsumexp", (300, 9), 1, "bfloat16", reverse=True)),
    ("long_lines", Problem("cumsum", (25_001, 2), 0, "float16", **ALL_FLAGS)),
    ("panels", Problem("cummax", (1, 250, 35), 1, indices=True, specials=True, **ALL_FLAGS)),
    ("panels", Problem("linear_recurrence", (1, 600, 33), 1, "complex64")),
]


@pytest.mark.parametrize(("family", "problem"), ON_FAMILIES, ids=str)
def test_scans_on_families(launches, family, problem):
    with with_schedule(jaxscan.Schedule(family=family)), backends.on_a_family("cpu"):
        problems.check_against_loop(problem)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int32", "complex64"])
@pytest.mark.parametrize("function", ["cumsum", "cumlogsumexp", "cummax", "linear_recurrence"])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *(("rows", shape) for shape in ((2, 2001, 1), (300, 7, 1))),
        ("long_lines", (1, 9001, 1)),
        *(("panels", shape) for shape in ((1, 70, 33), (1, 801, 33))),
    ],
    ids=str,
)
def test_every_family_with_every_option(launches, family, shape, function, dtype):
    dtype = dtype if dtype in dtypes_of(function) else "float16"
    with with_schedule(jaxscan.Schedule(family=family)), backends.on_a_family("cpu"):
        problems.check_against_loop(Problem(function, shape, 1, dtype, indices=True, **ALL_FLAGS))


@pytest.mark.parametrize("family", sweep(["rows", "long_lines", "panels"], default=["rows"]))
def test_the_backward_pass_on_families(launches, family):
    with with_schedule(jaxscan.Schedule(family=family)), backends.on_a_family("cpu"):
        derivatives.check_derivatives([Problem("linear_recurrence", (1, 3300), 1)], modes=("vjp",))


@pytest.mark.parametrize(
    ("family", "shape", "op"),
    [
        ("row_reductions", (9, 1500), "max"),
        ("panels", (1, 300, 35), "sum"),
        ("panels", (1, 2100, 35), "max"),
    ],
    ids=str,
)
def test_reductions_on_families(launches, family, shape, op):
    x, schedule = reductions.draw(op, shape, specials=1e-3), jaxscan.Schedule(family=family)
    with backends.on_a_family("cpu"):
        reductions.check(x, op, [(1,)], schedule=schedule)


def test_a_generated_kernel_on_a_family(launches):
    elems = elements("matrix recurrence", 5000)
    with with_schedule(jaxscan.Schedule(family="long_lines")), backends.on_a_family("cpu"):
        assert_same(lambda x: jaxscan.associative_scan(matrix, x), lambda x: loop(matrix, x), elems)


def measure(label):
    (row,) = (row for row in instructions.ROWS if row.label == label)
    return instructions.measure(row)


@pytest.mark.parametrize(
    "label",
    [
        "cumsum (67108864,), 0",
        "cumsum (8192, 8192), 1, bfloat16",
        "linear_recurrence (8, 4096, 1024), 1",
        "sum (4194304, 16), 1",
        "max+indices (8192, 8192), 1",
    ],
)
def test_the_counts_meet_their_targets(label):
    cells, met = measure(label)
    assert all(met.values()), cells


@pytest.mark.parametrize("label", ["cumsum (8192, 8192), 1, bfloat16", "sum (4194304, 16), 1"])
def test_the_general_kernel_fits_and_keeps_to_whole_sectors_and_banks(label):
    with with_schedule(jaxscan.Schedule(family="general")):
        cells, met = measure(label)
    assert all(met[name] for name in ("blocks", "sectors")), cells
    assert cells["conflicts"] < 1.2


def test_the_general_kernel_takes_bfloat16_rows_about_as_cheaply_as_one_long_line():
    with with_schedule(jaxscan.Schedule(family="general")):
        rows, _ = measure("cumsum (8192, 8192), 1, bfloat16")
        line, _ = measure("cumsum (67108864,), 0, bfloat16")
    assert rows["I"] < 1.2 * line["I"]


def run(body, threads=32, leading_values=()):
    """Runs one block of a small kernel, on an operand `x` and a result `y`."""
    source = f"""extern "C" __global__ void kernel(const float* x, float* y) {{
        extern __shared__ float shared[];
        const int i = threadIdx.x;
        {body} }}"""
    compiler = next(x for x in nvrtc.installed() if x.version == sass.TARGET.cuda_version)
    room = np.zeros(4096 + 8, "f")
    x, y = room[-room.ctypes.data % 32 // 4 :][:4096].reshape(2, -1)  # Each starts on a sector.
    x[:] = np.arange(2048)
    x[: len(leading_values)] = leading_values
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (x, y)]
    parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, pointers))
    buffers = [("operand", x.ctypes.data, x.nbytes), ("result", y.ctypes.data, y.nbytes)]
    image = compiler.compile(source, ["-arch=sm_90"], False)
    return sass.launch(image, 1, threads, 8192, ctypes.addressof(parameters), buffers).counts, y


@pytest.mark.parametrize(
    ("stride", "conflicts", "sectors"), [(1, 1, 4), (2, 2, 8), (32, 32, 32), (33, 1, 32)]
)
def test_bank_conflicts_and_sectors(stride, conflicts, sectors):
    counts, y = run(
        f"shared[i * {stride}] = x[i * {stride}]; __syncthreads(); y[i] = shared[{stride}];"
    )
    assert (y[:32] == stride).all()
    assert (counts.wavefronts, counts.least_wavefronts) == (conflicts + 1, 2)
    assert (counts.sectors_read, counts.sectors_written) == (sectors, 4)
    assert (counts.bytes_read, counts.bytes_written, counts.barriers) == (128, 128, 1)


def test_local_memory_is_counted():
    fill = '_Pragma("unroll 1") for (int k = 0; k < 40; ++k) own[k] = x[i + k];'
    counts, y = run(f"float own[40]; {fill} y[i] = own[int(x[i])];")
    assert (y[:32] == 2 * np.arange(32)).all()
    assert counts.spills == 32 * 41


def test_subtraction_of_a_shifted_value_carries():
    """It compiles to LEA with a negated operand, which carries if the shifted low word is zero."""
    words = "const long long* words = (const long long*)x;"
    a = np.array([0, 1, 1 << 28, 3 << 32, -1, -(1 << 28), 5, 6], np.int64)
    operand = np.concatenate([a, np.full(8, 32)]).view(np.float32)
    _, y = run(f"{words} ((long long*)y)[i] = words[i + 8] - (words[i] << 4);", 8, operand)
    np.testing.assert_array_equal(y.view(np.int64)[:8], 32 - (a << 4))


def test_a_warp_pays_for_its_slowest_thread():
    def cost(steps):
        loop = f'_Pragma("unroll 1") for (int k = 0; k < int(x[{steps}]); ++k) v = v * v + 1;'
        return run(f"float v = 0; {loop} y[i] = v;", threads=64)[0].instructions

    none, one_thread, one_warp, two_warps = (
        cost(f"100 * (i < {count})") for count in (-1, 1, 32, 33)
    )
    assert one_thread == pytest.approx(one_warp, abs=10)
    assert two_warps - none == pytest.approx(2 * (one_warp - none), rel=0.05)
    assert one_warp - none >= 300


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = __popc(__float_as_int(x[i]));", "POPC.*does not know the instruction"),
        ("y[i] = x[i + 2040];", "out of bounds"),
        ("y[i] = __ldg(y + i + 1);", "is in no operand"),
        ("y[i] = shared[i + 2040];", "out of bounds"),
        ("y[i] = ((const float4*)(x + 1))[i].w + ((const float4*)(x + 1))[i].z;", "misaligned"),
    ],
)
def test_it_stops(body, message):
    with pytest.raises(ExecutionError, match=message):
        run(body)


def test_occupancy_agrees_with_nvidias_header(tmp_path):
    cases = [(128, 76, 45_568), (128, 76, 45_632), (256, 96, 1000), (96, 200, 0), (8, 32, 16)]
    listed = ", ".join("{{{}, {}, {}}}".format(*case) for case in cases)
    (tmp_path / "main.cc").write_text(
        f"""#include <cstdio>
        #include <cuda_occupancy.h>
        int main() {{
          cudaOccDeviceProp h100;
          h100.computeMajor = 9, h100.warpSize = 32, h100.numSms = 132;
          h100.maxThreadsPerBlock = 1024, h100.maxThreadsPerMultiprocessor = 2048;
          h100.regsPerBlock = h100.regsPerMultiprocessor = 65536;
          h100.sharedMemPerBlock = 48 << 10, h100.sharedMemPerBlockOptin = 227 << 10;
          h100.sharedMemPerMultiprocessor = 228 << 10, h100.reservedSharedMemPerBlock = 1024;
          const int cases[][3] = {{{listed}}};
          for (auto [threads, registers, shared] : cases) {{
            cudaOccFuncAttributes kernel;
            kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers;
            cudaOccDeviceState state;
            cudaOccResult fit;
            cudaOccMaxActiveBlocksPerMultiprocessor(&fit, &h100, &kernel, &state, threads, shared);
            std::printf("%d ", fit.activeBlocksPerMultiprocessor);
          }}
        }}"""
    )
    include = find_nvdisasm().parents[1] / "include"
    compiler = [*toolchains.find_compiler(), "-std=c++20", "-I", include]
    subprocess.run([*compiler, "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    expected = list(map(int, subprocess.check_output([tmp_path / "main"]).split()))
    ours = [sass.Launch(1, 1, n, shared, registers, None) for n, registers, shared in cases]
    assert [launch.resident_blocks for launch in ours] == expected
    assert expected[:2] == [5, 4]


@pytest.mark.parametrize("name", sweep(SMALL, ["mamba", "egarch, 64 series", "hmm"]))
def test_loops_and_their_gradients(launches, name):
    check_workload(SMALL[name], modes=["squares"], tolerance=2e-5)


@pytest.mark.parametrize("row", instructions.LOOPS, ids=lambda row: row.label)
def test_a_loops_step_meets_its_instruction_target(row):
    cells, met = instructions.measure_loop(row)
    assert all(met.values()), cells
