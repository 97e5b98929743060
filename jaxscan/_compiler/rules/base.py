"""The form of a primitive's rule, and the helpers that rules share."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxscan._compiler.kernel.arrays import Shape
from jaxscan._compiler.kernel.builder import Builder
from jaxscan._compiler.scalar.graph import Graph
from jaxscan._compiler.tensor.batch_axes import BatchAxes, Constraints
from jaxscan._compiler.tensor.ir import Equation, Variable

ALL_OPERANDS = slice(None)


class Category(enum.Enum):
    IDENTITY = (
        enum.auto()
    )  # It returns its operand, and says where that lives or how it is derived.
    ELEMENTWISE = enum.auto()
    MOVEMENT = enum.auto()  # It moves elements to indices that are known at compile time,
    INDEXING = enum.auto()  # or only at run time.
    REDUCTION = enum.auto()
    FACTORISATION = enum.auto()
    OTHER = enum.auto()


def count_elements(eqn: Equation, output_shape: Shape, *input_shapes: Shape) -> int:
    """Counts one operation for each element of the largest array."""
    return max(map(math.prod, (output_shape, *input_shapes)))


def count_no_operations(eqn: Equation, *shapes: Shape) -> int:
    return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrimitiveRule:
    """All that the compiler knows of a primitive.

    `constrain`, `evaluate` and `lower` raise NotImplementedError for an unsupported form of it.
    """

    category: Category
    # It links the axes that the equation carries through, and couples those that it mixes.
    constrain: Callable[[Constraints, Equation], None]
    # It maps a `RuleContext` and NumPy arrays of scalar expressions to one such array, or a list.
    evaluate: Callable[..., Any]
    # It maps a `LoweringContext` and lazy arrays to one such array, or a list.
    lower: Callable[..., Any]
    # It counts scalar operations, from the shapes of one problem's first result and operands.
    count_operations: Callable[..., int] = count_elements
    operation_cost: int = 1  # Each of those takes as long as this many additions.
    # It is linear in these operands, taken together, unless `adds_constant` holds for the equation.
    linear_operands: slice | None = None
    adds_constant: Callable[[Equation], bool] = lambda _: False
    is_bilinear: bool = False  # It is linear in each of its first two operands.
    is_exact: bool = False  # It needs no rounding: its results are exact in its operands' type.
    is_discontinuous: bool = False  # It must see a 16-bit operand rounded, although its type stays.

    @property
    def is_elementwise(self) -> bool:
        return self.category in (Category.IDENTITY, Category.ELEMENTWISE)

    @property
    def only_moves_values(self) -> bool:
        return self.category in (Category.IDENTITY, Category.MOVEMENT)

    def get_linear_operands(self, eqn: Equation) -> slice | None:
        return None if self.adds_constant(eqn) else self.linear_operands


@dataclasses.dataclass
class RuleContext:
    """An equation, as it is evaluated for one batch element."""

    eqn: Equation
    batch_axes: BatchAxes
    graph: Graph

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def shape(self) -> Shape:
        return self.batch_axes.shape(self.eqn.output)

    @property
    def dtype(self) -> np.dtype:
        return self.eqn.output.dtype


@dataclasses.dataclass
class LoweringContext(RuleContext):
    """An equation, as it is lowered to loop nests."""

    rule: PrimitiveRule
    builder: Builder
    lanes: int | None  # Preferred unit-stride axis of the output, or None.

    @property
    def shapes(self) -> list[Shape]:
        return list(map(self.batch_axes.shape, self.eqn.outputs))

    def apply_scalar_rule(self, *arrays: np.ndarray) -> list[np.ndarray]:
        results = self.rule.evaluate(self, *arrays)
        return [np.asarray(x) for x in (results if isinstance(results, list) else [results])]


def map_scalars(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    """Applies a function of scalars, with broadcasting."""
    spread = np.broadcast_arrays(*(np.asarray(x, object) for x in arrays))
    result = np.empty(spread[0].shape, object)
    result.flat[:] = [function(*xs) for xs in zip(*(x.flat for x in spread), strict=True)]
    return result


def other_axes(variable: Variable | np.ndarray, dims: Collection[int]) -> list[int]:
    return [d for d in range(len(variable.shape)) if d not in dims]


def link_alike(constraints: Constraints, eqn: Equation, but: Collection[int] = ()) -> None:
    """Links each axis to the same one of the first result, in every array of its rank."""
    dims = other_axes(eqn.output, but)
    for x in eqn.inputs + eqn.outputs[1:]:
        if len(x.shape) == len(eqn.output.shape):
            constraints.link_axes(x, dims, eqn.output, dims)
