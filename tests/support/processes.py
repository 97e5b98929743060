"""Runs Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import jax

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, timeout=300, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def join_job(port, rank):
    """Makes this process one of two on this machine, each with two CPU devices."""
    os.environ["XLA_FLAGS"] += " --xla_force_host_platform_device_count=2"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
