"""Names the hardware, as far as a tuning or a measurement depends on it."""

from __future__ import annotations

import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax


def cores() -> int:
    """Counts the cores that this process may use. XLA's pool has a thread for each."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def processor() -> str:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "Apple"
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", text, re.MULTILINE)
    return model[1] if model else platform.processor() or platform.machine()


def gpu() -> str:
    try:
        return jax.local_devices(backend="cuda")[0].device_kind
    except RuntimeError:
        return "no GPU"
