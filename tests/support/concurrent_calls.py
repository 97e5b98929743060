"""Makes many calls at once, and prints checksums of the results. Arguments: cores, pool threads."""

import os
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

cores, threads = map(int, sys.argv[1:])
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={threads}"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jaxscan_native import cpu  # noqa: E402

import jaxscan  # noqa: E402

SHAPES = [(1, 2**19, 1), (3, 2**16, 3), (1, 1030, 1024), (64, 4096, 1), (2, 600, 200)]
random = np.random.default_rng(0)
inputs = [jax.device_put(random.normal(size=shape).astype(np.float32)) for shape in SHAPES]


@jax.jit
def program(inputs):
    """Independent calls, which XLA runs side by side on the pool that they too draw on."""
    return [
        (
            jaxscan.cumsum(x, 1),
            jaxscan.cumsum(x * 2e-38, 1),  # Every thread must treat subnormals alike.
            jaxscan.cumlogsumexp(x, 1, reverse=True),
            jaxscan.reduce(x, "sum", 1),
            jaxscan.reduce(x, "logsumexp", (0, 2)),
            jax.grad(lambda x: jaxscan.linear_recurrence(x / 2, x, 1, resets=x > 3)[:, -1].sum())(
                x
            ),
        )
        for x in inputs
    ]


def checksum(_):
    return tuple(zlib.crc32(np.asarray(x)) for x in jax.tree.leaves(program(inputs)))


for name in cpu.instruction_sets():
    cpu.use_instruction_set(name)
    # The threads are scheduled by code that all instruction sets share, so one takes the most runs.
    runs = 12 if name == cpu.instruction_sets()[-1] else 2
    with ThreadPoolExecutor(6) as pool:
        checksums = set(pool.map(checksum, range(runs)))
    assert cpu.calls() == runs * 7 * len(SHAPES)
    assert len(checksums) == 1
    print(name, *checksums)
