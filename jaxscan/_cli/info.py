"""Print the versions, the devices, and the back end that each device gets."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
import numpy as np

import jaxscan
from jaxscan._compiler.errors import Unsupported
from jaxscan._runtime.backends import BACKENDS, lookup
from jaxscan._runtime.notes import NO_KERNELS
from jaxscan._runtime.toolchains import Toolchain


def devices() -> dict[str, list[jax.Device]]:
    """Lists this process's devices, by the platform's name in lowering."""
    found: dict[str, list[jax.Device]] = {}
    for name in ("cpu", "cuda", "rocm", "tpu", jax.default_backend()):
        try:
            listed = jax.local_devices(backend=name)
        except RuntimeError:
            continue
        if listed not in found.values():
            found[name] = listed
    return found


def _describe(platform: str, device: jax.Device | None) -> str:
    backend = lookup(platform)
    if backend is None:
        return f"plain JAX: {NO_KERNELS}"
    if cause := missing_kernels(platform, device):
        return f"plain JAX: {cause}"
    with jax.default_device(device):
        return f"native kernels ({backend.toolchain.describe()})"


def _cause(
    platform: str, device: jax.Device | None, probe: Callable[[Toolchain[Any]], object]
) -> str | None:
    try:
        if backend := lookup(platform):
            with jax.default_device(device):
                probe(backend.toolchain)
    except Unsupported as error:
        return str(error)
    return None


def missing_kernels(platform: str, device: jax.Device | None) -> str | None:
    """Says why a device that has a back end cannot run the built-in kernels."""
    return _cause(platform, device, lambda toolchain: toolchain.describe())


def missing_compiler(platform: str, device: jax.Device | None) -> str | None:
    """Says why a device that has a back end cannot run custom combines."""
    return _cause(platform, device, lambda toolchain: toolchain.check_compiler())


def show() -> None:
    print(f"jaxscan {jaxscan.__version__} on {sys.platform} {platform.machine()}")
    print(
        f"Python {platform.python_version()}, JAX {jax.__version__}, "
        f"jaxlib {jaxlib.version.__version__}, NumPy {np.__version__}"
    )
    found = devices()
    for name, listed in found.items():
        for device in listed:
            print(f"{device} ({device.device_kind}): {_describe(name, device)}")
        for cause in dict.fromkeys(filter(None, (missing_compiler(name, x) for x in listed))):
            print(f"On {name}, {cause}")
    for name in BACKENDS.keys() - found.keys():
        print(f"JAX finds no {name} device. One would get {_describe(name, None)}")
