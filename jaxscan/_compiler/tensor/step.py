"""A loop, and the step that it repeats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.sharding import PartitionSpec

from jaxscan._compiler.tensor import markers

_MIN_CHUNK = 16

# This names an array of a loop, by its role and its place among those of that role. The operands
# are "parameter", "initial", "x" and "saved", and the results "final", "y" and "kept". All but the
# parameters, xs and ys go by the number of their carry.
Name = tuple[str, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """The jaxpr maps the parameters, the carries and the xs to new carries and the ys.

    The step of a backward pass has the forward carries too, which come first, and are *replayed*.
    Those go from step to step in the forward direction, and depend on none of the others, which go
    the other way.
    """

    jaxpr: Jaxpr
    parameters: int
    carries: int
    replayed: int = 0
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Step({self.parameters} parameters, {self.carries} carries)"

    def __call__(self, *arguments: Any) -> list[Array]:
        return list(jaxpr_as_fun(self.jaxpr)(*arguments))

    @classmethod
    def trace(
        cls, function: Callable[..., Any], avals: Iterable[Sequence[Any]], replayed: int = 0
    ) -> Step:
        """`avals` has the types of the parameters, of the carries and of the xs."""
        parameters, carries, xs = avals
        jaxpr = jax.make_jaxpr(function)(*parameters, *carries, *xs)
        return cls(jaxpr, len(parameters), len(carries), replayed)

    def mark_rounded_products(self, merges_equal: bool = True) -> Step:
        """Fixes the rounding of arithmetic that is new to this step: see markers.py."""
        carries = self.split(self.jaxpr.invars)[1]
        marked = markers.mark_rounded_products(self.jaxpr, carries, merges_equal)
        return Step(marked, self.parameters, self.carries, self.replayed)

    def split[T](self, arguments: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Divides a list with an item for each argument into the parameters, carries and xs."""
        items, end = list(arguments), self.parameters + self.carries
        return items[: self.parameters], items[self.parameters : end], items[end:]

    @property
    def arguments(self) -> list[Name]:
        """Names the operand that each of the jaxpr's inputs comes from."""
        groups = self.split(self.jaxpr.in_avals)
        roles = zip(("parameter", "initial", "x"), groups, strict=True)
        return [(role, i) for role, group in roles for i in range(len(group))]

    @property
    def outputs(self) -> list[Name]:
        """Names the result that each of the jaxpr's outputs goes to."""
        ys = range(len(self.jaxpr.out_avals) - self.carries)
        return [("final", i) for i in range(self.carries)] + [("y", i) for i in ys]


@dataclasses.dataclass(frozen=True)
class Loop:
    """A *checkpoint* is the value of a carry before each chunk of steps, stacked on a new axis."""

    step: Step
    length: int
    reverse: bool  # If the step has replayed carries, this is their direction.
    chunk: int
    # The steps lie along these axes of the xs and ys. They are not 0 where vmap came before them.
    x_axes: tuple[int, ...]
    y_axes: tuple[int, ...]
    finals: tuple[int, ...]  # The last values of these carries are results.
    # The checkpoints of these carries are operands. They only save work, and have no derivative.
    saved: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()  # The checkpoints of these carries are results.
    is_backward: bool = False  # The carries that are not replayed go against `reverse`.
    cotangents: tuple[int, ...] = ()  # These xs of a backward loop are the cotangents of ys.
    schedule: Any = None  # This is the user's `Schedule`, if there is one.
    unroll: int = 1  # Only `lax.scan` uses it.
    name: str = "scan"  # The user has called this function.
    # If this is set, it says of a back end whether the program will use the loop's results there.
    is_wanted: Callable[[Any], bool] | None = None

    replace = dataclasses.replace

    @property
    def title(self) -> str:
        return self.name + ", backward" * self.is_backward

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    @property
    def operands(self) -> list[Name]:
        return self.step.arguments + [("saved", i) for i in self.saved]

    @property
    def results(self) -> list[Name]:
        groups = {"final": self.finals, "y": range(len(self.y_axes)), "kept": self.kept}
        return [(role, i) for role, numbers in groups.items() for i in numbers]

    def result_avals(self) -> list[ShapedArray]:
        step = self.step
        carries, ys = step.split(step.jaxpr.in_avals)[1], step.jaxpr.out_avals[step.carries :]
        return [
            *(step.jaxpr.out_avals[i] for i in self.finals),
            *(stacked(y, d, self.length) for y, d in zip(ys, self.y_axes, strict=True)),
            *(stacked(carries[i], 0, self.chunks) for i in self.kept),
        ]


def default_chunk(step: Step, length: int) -> int:
    """Spaces the checkpoints so that they take about half the memory of the xs and ys, or less.

    But a chunk's own carries are held while it is replayed, so beyond the square root of the
    length a longer chunk saves nothing.
    """
    _, carries, xs = step.split(step.jaxpr.in_avals)
    state, moved = (
        sum(x.size * x.dtype.itemsize for x in avals)
        for avals in (carries, [*xs, *step.jaxpr.out_avals[step.carries :]])
    )
    steps = min(2 * state // moved if moved else length, math.isqrt(length))
    return max(1 << max(steps - 1, 0).bit_length(), _MIN_CHUNK)


def stacked(aval: ShapedArray, axis: int, length: int) -> ShapedArray:
    """Returns the type of `length` such arrays, stacked along an axis."""
    shape, spec = list(aval.shape), list(aval.sharding.spec)
    shape.insert(axis, length)
    spec.insert(axis, None)
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=PartitionSpec(*spec)))


def unstacked(aval: ShapedArray, axis: int) -> ShapedArray:
    """Returns the type of one slice along an axis."""
    shape, spec = list(aval.shape), list(aval.sharding.spec)
    del shape[axis], spec[axis]
    return aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=PartitionSpec(*spec)))
