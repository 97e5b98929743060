"""A step's equations with their batch axes, from which its kernels are built."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from jaxscan._compiler.errors import Subject
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import BOOL
from jaxscan._compiler.tensor.batch_axes import NONE, Axes, AxisFactor, BatchAxes
from jaxscan._compiler.tensor.ir import Equation, Variable, variables_of
from jaxscan._compiler.tensor.step import Name


class ArrayType(NamedTuple):
    """The type of one step's array, with each of its axes split into factors."""

    dtype: np.dtype
    axes: tuple[tuple[AxisFactor, ...], ...]
    summed: Axes = NONE  # Each problem has only its share of it, along these batch axes.

    @property
    def factors(self) -> list[AxisFactor]:
        return [factor for factors in self.axes for factor in factors]

    @property
    def batch_axes(self) -> Axes:
        return frozenset(x.batch_axis for x in self.factors) - {None}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of what one problem has of it."""
        return tuple(math.prod(n for n, axis in x if axis is None) for x in self.axes)

    @property
    def words(self) -> int:
        """The number of real scalars in that."""
        return math.prod(self.shape) * dtypes.part_count(self.dtype)


@dataclasses.dataclass(eq=False)
class Analysis:
    """A step's equations, as they hold for one problem.

    Beside the step's own arguments there are two kinds. ("table", i) is a known array, such as one
    that differs between problems. ("first", i) is true for the first problem along the axes in
    `masks[i]`.
    """

    eqns: list[Equation]
    batch_axes: BatchAxes
    arguments: dict[Name, Variable]
    outputs: dict[Name, Variable]
    types: dict[Name, ArrayType]  # It has the arguments and the outputs.
    extents: dict[Hashable, int]  # It has each batch axis but those of a mesh.
    describe: Callable[[Variable], Subject]
    cotangents: set[Variable]
    masks: list[Axes] = dataclasses.field(default_factory=list)

    def copy(self) -> Analysis:
        """Returns an analysis that arguments can be added to."""
        return dataclasses.replace(
            self, arguments=dict(self.arguments), types=dict(self.types), masks=list(self.masks)
        )

    def is_first(self, axes: Axes) -> Name:
        if axes not in self.masks:
            name = ("first", len(self.masks))
            self.types[name] = ArrayType(BOOL, (self.factors_along(axes),))
            self.arguments[name] = Variable((), BOOL)
            self.masks.append(axes)
        return "first", self.masks.index(axes)

    def add_table(self, values: np.ndarray) -> Name:
        """Makes an argument of an array that all the problems have."""
        name = ("table", sum(role == "table" for role, _ in self.arguments))
        self.arguments[name] = Variable(values.shape, values.dtype, values)
        axes = tuple((AxisFactor(n, None),) * (n > 1) for n in values.shape)
        self.types[name] = ArrayType(values.dtype, axes)
        return name

    def factors_along(self, axes: Axes) -> tuple[AxisFactor, ...]:
        return tuple(AxisFactor(n, axis) for axis, n in self.extents.items() if axis in axes)

    @property
    def variables(self) -> Iterable[Variable]:
        return variables_of(self.eqns, *self.arguments.values(), *self.outputs.values())


def type_of(x: Variable, batch_axes: BatchAxes) -> ArrayType:
    return ArrayType(x.dtype, tuple(tuple(batch_axes.factors(x, d)) for d in range(len(x.shape))))
