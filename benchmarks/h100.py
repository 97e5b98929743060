"""Compiles programs for an H100 through XLA's GPU pipeline, with no GPU.

It needs JAX's CUDA plugin and PJRT packages, and none of NVIDIA's libraries.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

# From the H100 SXM's datasheet and compute capability 9.0, under XLA's names.
_DEVICE = {
    "cuda_compute_capability": "{major: 9}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 << 10,
    "registers_per_core_limit": 64 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    # Unless it is told of a recent CUDA, XLA records no custom call in a graph.
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
_LAUNCHES = re.compile(r" = .*? (?:fusion|custom-call|copy|sort)\(")


def available() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def prepare() -> None:
    """Call this before JAX starts. With no driver, the plugin loads only if JAX keeps off CUDA."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))


@functools.cache
def devices(count: int) -> list[Any]:
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    config = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{{fields}}}'
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


def lowered(function: Callable[..., Any], *operands: Any, donate: int | tuple[()] = ()) -> Any:
    """For one device. `operands` need only shapes and types."""
    sharding = NamedSharding(Mesh(devices(1), ("one",)), PartitionSpec())
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in operands]
    return jax.jit(function, donate_argnums=donate).lower(*specs)


def compiled(function: Callable[..., Any], *operands: Any) -> Any:
    return lowered(function, *operands).compile()


def launches(program: Any) -> list[str]:
    """The instructions of a program with no control flow that launch a kernel."""
    entry = program.as_text().split("\nENTRY ")[1].split("\n}")[0]
    return [line for line in entry.splitlines() if _LAUNCHES.search(line)]


def bytes_accessed(program: Any) -> float:
    """By XLA's cost model. `program.cost_analysis()` has no answer without a device."""
    (module,) = program.runtime_executable().hlo_modules()
    return _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["bytes accessed"]
