"""`associative_scan` with combines of its users' own: speed, gradients and compile time."""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np
from jax import lax
from tqdm import tqdm

import jaxscan
from benchmarks.combines import MODELS
from benchmarks.jobs import JOBS
from benchmarks.report import Table
from benchmarks.rows import Function
from benchmarks.stock import checkpointed_scan, unrolled_scan
from benchmarks.timing import in_new_process, jitted, medians, start_xla

_WARM_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class CustomRow:
    model: str
    sizes: tuple[int, ...]  # The length, and perhaps a width.
    cold_seconds: float = 2
    # jaxlib can deadlock on a large batch of solves, so such a tree is compiled but never run.
    tree_runs: bool = True

    @property
    def label(self) -> str:
        return f"associative_scan: {self.model} {self.sizes}"

    def data(self) -> list[Any]:
        return jax.device_put(list(JOBS[self.model].data(np.random.default_rng(0), *self.sizes)))

    def states(self, scan: Function, *data: Any) -> jax.Array:
        return scan(MODELS[self.model].combine, JOBS[self.model].elements(*data))[1]

    def program(self) -> tuple[Function, list[Any]]:
        return self.ways()["jaxscan"], self.data()

    def ways(self) -> dict[str, Function]:
        """Each takes the data to the states. The plainest loop comes second."""
        loops = JOBS[self.model].loops.items()
        return {
            "jaxscan": functools.partial(self.states, jaxscan.associative_scan),
            **{name: functools.partial(loop, lax.scan) for name, loop in loops},
            **{
                f"{name}, {form}": functools.partial(loop, scan)
                for name, loop in loops
                for form, scan in (("unrolled", unrolled_scan), ("checkpointed", checkpointed_scan))
            },
            "associative_scan": functools.partial(self.states, lax.associative_scan),
        }


ROWS = [
    CustomRow("recurrence with flags", (2**15, 128)),
    CustomRow("packed blocks", (2**14, 64)),
    CustomRow("matrix recurrence", (2**20,)),
    CustomRow("kalman", (2**15, 4), cold_seconds=5, tree_runs=False),
]


def _gradient(way: Function, cotangent: jax.Array, *data: Any) -> Any:
    out, pullback = jax.vjp(way, *data)
    return out, [x for x in pullback(cotangent) if x.dtype != jax.dtypes.float0]


def _check(label: str, ours: Any, theirs: Any) -> None:
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        mine, other = np.asarray(mine, float), np.asarray(other, float)
        np.testing.assert_allclose(other, mine, atol=1e-4 * np.abs(mine).max(), err_msg=label)


def speed(rows: list[CustomRow], blocks: int) -> Table:
    table = Table("Custom combines, from the data to the states; stock is the fastest way in JAX")
    for row in (progress := tqdm(rows, leave=False)):
        progress.set_description(row.label)
        data, ways = row.data(), row.ways()
        if not row.tree_runs:
            del ways["associative_scan"]
        forward = {name: jitted(way, *data) for name, way in ways.items()}
        cotangent = forward["jaxscan"]()
        backward = {
            name: jitted(functools.partial(_gradient, way), cotangent, *data)
            for name, way in ways.items()
        }
        for work, sides in ((row.label, forward), ("  with its gradient", backward)):
            for name, side in sides.items():
                _check(f"{row.label}: {name}", sides["jaxscan"](), side())
            times = medians(sides, blocks)
            ours, plain = times.pop("jaxscan"), next(iter(times.values()))
            form = min(times, key=times.__getitem__)
            table.add(
                {"work": work, "jaxscan ms": ours, "stock ms": times[form], "stock's form": form}
                | {"x stock": times[form] / ours, "plainest loop ms": plain},
                {"stock": ours <= times[form]},
            )
    return table


def compilation(rows: list[CustomRow]) -> Table:
    table = Table("Seconds to trace and compile a custom combine, each in a new process")
    for row in tqdm(rows, "compiling combines", leave=False):
        ways = ("jaxscan", "jaxscan", next(iter(JOBS[row.model].loops)), "associative_scan")
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, loop, tree = (
                in_new_process(__name__, str(ROWS.index(row)), way, cache=cache) for way in ways
            )
        table.add(
            {"work": row.label, "cold": cold[0], "from the disk cache": warm[0]}
            | {"lax.scan": loop[0], "lax.associative_scan": tree[0], "gradient, cold": cold[1]}
            | {"lax.scan's gradient": loop[1], "lax.associative_scan's gradient": tree[1]},
            {"cold": cold[0] < row.cold_seconds, "warm": warm[0] < _WARM_SECONDS},
        )
    return table


def _time_compiling(row: CustomRow, name: str) -> list[float]:
    data, way = row.data(), row.ways()[name]
    start_xla()
    start = time.perf_counter()
    forward = jax.jit(way).lower(*data).compile()
    middle = time.perf_counter()
    jax.jit(functools.partial(_gradient, way)).lower(forward.out_info, *data).compile()
    return [middle - start, time.perf_counter() - middle]


if __name__ == "__main__":
    print(json.dumps(_time_compiling(ROWS[int(sys.argv[1])], sys.argv[2])))
