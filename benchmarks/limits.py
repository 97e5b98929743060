"""Checks that speed holds away from the main table: layouts, sizes, memory and compile time."""

from __future__ import annotations

import functools
import math
import statistics
import time

import jax
import jax.numpy as jnp
from tqdm import tqdm

import jaxscan
from benchmarks.report import Table
from benchmarks.rows import Row
from benchmarks.timing import jitted, medians

_ELEMENTS = 2**24
# (length, inner). None takes all the elements; otherwise `outer` makes up the rest. One more than
# a vector, or than half of one, is the worst case for the lanes.
_SPLITS = [
    *((length, 1) for length in (None, 4099, 257, 33, 17, 9, 3, 2)),
    *((None, inner) for inner in (2, 3, 9, 17, 33, 257)),
    *((4096, 4096), (4099, 4095), (2, 2**23), (100, 167_773)),
    *((3, 3), (2, 17), (17, 17), (65, 129)),
]
_WORKS = ("cumsum", "cummax", "cumlogsumexp", "linear_recurrence", "linear_recurrence+vjp")


def cliffs(blocks: int) -> Table:
    shapes = []
    for length, inner in _SPLITS:
        # Round up: the allocator recycles results under 32 MiB, which then skip their page faults.
        length = length or math.ceil(_ELEMENTS / inner)
        shapes.append((math.ceil(_ELEMENTS / (length * inner)), length, inner))
    data = jax.random.uniform(jax.random.key(0), (max(map(math.prod, shapes)),))
    variants = {
        "float32": (jnp.float32, False),
        "reversed": (jnp.float32, True),
        "bfloat16": (jnp.bfloat16, False),
        "both": (jnp.bfloat16, True),
    }
    sides = {
        f"{shape} {name}": jitted(
            functools.partial(jaxscan.cumsum, axis=1, reverse=reverse),
            data[: math.prod(shape)].reshape(shape).astype(dtype),
        )
        for shape in tqdm(shapes, "layouts", leave=False)
        for name, (dtype, reverse) in variants.items()
    }
    times = medians(sides, 2 * blocks, block_seconds=0.02)
    table = Table("Layouts: milliseconds for a cumsum of 2^24 elements along the middle axis")
    for shape in shapes:
        table.add({"shape": str(shape)} | {name: times[f"{shape} {name}"] for name in variants})
    spread = max(times.values()) / min(times.values())
    table.add({"shape": "slowest / fastest", "float32": spread}, {"2.5x": spread <= 2.5})
    return table


def scaling(blocks: int) -> Table:
    table = Table("Ten times the data (cumsum)")
    for small, large, axis in tqdm(
        [
            ((2**24,), (10 * 2**24,), 0),
            ((4096, 4096), (40960, 4096), 0),
            ((4096, 4096), (40960, 4096), 1),
        ],
        "scaling",
        leave=False,
    ):
        rows = {"small": Row("cumsum", small, axis), "large": Row("cumsum", large, axis)}
        times = medians(
            {
                name: jitted(row.ours(), *map(jnp.asarray, row.operands()))
                for name, row in rows.items()
            },
            blocks,
        )
        ratio = times["large"] / times["small"]
        table.add(
            {
                "work": rows["small"].label,
                "ms": times["small"],
                "10x, ms": times["large"],
                "ratio": ratio,
            },
            {"12x": ratio <= 12},
        )
    return table


def small_calls(blocks: int) -> Table:
    table = Table("A jitted call on 4,096 elements")
    rows = [
        Row(work, shape, axis)
        for work in _WORKS
        for shape, axis in (((4096,), 0), ((64, 64), 0), ((64, 64), 1))
    ]
    for row in tqdm(rows, "small calls", leave=False):
        operands = [jnp.asarray(x) for x in row.operands()]
        functions = {"jaxscan": row.ours(), **row.stock()}
        times = medians(
            {name: jitted(f, *operands) for name, f in functions.items()}, 2 * blocks, 0.01
        )
        ours, stock = 1e3 * times.pop("jaxscan"), 1e3 * min(times.values())
        table.add(
            {"work": row.label, "jaxscan us": ours, "stock us": stock}, {"stock": ours <= stock}
        )
    return table


def compilation(blocks: int) -> Table:
    table = Table("Tracing and compiling, and temporaries as a share of one input")
    rows = [
        Row(work, shape, axis)
        for work in _WORKS
        for shape, axis in (((2**12,), 0), ((2**24,), 0), ((8, 4096, 512), 1))
    ]
    for row in tqdm(rows, "compiling", leave=False):
        operands = row.specs
        seconds = []
        for _ in range(blocks):
            jax.clear_caches()
            start = time.perf_counter()
            compiled = jax.jit(row.ours()).lower(*operands).compile()
            seconds.append(time.perf_counter() - start)
        analysis = compiled.memory_analysis()
        assert analysis is not None
        # CPU kernels allocate their own scratch, which XLA does not count.
        scratch = max(entry.scratch_bytes for entry in jaxscan.explain(row.ours(), *operands))
        share = 100 * (analysis.temp_size_in_bytes + scratch) / (4 * math.prod(row.shape))
        median = statistics.median(seconds)
        table.add(
            {"work": row.label, "seconds": median, "temporaries %": share},
            {"0.1 s": median < 0.1, "2%": share < 2},
        )
    return table
