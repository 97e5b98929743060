"""The descriptions of a scan and a reduction that every layer shares.

Each maps named operands to named results. The names are those of its C++ operator. All have one
rank and broadcast together; those with a value for each line have extent 1 along the axes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import DTypeLike

from jaxscan._runtime.launch import Options
from jaxscan._tuning.schedule import Request

Shape = tuple[Any, ...]  # Extents may be symbolic.
Names = tuple[Hashable, ...]  # These name mesh axes, starting with the major one.
Arrays = dict[str, Array]
Leaves = list[Array]
# An engine runs any scan or reduction: on kernels, or in plain JAX.
Engine = Callable[[Any, Arrays], Arrays]

LINE_RESULTS = ("final", "final_index")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation(Options):
    """Where and how a built-in operator runs. `Operator` adds what it computes."""

    # The axes ascend and are negative, so that new leading axes leave them alone.
    axes: tuple[int, ...]
    accumulator: np.dtype
    reduces: bool = False  # A reduction has only the operand `x`, and only results for each line.
    results: tuple[tuple[str, np.dtype], ...] = ()
    schedule: Request | None = None
    # With these mesh axes, it is the scan of the shards along them, joined. Then only the first
    # shard's `initial` counts, and `final` is 0 on all but the last.
    shards: Names = ()

    def replace(self, results: Mapping[str, DTypeLike] | None = None, **changes: Any) -> Self:
        if results is not None:
            changes["results"] = tuple((name, np.dtype(dtype)) for name, dtype in results.items())
        return dataclasses.replace(self, **changes)

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        return dict(self.results)

    @property
    def index_type(self) -> np.dtype | None:
        return next((dtype for name, dtype in self.results if name.endswith("index")), None)

    def line_shape(self, shape: Shape) -> Shape:
        return tuple(1 if d in self.axes else n for d, n in enumerate(shape, -len(shape)))

    def steps_shape(self, shape: Shape) -> Shape:
        return tuple(n if d in self.axes else 1 for d, n in enumerate(shape, -len(shape)))

    def result_shape(self, name: str, shape: Shape) -> Shape:
        return self.line_shape(shape) if name in LINE_RESULTS else shape

    def conform(self, results: Arrays, shape: Shape) -> Arrays:
        """Returns the requested results, each with its type and its full shape."""
        return {
            name: jnp.broadcast_to(results[name].astype(dtype), self.result_shape(name, shape))
            for name, dtype in self.results
        }

    def positions(self, shape: Shape, dtype: DTypeLike) -> Array:
        """Returns each step's flat index, shaped to broadcast against `shape`."""
        steps = self.steps_shape(shape)
        return lax.iota(dtype, math.prod(steps)).reshape(steps)

    def total(self, x: Array) -> Array:
        return jnp.sum(x, self.axes, x.dtype, keepdims=True)

    @property
    def axis(self) -> int:
        (axis,) = self.axes
        return axis

    @property
    def reversed(self) -> Self:
        return self.replace(reverse=not self.reverse)

    def take(self, steps: Array, start: int, stop: int) -> Array:
        """Returns the steps from `start` up to `stop` in scan order."""
        if self.reverse:
            start, stop = steps.shape[self.axis] - stop, steps.shape[self.axis] - start
        return lax.slice_in_dim(steps, start, stop, axis=self.axis + steps.ndim)


@dataclasses.dataclass(frozen=True)
class CustomScan:
    """A scan with a user's combine. Its leaves have any ranks, and `axis` counts from the front."""

    combine: Callable[[Leaves, Leaves], Leaves]
    axis: int
    reverse: bool
    roles: tuple[str, ...]  # These results are wanted, of "out" and "final".
    exclusive: bool = False
    schedule: Request | None = None
    names: tuple[str, ...] = ()  # These name the leaves in messages.

    replace = dataclasses.replace

    def along(self, leaf: Array) -> Operation:
        """Describes the axis and direction for one leaf, as for a built-in scan."""
        return Operation(
            axes=(self.axis - leaf.ndim,), accumulator=leaf.dtype, reverse=self.reverse
        )


# It maps a scan, its leaves, its initial state and its resets to the leaves of each role.
CustomEngine = Callable[[CustomScan, Leaves, Leaves | None, Array | None], dict[str, Leaves]]


def common_shape(arrays: Iterable[Array | ShapedArray]) -> Shape:
    return jnp.broadcast_shapes(*(array.shape for array in arrays))
