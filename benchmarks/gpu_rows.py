"""The workloads that are timed on a GPU. The largest array of each has at least 256 MiB."""

from __future__ import annotations

import functools
from typing import Any

from jax import lax

import jaxscan
from benchmarks.layers import gated_layer
from benchmarks.rows import Function, ReductionRow, Row
from benchmarks.stock import recurrence_by_tree

# Targets, as shares of a copy's bandwidth. For other layouts it is that of `Row`.
_LONG_LINE, _ODD_WIDTH = 0.85, 0.8


def _compose(earlier: Any, later: Any) -> Any:
    """As products and sums, which XLA fuses. With `@`, stock would be much slower."""
    matrix = (later[0][..., None] * earlier[0][:, None]).sum(-2)
    return matrix, (later[0] * earlier[1][:, None]).sum(-1) + later[1]


class CombineRow(Row):
    """A generated kernel: the states of x -> A x + b for 2x2 matrices. The shape is the length."""

    @property
    def operand_shapes(self) -> list[tuple[int, ...]]:
        return [(*self.shape, 2, 2), (*self.shape, 2)]

    @property
    def least_passes(self) -> float:
        return 4 + 2 + 2

    def _states(self, scan: Function) -> Function:
        return lambda a, b: scan(_compose, (a, b))[1]

    def ours(self) -> Function:
        return self._states(jaxscan.associative_scan)

    def stock(self) -> dict[str, Function]:
        return {"associative_scan": self._states(lax.associative_scan)}


class FusedRow(Row):
    """A generated kernel: the gated layer under `fuse`."""

    @property
    def operand_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape, self.shape, self.shape[-1:]]

    @property
    def least_passes(self) -> float:
        return 3

    def ours(self) -> Function:
        return jaxscan.fuse(gated_layer)

    def stock(self) -> dict[str, Function]:
        return {"associative_scan": functools.partial(gated_layer, recurrence=recurrence_by_tree)}


# Those that are expected to be furthest from a copy come first, in case time runs out.
GPU_ROWS = [
    Row("cumsum", (8193, 8193), 0, share_of_copy=_ODD_WIDTH),
    ReductionRow("sum", (2**22, 16), 1),
    Row("cumsum", (2**22, 16), 1),
    Row("cumlogsumexp", (8192, 8192), 1),
    Row("cumsum", (8192, 16384), 1, dtype="bfloat16"),
    CombineRow("2x2 combine", (2**24,), 0, share_of_copy=_LONG_LINE),
    FusedRow("fused gate", (8, 4096, 2048), 1),
    Row("cumsum", (2**26,), 0, share_of_copy=_LONG_LINE),
    Row("linear_recurrence+vjp", (8, 4096, 2048), 1),
    Row("linear_recurrence", (8, 4096, 2048), 1),
    Row("linear_recurrence", (8, 4096, 4096), 1, dtype="bfloat16"),
    Row("cumsum", (8192, 16384), 0, dtype="bfloat16"),
    Row("cumsum", (8193, 8193), 1, share_of_copy=_ODD_WIDTH),
    Row("cumsum", (2**25, 2), 0, share_of_copy=_LONG_LINE),
    *(Row("cumsum", (8192, 8192), axis) for axis in (0, 1)),
    Row("cummax", (8192, 8192), 1),
    Row("linear_recurrence", (16384, 4096), 1),
    Row("linear_recurrence+vjp", (16384, 4096), 1),
    *(ReductionRow(work, (8192, 8192), axis) for work in ("max+indices", "sum") for axis in (0, 1)),
    *(
        ReductionRow(work, (8192, 8192), None, share_of_copy=_LONG_LINE)
        for work in ("max+indices", "sum")
    ),
    ReductionRow("sum", (128, 64, 128, 64), (0, 2)),
]
