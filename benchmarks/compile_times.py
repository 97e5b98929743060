"""The time to trace and compile loops and large combines, each in a new process."""

from __future__ import annotations

import dataclasses
import json
import sys
import tempfile
import time

import jax
from tqdm import tqdm

import jaxscan
from benchmarks import large, large_combines
from benchmarks.large_combines import LargeCombine
from benchmarks.report import Table
from benchmarks.timing import in_new_process, start_xla
from benchmarks.workloads import WORKLOADS, Workload, gradient

Row = Workload | LargeCombine


def _resized(name: str, label: str, **sizes: int) -> Workload:
    return dataclasses.replace(WORKLOADS[name].resized(steps=256, **sizes), label=label)


ROWS: list[Row] = [
    *WORKLOADS.values(),
    *(_resized("gated delta", f"gated delta, {n}x{n}", width=n) for n in (128, 256)),
    _resized("hmm", "hmm, 128 states", states=128),
    _resized("kalman, 16 states", "kalman, 64 states", states=64, observed=16),
    *large_combines.ROWS,
]
_COLD_SECONDS, _GRADIENT_SECONDS, _WARM_SECONDS = 3, 6, 0.3


def measure(rows: list[Row]) -> Table:
    table = Table("Seconds to trace and compile, each in a new process")
    for row in tqdm(rows, "compiling loops", leave=False):
        seconds = []
        is_differentiable = isinstance(row, Workload) or large.has_floats(row.elements())
        for mode in ("forward", "gradient")[: 1 + is_differentiable]:
            with tempfile.TemporaryDirectory() as cache:
                seconds += [
                    in_new_process(__name__, row.label, mode, cache=cache) for _ in range(2)
                ]
        names = ("cold", "from the disk cache", "gradient, cold", "gradient, from the cache")
        limits = (_COLD_SECONDS, _WARM_SECONDS, _GRADIENT_SECONDS, _WARM_SECONDS)
        met = {name: x <= limit for name, x, limit in zip(names, seconds, limits, strict=False)}
        table.add({"work": row.label, **dict(zip(names, seconds, strict=False))}, met)
    return table


def _time_compiling(label: str, mode: str) -> float:
    (row,) = (x for x in ROWS if x.label == label)
    if isinstance(row, Workload):
        data, function = jax.device_put(row.data()), row.on(jaxscan.scan)
        function = gradient(function, data) if mode == "gradient" else function
    else:
        data, function = [jax.device_put(row.elements())], large.with_jaxscan(row)
        function = large.gradient(function) if mode == "gradient" else function
    start_xla()
    start = time.perf_counter()
    jax.jit(function).lower(*data).compile()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(json.dumps(_time_compiling(*sys.argv[1:])))
