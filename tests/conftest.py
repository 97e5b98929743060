import dataclasses
import gc
import os
from pathlib import Path

# The sharding tests need several devices, which also give XLA's pool four threads on any machine.
# References take far longer to compile than to run, so LLVM does not optimise them.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "")
    + " --xla_force_host_platform_device_count=4"
    + " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A value that a CPU kernel does not write is then NaN. The emulator always poisons its buffers.
os.environ["JAXSCAN_POISON_BUFFERS"] = "1"
os.environ["JAXSCAN_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "cache")

import hypothesis
import jax
import pytest

import jaxscan
from benchmarks import h100
from tests.support import families, reference_cache
from tests.support.compilers import compile_quickly
from tests.support.internals import (
    cuda_toolchain,
    force_emitter,
    forget_warnings,
    nvrtc,
    registry,
)
from tools import backends

h100.prepare()
reference_cache.enable(Path(os.environ["JAXSCAN_CACHE_DIR"], "xla"))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
jax.config.update("jax_default_device", jax.devices("cpu")[0])
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(50_000)  # JAX's caches grow large, and each full collection walks them.


def pytest_addoption(parser):
    parser.addoption(
        "--optimised",
        action="store_true",
        help="compile every generated kernel with the flags that users get",
    )
    parser.addoption(
        "--family",
        choices=families.SMALL_TILES,
        help="run every call of the CUDA back ends on this family, if it takes the call",
    )


def pytest_terminal_summary(terminalreporter, config):
    if config.option.family:
        reports = (x for found in terminalreporter.stats.values() for x in found)
        counts = [dict(x.user_properties) for x in reports if getattr(x, "when", "") == "teardown"]
        taken = [x["family calls"] for x in counts if x.get("family calls")]
        terminalreporter.line(f"The family took {sum(taken)} calls, in {len(taken)} tests.")


@pytest.fixture(autouse=True)
def _chosen_family(request):
    cases = getattr(getattr(request.node, "callspec", None), "params", {}).values()
    chosen = [x for x in cases if isinstance(x, backends.Emulator | backends.Gpu)]
    if not (request.config.option.family and chosen):
        yield
        return
    with chosen[0].active():
        module = registry.lookup(chosen[0].platform).module
    before = module.family_calls()
    usual_tiles = request.node.get_closest_marker("usual_tiles") is not None
    with families.preferring(request.config.option.family, usual_tiles):
        yield
    request.node.user_properties.append(("family calls", module.family_calls() - before))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the emulator's cases of a `slow_when_emulated` test as slow, before `-m` selects."""
    for item in items:
        marker = item.get_closest_marker("slow_when_emulated")
        if marker and any(isinstance(x, backends.Emulator) for x in item.callspec.params.values()):
            is_kept = any(word in item.callspec.id for word in marker.kwargs.get("but", ()))
            if not is_kept:
                item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _quick_compiles(request):
    """Only tests that are marked `optimised`, and most child processes, keep the real flags."""
    with pytest.MonkeyPatch.context() as patch:
        if not (request.node.get_closest_marker("optimised") or request.config.option.optimised):
            compile_quickly(patch)
        yield


@pytest.fixture(params=backends.available(), ids=lambda backend: backend.name)
def backend(request):
    """Runs the test on each back end, and fails it unless that back end's kernels ran."""
    with backends.running_on(request.param):
        yield request.param


@pytest.fixture(params=backends.cuda(), ids=lambda backend: backend.name)
def cuda(request):
    """Is like `backend`, for the CUDA kernels alone."""
    with backends.running_on(request.param):
        yield request.param


@pytest.fixture(params=[backends.Emulator()], ids=lambda backend: backend.name)
def emulated(request):
    """Is like `cuda`, for a test whose mesh is of CPU devices, so that a GPU can take no part."""
    with backends.running_on(request.param):
        yield request.param


@pytest.fixture
def native():
    """Is like `backend`, for the default CPU kernels alone."""
    with backends.running_on(backends.default()):
        yield


@pytest.fixture(params=backends.platforms(), ids=lambda backend: backend.name)
def generating(request):
    """Runs the test on each platform, and fails it unless a generated kernel ran."""
    with backends.generating_on(request.param):
        yield request.param


@pytest.fixture
def generated():
    """Is like `generating`, for the default CPU kernels alone."""
    with backends.generating_on(backends.default()):
        yield


@pytest.fixture(params=["across", "within"])
def emitter(request, monkeypatch):
    force_emitter(monkeypatch, request.param)
    return request.param


@pytest.fixture
def within(monkeypatch):
    force_emitter(monkeypatch, "within")


@pytest.fixture(params=[jaxscan, jaxscan.reference], ids=["native", "reference"])
def module(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_warning_is_spent():
    """Otherwise a fallback could pass unseen, because an earlier test had the same cause."""
    forget_warnings()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def no_cuda_kernels(monkeypatch):
    """Imitates a build with no nvcc, on a machine with no NVRTC."""
    monkeypatch.setattr(cuda_toolchain, "cubins", list)
    monkeypatch.setattr(nvrtc, "installed", list)
    backend = registry.lookup("cuda")
    bare = dataclasses.replace(backend, toolchain=cuda_toolchain.CudaToolchain(backend.module))
    monkeypatch.setitem(registry.BACKENDS, "cuda", bare)
