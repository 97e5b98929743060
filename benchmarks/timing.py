"""How everything is timed."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Side = Callable[[], Any]


def jitted(function: Callable[..., Any], *operands: Any) -> Side:
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(*operands))


def in_new_process(module: str, *arguments: str, cache: str) -> Any:
    """Runs a module on the CPU with that cache of kernels, and returns the JSON that it prints."""
    command = [sys.executable, "-m", module, *arguments]
    environment = os.environ | {"JAXSCAN_CACHE_DIR": cache, "JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output(command, env=environment, timeout=600))


def start_xla() -> None:
    """Any program has to start XLA, so a timed compile leaves that out."""
    jax.jit(jnp.sin).lower(1.0).compile()


def _seconds(side: Side) -> float:
    start = time.perf_counter()
    result = side()
    elapsed = time.perf_counter() - start
    del result  # Freeing it is not timed, for any side.
    return elapsed


def medians(sides: Mapping[str, Side], blocks: int, block_seconds: float = 0.1) -> dict[str, float]:
    """The median milliseconds of each side, over blocks of calls that alternate between sides."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(blocks):
        for name, side in sides.items():
            # The first calls after another side pay for the pages that it freed.
            warm_until = time.perf_counter() + block_seconds / 2
            side()
            while time.perf_counter() < warm_until:
                side()
            end = time.perf_counter() + block_seconds
            samples[name].append(_seconds(side))
            while time.perf_counter() < end:
                samples[name].append(_seconds(side))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}
