"""Large states beside stock JAX: combines, and sweeps of the size of a loop's state."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from tqdm import tqdm

import jaxscan
from benchmarks import loops
from benchmarks.large_combines import LargeCombine
from benchmarks.report import Table
from benchmarks.stock import CHUNK
from benchmarks.timing import medians
from benchmarks.workloads import WORKLOADS, Workload

_GAIN, _MAX_GAINING_SIZE = 2, 32  # Larger matrices must only not be slower.
SIZES = (2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 48, 64, 96, 128)
_SWEEP_GAIN = 1 / 1.1


def in_a_loop(combine: Callable[[Any, Any], Any], elements: Any) -> Any:
    first, rest = (
        jax.tree.map(lambda x, part=part: x[part], elements) for part in (0, slice(1, None))
    )
    _, states = lax.scan(lambda state, x: (combine(state, x),) * 2, first, rest)
    return jax.tree.map(lambda x, later: jnp.concatenate([x[None], later]), first, states)


def with_jaxscan(row: LargeCombine) -> Callable[[Any], Any]:
    return functools.partial(jaxscan.associative_scan, jax.vmap(row.combine))


def gradient(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def total(elements: Any) -> Any:
        return sum((x * x.conj()).real.sum() for x in jax.tree.leaves(function(elements)))

    return jax.grad(total)


def has_floats(data: Any) -> bool:
    return all(jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(data))


def combines(rows: list[LargeCombine], blocks: int) -> Table:
    table = Table("Large combines, beside `lax.associative_scan` and a loop of the same combine")
    for row in (progress := tqdm(rows, leave=False)):
        progress.set_description(row.label)
        data = jax.device_put(row.elements())
        functions: dict[str, Callable[[Any], Any]] = {
            "jaxscan": with_jaxscan(row),
            "loop": functools.partial(in_a_loop, row.combine),
            "tree": functools.partial(lax.associative_scan, jax.vmap(row.combine)),
        }
        for has_gradient in (False, True)[: 1 + has_floats(data)]:
            sides = {
                name: loops.compiled(gradient(x) if has_gradient else x, [data])[1]
                for name, x in functions.items()
            }
            # Rounding may decide the signs of a square root. The tree's gradients of symmetric
            # matrices have other skew parts, so they are not compared.
            loops.check(row.label, *(jax.tree.map(abs, sides[x]()) for x in ("jaxscan", "loop")))
            times = medians(sides, blocks)
            gain = min(times["loop"], times["tree"]) / times["jaxscan"]
            is_small = row.size <= _MAX_GAINING_SIZE or not has_floats(data)
            cells = {f"{name} ms": x for name, x in times.items()} | {"gain": gain}
            label = f"{row.label}{', gradient' * has_gradient}"
            table.add({"work": label, **cells}, {"gain": gain >= (_GAIN if is_small else 1)})
    return table


def _sized(model: str, states: int) -> Workload:
    """Larger states take fewer steps, in whole chunks, so that every point takes a similar time."""
    chunks = (2**21 if model == "hmm" else 2**19) // (CHUNK * states**2)
    sizes = {"states": states, "steps": min(CHUNK * chunks, 4096)}
    if model == "hmm":
        return WORKLOADS["hmm"].resized(**sizes)
    return WORKLOADS["kalman, 16 states"].resized(**sizes, observed=max(states // 4, 1))


def sweep(blocks: int) -> Table:
    table = Table("Microseconds for a step, by the number of states")
    for model in ("hmm", "kalman"):
        for states in tqdm(SIZES, model, leave=False):
            workload = _sized(model, states)
            cells: dict[str, Any] = {"work": model, "states": states}
            met = {}
            for suffix in ("", ", gradient"):
                measured, _ = loops.measure(workload, bool(suffix), blocks)
                for side in ("jaxscan", "stock"):
                    cells[side + suffix] = 1e3 * measured[f"{side} ms"] / workload.sizes["steps"]
                met[f"gain{suffix}"] = measured["gain"] >= _SWEEP_GAIN
            table.add(cells, met)
    return table


def save_sweep_plot(path: Path, table: Table, caption: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    titles = {"hmm": "Hidden Markov model, in log space", "kalman": "Kalman filter"}
    for axes, model in zip(figure.subplots(1, 2, sharey=True), titles, strict=True):
        rows = [row for row in table.rows if row["work"] == model]
        for side, colour in (("stock", "C1"), ("jaxscan", "C0")):
            for name, style in ((f"{side}, gradient", "--"), (side, "-")):
                times = [row[name] for row in rows]
                axes.loglog(
                    SIZES, times, f"{colour}.{style}", label=name.replace("stock", "stock JAX")
                )
        powers = [n for n in SIZES if n.bit_count() == 1]
        axes.set_xticks(powers, list(map(str, powers)))
        axes.minorticks_off()
        axes.set(title=titles[model], xlabel="states")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("microseconds for a step (lower is better)")
    figure.axes[0].legend()
    figure.suptitle(caption, fontsize=8)
    figure.savefig(path, dpi=110)
