"""Names the hardware and the software that figures come from."""

from __future__ import annotations

import importlib.metadata
from typing import Any

from jaxscan_native import cpu

import jaxscan
from jaxscan._cli.info import devices
from jaxscan._runtime.machine import cores, processor


def describe_machine() -> dict[str, Any]:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    return {
        "processor": processor(),
        "cores": cores(),
        "instruction set": cpu.describe(),
        **({"gpu": gpus[0].device_kind} if (gpus := devices().get("cuda")) else {}),
        "jaxscan": jaxscan.__version__,
    } | {name: installed[name] for name in ("jax", "numpy", "torch") if name in installed}
