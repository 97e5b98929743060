"""What tests need beyond the package. Where CI requires CUDA, no test of CUDA may be skipped."""

import os

import jaxlib.version
import pytest

from benchmarks import h100
from tests.support.internals import cuda_toolchain, nvrtc


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("JAXSCAN_CUDA") == "ON" else pytest.skip)(f"needs {what}")


def need_cubins():
    need(cuda_toolchain.cubins(), "a build with nvcc")


def need_nvrtc(major=None):
    majors = {compiler.version // 1000 for compiler in nvrtc.installed()}
    need(major in majors if major else majors, f"NVRTC {major or ''}")


def need_plugin():
    if os.environ.get("JAXSCAN_TEST_PLUGIN") == "OFF":
        pytest.skip("JAXSCAN_TEST_PLUGIN=OFF: this release of JAX has no CUDA plugin yet")
    need_nvrtc()
    need(h100.available(), "JAX's CUDA plugin")


def need_empty_shards():
    if jaxlib.version.__version__ == "0.11.2":
        pytest.skip("jaxlib 0.11.2 crashes on a shard_map of an empty array, even of the identity")
