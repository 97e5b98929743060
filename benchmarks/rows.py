"""The workloads, and each library's way of computing them."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

import jaxscan
from benchmarks import floor
from benchmarks.stock import (
    checkpointed_scan,
    cumsum_by_matrix,
    loop,
    recurrence_by_loop,
    recurrence_by_tree,
    unrolled_scan,
    with_vjp,
)
from benchmarks.timing import Side, jitted

Function = Callable[..., Any]

_SHORT_LINE = 64  # Stock also tries a product with a matrix up to this length.


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    shape: tuple[int, ...]
    axis: Any
    share_of_copy: float = 0.9  # The target on a GPU, as a share of a copy's bandwidth.
    dtype: str = "float32"

    @property
    def label(self) -> str:
        return f"{self.work} {self.shape}, {self.axis}" + f", {self.dtype}" * (
            self.dtype != "float32"
        )

    @property
    def operand_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape] * {"linear_recurrence": 2, "linear_recurrence+vjp": 3}.get(self.work, 1)

    @property
    def specs(self) -> list[ShapeDtypeStruct]:
        return [ShapeDtypeStruct(shape, self.dtype) for shape in self.operand_shapes]

    @property
    def kernels(self) -> int:
        return 2 if self.work.endswith("+vjp") else 1

    @property
    def least_passes(self) -> float:
        """Arrays read and written. The backward pass reads a, h and g, and writes da and db."""
        return {"linear_recurrence": 3, "linear_recurrence+vjp": 8}.get(self.work, 2)

    @property
    def least_bytes(self) -> float:
        return self.least_passes * math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def operands(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.random(x.shape, np.float32).astype(x.dtype) for x in self.specs]

    def ours(self) -> Function:
        function = getattr(jaxscan, self.work.removesuffix("+vjp"))
        return self._with_vjp(functools.partial(function, axis=self.axis))

    def program(self) -> tuple[Function, list[Any]]:
        return self.ours(), self.operands()

    def stock(self) -> dict[str, Function]:
        """Every way to write the row in JAX alone, the usual one first."""
        if self.work in _CUMULATIVE:
            builtin, combine = _CUMULATIVE[self.work]
            by_loop = functools.partial(loop, combine, self.axis, start=_IDENTITY[self.work])
            ways: dict[str, Function] = {
                "lax": functools.partial(builtin, axis=self.axis),
                "associative_scan": functools.partial(
                    lax.associative_scan, combine, axis=self.axis
                ),
                "scan": by_loop,
                "unrolled scan": functools.partial(by_loop, scan=unrolled_scan),
            }
            if self.work == "cumsum" and self.shape[self.axis] <= _SHORT_LINE:
                ways["matrix"] = functools.partial(cumsum_by_matrix, axis=self.axis)
            return ways
        functions = {
            "associative_scan": functools.partial(recurrence_by_tree, axis=self.axis),
            "scan": functools.partial(recurrence_by_loop, axis=self.axis),
            "unrolled scan": functools.partial(
                recurrence_by_loop, axis=self.axis, scan=unrolled_scan
            ),
        }
        if self.work.endswith("+vjp"):
            functions["checkpointed scan"] = functools.partial(
                recurrence_by_loop, axis=self.axis, scan=checkpointed_scan
            )
        return {name: self._with_vjp(function) for name, function in functions.items()}

    def floor(self, *operands: Array) -> Any:
        out = floor.move(*operands[:2])
        return (
            out
            if len(operands) < 3
            else (out, floor.move(operands[0], *out, operands[2], results=2))
        )

    def sides(self) -> dict[str, Side]:
        host = self.operands()
        device = [jnp.asarray(x) for x in host]
        sides = {"jaxscan": jitted(self.ours(), *device), "floor": jitted(self.floor, *device)}
        sides |= {
            f"jax:{name}": jitted(function, *device) for name, function in self.stock().items()
        }
        if self.dtype != "float32":  # The other libraries do not share JAX's 16-bit types.
            return sides
        if self.work in _NUMPY:
            sides["numpy"] = lambda: _NUMPY[self.work](host[0], self.axis)
        if self.work in TORCH and importlib.util.find_spec("torch"):
            import torch

            tensor = torch.from_numpy(host[0])
            sides["torch"] = lambda: TORCH[self.work](tensor, self.axis)
        return sides

    def _with_vjp(self, function: Function) -> Function:
        return with_vjp(function) if self.work.endswith("+vjp") else function


class ReductionRow(Row):
    """`work` is "sum" or "max+indices"."""

    @property
    def least_passes(self) -> float:
        steps = np.prod(np.take(self.shape, self.axis) if self.axis is not None else self.shape)
        return 1 + (1 if self.work == "sum" else 2) / steps

    def ours(self) -> Function:
        if self.work == "sum":
            return lambda x: jaxscan.reduce(x, "sum", self.axis)
        return lambda x: jaxscan.reduce(x, "max", self.axis, return_indices=True)

    def stock(self) -> dict[str, Function]:
        if self.work == "sum":
            return {"jnp": lambda x: x.sum(self.axis)}
        return {
            "jnp": lambda x: (x.max(self.axis), x.argmax(self.axis)),
            "take": lambda x: _take_at_argmax(jnp, x, self.axis),
        }

    def floor(self, *operands: Array) -> Any:
        return floor.move(*operands, results=0)


def _take_at_argmax(module: Any, x: Any, axis: int | None) -> Any:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    index = x.argmax(axis, keepdims=True)
    return module.take_along_axis(x, index, axis).squeeze(axis), index.squeeze(axis)


_CUMULATIVE: dict[str, tuple[Function, Function]] = {
    "cumsum": (lax.cumsum, jnp.add),
    "cummax": (lax.cummax, jnp.maximum),
    "cumlogsumexp": (lax.cumlogsumexp, jnp.logaddexp),
}
_IDENTITY = {"cumsum": 0, "cummax": -np.inf, "cumlogsumexp": -np.inf}
_NUMPY: dict[str, Function] = {
    "cumsum": np.add.accumulate,
    "cummax": np.maximum.accumulate,
    "cumlogsumexp": np.logaddexp.accumulate,
    "sum": np.sum,
    "max+indices": functools.partial(_take_at_argmax, np),
}
TORCH: dict[str, Function] = {
    "cumsum": lambda x, axis: x.cumsum(axis),
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cumlogsumexp": lambda x, axis: x.logcumsumexp(axis),
    "sum": lambda x, axis: x.sum(axis),
    "max+indices": lambda x, axis: tuple(x.ravel().max(0) if axis is None else x.max(axis)),
}

CPU_ROWS = [
    Row("cumsum", (2**24,), 0),
    Row("cumsum", (4096, 4096), 1),
    Row("cumsum", (4096, 4096), 0),
    Row("cumsum", (2**20, 16), 1),
    Row("cumsum", (2**23, 2), 0),
    Row("cumsum", (1024, 1024), 1),  # It fits in the cache.
    Row("cumsum", (2**21, 9), 1, dtype="bfloat16"),
    Row("cumsum", (2**19, 33), 1, dtype="bfloat16"),
    Row("cummax", (4096, 4096), 1),
    Row("cumlogsumexp", (4096, 4096), 1),
    *(
        Row(work, shape, axis)
        for work in ("linear_recurrence", "linear_recurrence+vjp")
        for shape, axis in (((4096, 8, 512), 0), ((8, 4096, 512), 1), ((8, 512, 4096), 2))
    ),
    *(
        ReductionRow(work, (4096, 4096), axis)
        for work in ("sum", "max+indices")
        for axis in (0, 1, None)
    ),
]

# The rows whose launches and bytes are counted with no GPU.
CUDA_ROWS = [
    Row("cumsum", (2**26,), 0),
    Row("cumsum", (4096, 4096), 0),
    Row("cumsum", (4096, 4096), 1),
    Row("linear_recurrence", (8, 4096, 1024), 1),
    Row("linear_recurrence+vjp", (8, 4096, 1024), 1),
    ReductionRow("sum", (64, 64, 64, 64), (0, 2)),
    *(ReductionRow("max+indices", (4096, 4096), axis) for axis in (0, 1, None)),
]
