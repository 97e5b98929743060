"""What can be known of the CUDA kernels' speed with no GPU: launches and bytes moved."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from tqdm import tqdm

from benchmarks import h100
from benchmarks.report import Table
from benchmarks.rows import Row
from jaxscan._cli.info import missing_kernels
from jaxscan._runtime import backends
from tools import emulator


def without_gpu(rows: list[Row]) -> Table:
    table = Table("CUDA with no GPU: jaxscan counted in the emulator, stock by XLA for an H100")
    backend = emulator.backend()
    for row in (progress := tqdm(rows, leave=False)):
        progress.set_description(row.label)
        # Counts do not depend on the data.
        operands = [jnp.zeros_like(x) for x in row.specs]
        emulator.module().configure(counts_traffic=True)
        with backends.substitute("cpu", backend):
            jax.block_until_ready(jax.jit(row.ours())(*operands))
        counted = emulator.module().traffic()
        least = row.least_bytes
        ratio, scratch = counted["arrays"] / least, 100 * counted["scratch"] / least
        kernels = counted["launches"]
        cells = {"bytes / least": ratio, "scratch %": scratch, "memsets": counted["memsets"]}
        if h100.available():
            if not missing_kernels("cuda", None):
                kernels = max(kernels, len(h100.launches(h100.compiled(row.ours(), *operands))))
            stock = h100.compiled(next(iter(row.stock().values())), *operands)
            cells["stock kernels"] = len(h100.launches(stock))
            cells["stock bytes / least"] = h100.bytes_accessed(stock) / least
        # A chained recurrence, which has a memset, takes one more launch for its flagged lines.
        expected = row.kernels + ("recurrence" in row.work) * counted["memsets"]
        table.add(
            {"work": row.label, "kernels": kernels} | cells,
            {"kernels": kernels == expected, "1.03": ratio <= 1.03, "10%": scratch < 10},
        )
    if not h100.available():
        table.title += f" (needs `pip install jax-cuda13-{{plugin,pjrt}}=={jax.__version__}`)"
    return table
