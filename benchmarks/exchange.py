"""What a scan along a sharded axis sends between devices, read from the compiled program."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import jaxscan
from benchmarks import h100
from benchmarks.report import Table
from benchmarks.stock import recurrence_by_tree

LINES = 256
_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-\w+)(?:-done)?\("
)


class Transfer(NamedTuple):
    """An array that a collective leaves on each device."""

    elements: int
    bytes: int


def collectives(program: Any) -> list[list[Transfer]]:
    found = []
    for types in _COLLECTIVE.findall(program.as_text()):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
        counts = [math.prod(map(int, filter(None, shape.split(",")))) for _, shape in arrays]
        sizes = [int(bits or 8) // 8 for bits, _ in arrays]
        found.append([Transfer(n, n * size) for n, size in zip(counts, sizes, strict=True)])
    return found


# Ours, and stock's.
_WORK: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "cumsum": (lambda a, _: jaxscan.cumsum(a, 0), lambda a, _: jnp.cumsum(a, 0)),
    "linear_recurrence": (
        lambda a, b: jaxscan.linear_recurrence(a, b, 0),
        lambda a, b: recurrence_by_tree(a, b, 0),
    ),
}


def _sent(function: Callable[..., Any], length: int, count: int, kind: AxisType) -> tuple[int, int]:
    mesh = Mesh(h100.devices(count), ("time",), axis_types=(kind,))
    sharding = NamedSharding(mesh, PartitionSpec("time"))
    x = jax.ShapeDtypeStruct((length, LINES), jnp.float32, sharding=sharding)
    found = collectives(jax.jit(function, out_shardings=sharding).lower(x, x).compile())
    return len(found), sum(transfer.bytes for group in found for transfer in group)


def between_devices() -> Table:
    table = Table(f"What each H100 receives, for {LINES} float32 lines along a sharded axis")
    cases = [
        (work, n, count) for work in _WORK for count in (2, 4, 8) for n in (2**12, 2**16, 2**20)
    ]
    for work, length, count in tqdm(cases if h100.available() else [], leave=False):
        ours, stock = _WORK[work]
        calls, sent = _sent(ours, length, count, AxisType.Explicit)
        stock_calls, stock_sent = _sent(stock, length, count, AxisType.Auto)
        cells = {"work": work, "devices": count, "length": length, "collectives": calls}
        table.add(
            cells | {"bytes": sent, "stock collectives": stock_calls, "stock bytes": stock_sent}
        )
    return table
