"""The layers of `jaxscan.nn`, beside the same recurrence on `jaxscan.scan` and in stock JAX."""

from __future__ import annotations

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import tqdm

import jaxscan
from benchmarks import loops
from benchmarks.report import Table
from benchmarks.rows import Function
from benchmarks.timing import medians
from benchmarks.workloads import WORKLOADS, Workload, gradient

_MARGIN = 1.1


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    name: str
    workload: Workload
    dtype: Any = jnp.float32

    def data(self) -> list[Array]:
        arrays = self.workload.data()[: 4 if self.name == "linear_attention" else None]
        return [jnp.asarray(x, self.dtype if x.ndim > 2 else None) for x in arrays]

    def layer(self, module: ModuleType, *arrays: Array) -> Array:
        if self.name == "selective_scan":
            rates, u, delta, b, c = arrays
            return module.nn.selective_scan(u, delta, rates, b, c)[0]
        return getattr(module.nn, self.name)(*arrays, scale=1)[0]

    def widened(self, function: Function, *arrays: Array) -> Array:
        return function(*(x.astype(jnp.float32) for x in arrays)).astype(self.dtype)


_MAMBA, _DELTA = WORKLOADS["mamba"], WORKLOADS["gated delta"]
_LARGE = _DELTA.resized(steps=1024, heads=4, width=128)
ROWS = [
    Row("selective_scan", "selective_scan", _MAMBA),
    Row("selective_scan, bfloat16", "selective_scan", _MAMBA, jnp.bfloat16),
    Row("linear_attention", "linear_attention", _DELTA),
    Row("gated_delta_rule", "gated_delta_rule", _DELTA),
    Row("gated_delta_rule, bfloat16", "gated_delta_rule", _DELTA, jnp.bfloat16),
    Row("gated_delta_rule, 128x128", "gated_delta_rule", _LARGE),
]


def _functions(row: Row) -> dict[str, Function]:
    """The first two are jaxscan's."""
    written = {"jaxscan.scan": row.workload.on(jaxscan.scan)}
    for form, workload in ({"loop": row.workload} | row.workload.rewrites()).items():
        written |= {f"{form}, {name}": workload.on(x) for name, x in loops.STOCK_SCANS.items()}
    return {
        "layer": functools.partial(row.layer, jaxscan),
        **{name: functools.partial(row.widened, x) for name, x in written.items()},
        "jaxscan.reference": functools.partial(row.layer, jaxscan.reference),
    }


def speed(rows: list[Row], blocks: int) -> Table:
    table = Table("Layers; stock is the fastest loop or chunked form in JAX alone")
    for row in tqdm(rows, "layers", leave=False):
        data, functions = row.data(), _functions(row)
        if row.workload.sizes["steps"] < 2048:  # It has too few chunks to checkpoint.
            del functions["chunked, checkpointed scan"]
        for has_gradient in (False, True):
            programs, sides = {}, {}
            for name, function in functions.items():
                job = gradient(function, tuple(data)) if has_gradient else function
                programs[name], sides[name] = loops.compiled(job, data)
                loops.check(f"{row.label}: {name}", sides["layer"](), sides[name]())
            times = medians(sides, blocks)
            ours, by_hand, *stock = times
            best = min(stock, key=times.__getitem__)
            looped = min(times[name] for name in stock if name.startswith("loop"))
            cells = {"layer ms": times[ours], "jaxscan.scan ms": times[by_hand]}
            cells |= {"stock ms": times[best], "gain": times[best] / times[ours]}
            cells["gain over a loop"] = looped / times[ours]
            is_ahead = cells["gain over a loop"] >= row.workload.gains[has_gradient]
            met = {"speed": is_ahead or times[ours] <= _MARGIN * times[by_hand]}
            if has_gradient:
                output = jax.eval_shape(functions[ours], *data)
                cells["temporary MiB"], met["memory"] = loops.temporaries(programs[ours], output)
            table.add(
                {"work": f"{row.label}{', gradient' * has_gradient}", **cells, "form": best}, met
            )
    return table
