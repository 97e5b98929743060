"""Packs jaxscan, built, with its tests and benchmarks and the small packages that they need.

The machine that unpacks it needs this version of Python, JAX with its CUDA plugin, and pytest.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_NAME = "gpu-bundle"
_MAX_BYTES = 56 << 20  # This leaves room for the checkout in an upload of 64 MiB.
# A rehearsal builds the emulator, from cmake and csrc and with nanobind.
_SOURCES = ("benchmarks", "cmake", "csrc", "docs", "examples", "tests", "tools")
_PACKAGES = (
    *("cuda-pathfinder", "tqdm", "nanobind", "flatbuffers", "hypothesis", "sortedcontainers"),
    *("pytest-timeout", "pytest-xdist", "execnet"),
)


def copy_sources(folder: Path) -> None:
    for name in _SOURCES:
        ignore = shutil.ignore_patterns("__pycache__", "results")
        shutil.copytree(ROOT / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "CHANGELOG.md"):
        shutil.copy(ROOT / name, folder)


def make(archive: Path) -> None:
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    print(f"Building jaxscan for {python}. The first time, this takes several minutes.", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, _NAME)
        # The build folder is kept, so that a second bundle rebuilds only what has changed.
        build = ROOT / "build" / f"{_NAME}-{sys.implementation.cache_tag}"
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        install += ["--target", str(folder)]
        subprocess.run([*install, *_PACKAGES], check=True)
        subprocess.run([*install, f"--config-settings=build-dir={build}", str(ROOT)], check=True)
        if not (folder / "jaxscan_native" / "cubins").exists():
            print("There was no nvcc, so NVRTC will spend the GPU's time on the built-in kernels.")
        copy_sources(folder)
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(folder, _NAME)
    size = archive.stat().st_size
    if size > _MAX_BYTES:
        raise SystemExit(f"{archive} has {size >> 20} MiB. Name fewer architectures in CUDAARCHS.")
    print(
        f"{archive} has {size / 2**20:.1f} MiB. On the GPU machine, with {python}, run:\n"
        f"  tar xzf {archive.name} && cd {_NAME} && python -m tools.gpu run --output FOLDER"
    )
