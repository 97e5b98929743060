"""The main table: each workload beside every peer."""

from __future__ import annotations

import jax
import numpy as np
from tqdm import tqdm

from benchmarks.report import Table
from benchmarks.rows import Row
from benchmarks.timing import Side, medians

_OVER_FLOOR = 1.3


def check_agreement(label: str, sides: dict[str, Side]) -> None:
    """Raises unless every peer computes what jaxscan does. The floor only moves the bytes."""
    ours = jax.tree.leaves(sides["jaxscan"]())
    for name in sides.keys() - {"jaxscan", "floor"}:
        for mine, theirs in zip(ours, jax.tree.leaves(sides[name]()), strict=True):
            # The peers that add in a plain loop drift this far: over 2^24 steps in float32, and
            # over 33 in bfloat16.
            tolerance = 5e-2 if mine.dtype == "bfloat16" else 2e-3
            np.testing.assert_allclose(
                np.asarray(theirs, float),
                np.asarray(mine, float),
                rtol=tolerance,
                err_msg=f"{label}: {name}",
            )


def on_cpu(rows: list[Row], blocks: int) -> Table:
    table = Table("Scans and reductions; stock is the fastest way in JAX")
    for row in (progress := tqdm(rows, leave=False)):
        progress.set_description(row.label)
        sides = row.sides()
        check_agreement(row.label, sides)
        times = medians(sides, blocks)
        ours, floor = times["jaxscan"], times["floor"]
        stock, form = min((time, name) for name, time in times.items() if name.startswith("jax:"))
        table.add(
            {"work": row.label, "jaxscan ms": ours, "floor ms": floor, "stock ms": stock}
            | {f"{name} ms": times[name] for name in ("numpy", "torch") if name in times}
            | {"stock's form": form.removeprefix("jax:")}
            | {"x stock": stock / ours, "x floor": ours / floor},
            {"stock": ours <= stock, "floor": ours <= _OVER_FLOOR * floor},
        )
    return table
