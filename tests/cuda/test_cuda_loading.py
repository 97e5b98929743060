"""Each GPU gets code that it and its driver can load, whatever the build and the compilers."""

import json
import os
import subprocess
from pathlib import Path

import jaxscan_native.cuda
import pytest

from tests.support.internals import cuda_toolchain, toolchains
from tests.support.processes import ROOT, python
from tests.support.requirements import need, need_cubins, need_nvrtc

pytestmark = pytest.mark.ci


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    pathfinder = pytest.importorskip("cuda.pathfinder")
    headers = pathfinder.find_nvidia_header_directory("cudart")
    need(headers, "CUDA's headers")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    sources = [f"-I{headers}", f"-I{toolchains.headers()}", ROOT / "tests/support/mock_driver.cc"]
    subprocess.run([*toolchains.find_compiler(), *flags, *sources], check=True)
    return str(library)


@pytest.fixture
def on_machine(mock_driver, tmp_path):
    """Runs tests/support/mock_machine.py. The first of `gpus` is the default device.

    For each GPU, `loaded` lists the kinds of image that the driver got, or else the errors.
    """

    def run(driver, gpus, compilers, programs=("cumsum",), nvcc=False):
        if jaxscan_native.cuda.driver_version():
            pytest.skip("JAX would open the real driver before the mock")
        for major in compilers:
            need_nvrtc(major)
        path = os.environ.get("PYTHONPATH", "")
        if nvcc:
            need_cubins()
        else:  # The cubins are all that nvcc adds to a build.
            package = tmp_path / "jaxscan_native"
            package.mkdir()
            for part in Path(jaxscan_native.cuda.__file__).parent.iterdir():
                if part.name != "cubins":
                    (package / part.name).symlink_to(part)
            (package / "__init__.py").touch()
            path = os.pathsep.join([str(tmp_path), path])
        machine = {"library": mock_driver, "driver": driver, "gpus": gpus, "compilers": compilers}
        argument = json.dumps(machine | {"programs": programs})
        return json.loads(
            python("-m", "tests.support.mock_machine", argument, PYTHONPATH=path, timeout=3000)
        )

    return run


@pytest.mark.parametrize(
    ("major", "gpus"),
    [
        (12, [90]),
        (13, [75, 120]),
        pytest.param(12, [75, 86, 120], marks=pytest.mark.slow),
        pytest.param(13, [86, 90], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_build_with_no_nvcc(on_machine, major, gpus):
    """The driver is the oldest of its major version, so it would refuse any PTX."""
    loaded = [[f"sm_{gpu} {major}"] for gpu in gpus]
    assert on_machine(1000 * major, gpus, [major]) == {
        "kernels": 1,
        "loaded": loaded,
        "warnings": [],
    }


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(("major", "gpu"), [(12, 75), (13, 120)])
def test_nvrtc_compiles_every_built_in(on_machine, major, gpu):
    result = on_machine(1000 * major, [gpu], [major], ["every built-in"])
    assert result["kernels"] == len(jaxscan_native.cuda.builtins())
    assert result["loaded"] == [[f"sm_{gpu} {major}"]]


def test_what_was_built_ahead_needs_no_compiler_and_no_lowering(on_machine):
    result = on_machine(13000, [90, 80, 89], [], ["cumsum", "never lowered"], nvcc=True)
    targets = [kinds[0].split()[0] for kinds in result["loaded"]]
    assert (targets, result["warnings"]) == (["sm_90", "sm_80", "sm_80"], [])


def test_gpus_that_the_build_leaves_out(on_machine):
    """They are a T4, a Blackwell and a Jetson."""
    result = on_machine(13000, [75, 120, 87], [13], nvcc=True)
    assert result["loaded"] == [["sm_75 13"], ["sm_120 13"], ["sm_87 13"]]


def test_a_driver_for_cuda_12_gets_nvrtc_12(on_machine):
    """The build and the preferred NVRTC are of CUDA 13. A display card is served too."""
    result = on_machine(12040, [90, 61], [12, 13], ["cumsum", "unrolled", "custom"], nvcc=True)
    assert result == {"kernels": 3, "loaded": [["sm_90 12"], ["sm_61 12"]], "warnings": []}


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(on_machine):
    (kinds,) = on_machine(14000, [150], [12])["loaded"]
    assert [kind.split("_")[0] for kind in kinds] == ["compute"]


def test_an_old_display_card_disables_no_other_gpu(on_machine):
    result = on_machine(13000, [90, 61], [13], ["cumsum", "custom"])
    assert (result["kernels"], result["loaded"][0], result["warnings"]) == (2, ["sm_90 13"], [])
    (error,) = result["loaded"][1]
    assert "no code for an sm_61 GPU" in error


@pytest.mark.parametrize(
    ("driver", "gpu", "compilers", "cause", "extra"),
    [
        (12040, 90, [13], "sm_90 GPU under a driver for CUDA 12.4, and NVRTC 13", "cuda12"),
        (13000, 61, [13], "sm_61 GPU under a driver for CUDA 13.0, and NVRTC 13", "cuda12"),
        (13000, 120, [], "none was found", "cuda13"),
    ],
)
def test_the_fallback_comes_in_time_and_has_a_remedy(
    on_machine, driver, gpu, compilers, cause, extra
):
    result = on_machine(driver, [gpu], compilers, ["cumsum", "gradient", "custom"])
    (warning,) = result["warnings"]
    assert result["kernels"] == 0
    assert cause in warning
    assert f'pip install --upgrade "jax[{extra}]"' in warning


@pytest.mark.parametrize(
    ("target", "gpu", "runs"),
    [
        ((80, False), 86, True),
        ((86, False), 80, False),
        ((90, False), 100, False),
        ((100, False), 103, True),
        ((80, False), 87, False),
        ((90, True), 120, True),
        ((90, True), 89, False),
    ],
)
def test_which_gpus_an_image_runs_on(target, gpu, runs):
    assert jaxscan_native.cuda.runs_on(cuda_toolchain.Target(*target, 12000), gpu) == runs


def test_the_module_needs_no_nvidia_library():
    assert "libcu" not in subprocess.check_output(["ldd", jaxscan_native.cuda.__file__], text=True)
