"""Evaluates a combine for one batch element, as a graph of scalar expressions."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from jaxscan._compiler.associative.combine import Combine, Source, check_length
from jaxscan._compiler.errors import Subject, Unsupported
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.passes.rounding import keep_casts_wide, round_half_operands
from jaxscan._compiler.rules import evaluation
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.graph import Graph, Node
from jaxscan._compiler.scalar.keys import KEY
from jaxscan._compiler.tensor.batch_axes import AxisFactor, BatchAxes, Constraints, whole
from jaxscan._compiler.tensor.import_jaxpr import flatten
from jaxscan._compiler.tensor.ir import Equation, Variable, variables_of

STEP = "step"  # This labels the scanned axis, among the batch axes.
MAX_STATE = 256  # One batch element of a leaf or a state may have this many real scalars.
# In each pair is a number of scalar operations beyond which a combine suits loops, if it has the
# other number of them for each equation. By the first they run faster. By the second they compile
# much sooner, and beat XLA.
_LOOP_THRESHOLDS = ((500, 32), (1_600, 8))
# So does one with the first many operations on a state of the second many scalars, however it is
# written. A scan's kernel has several copies of the combine, and would take ten seconds to compile.
_WIDE_THRESHOLDS = (500, 96)

Key = tuple[Source, int]  # This names one real scalar of a source.


@dataclasses.dataclass(frozen=True)
class FactoredShape:
    """An array's type, with its axes split into batch factors and coupled factors."""

    dtype: np.dtype
    factors: tuple[AxisFactor, ...]  # The outermost comes first. The scanned axis has size 1.

    @property
    def batch_axes(self) -> frozenset[Any]:
        return frozenset(batch_axis for _, batch_axis in self.factors) - {None, STEP}

    @property
    def count(self) -> int:
        """The number of real scalars in one batch element."""
        coupled = math.prod(size for size, batch_axis in self.factors if batch_axis is None)
        return coupled * dtypes.part_count(self.dtype)


@dataclasses.dataclass(frozen=True)
class Scalars:
    """A combine as scalar expressions, whose inputs are named ("earlier", key) and ("later", key).

    A closure is a state that each combine passes on from the later side. So is a known array that
    differs between batch elements, whose source is ("table", i).
    """

    graph: Graph
    shapes: dict[Source, FactoredShape]
    results: dict[Key, Node]
    tables: list[np.ndarray]

    def keys(self, source: Source) -> list[Key]:
        return [(source, i) for i in range(self.shapes[source].count)]

    def input(self, side: str, key: Any) -> Node:
        return self.graph.input((side, key), self.results[key].dtype)


class Analysis(NamedTuple):
    """A combine's equations and their batch axes."""

    eqns: list[Equation]
    variables: Collection[Variable]
    sources: dict[Source, Variable]  # The leaves here are the later ones.
    earlier: list[Variable]
    results: list[Variable]
    batch_axes: BatchAxes
    describe: Callable[[Variable], Subject]

    @property
    def problems(self) -> int:
        """The most batch elements that a leaf has at one step."""
        return max(math.prod(x.shape) // math.prod(self.batch_axes.shape(x)) for x in self.results)


@memoised
def analyse(combine: Combine) -> Analysis:
    """Raises Unsupported."""
    check_length(combine.jaxpr)
    closure = [Variable.like(aval) for aval in combine.closure]
    earlier, later = ([Variable.like(aval) for aval in combine.leaves] for _ in range(2))
    eqns, results = flatten(combine.jaxpr, closure + earlier + later)
    eqns = round_half_operands(eqns, earlier + later, ())
    eqns, results = keep_casts_wide(eqns, closure + earlier + later, results)
    variables = variables_of(eqns, *closure, *earlier, *later, *results)
    names = dict(zip(earlier + later, 2 * combine.names, strict=False))
    describe = functools.partial(evaluation.describe, eqns=eqns, names=names)
    evaluation.check_types(variables, describe)
    for x, aval in zip(closure + later, combine.closure + combine.leaves, strict=True):
        if x.dtype == KEY:  # An operator's arrays cannot be keys, though a loop's can.
            dtypes.held_in(aval.dtype, describe(x))

    sources = {("x", i): x for i, x in enumerate(later)}
    sources |= {("closure", i): x for i, x in enumerate(closure)}
    constraints = Constraints()
    alike = [(sources[a], sources[b]) for a, b in combine.primal_tangent_pairs]
    for a, b in [*alike, *zip(earlier + results, later + later, strict=True)]:
        constraints.link(whole(a), whole(b))
    evaluation.constrain(constraints, eqns)
    batch_axes = BatchAxes(variables, constraints)
    return Analysis(eqns, variables, sources, earlier, results, batch_axes, describe)


@memoised
def suits_loops(combine: Combine) -> bool:
    """Whether its work is on arrays large enough to loop over. Raises Unsupported.

    A loop rounds a 16-bit state at every step, which a combine's must not be.
    """
    analysis = analyse(combine)
    operations = evaluation.estimate_operations(analysis.eqns, analysis.batch_axes)
    state = sum(math.prod(analysis.batch_axes.shape(x)) for x in analysis.results)
    is_wide = operations > _WIDE_THRESHOLDS[0] and state > _WIDE_THRESHOLDS[1]
    has_large_arrays = any(
        operations > max(total, each * len(analysis.eqns)) for total, each in _LOOP_THRESHOLDS
    )
    return (is_wide or has_large_arrays) and not has_halves(combine)


def has_halves(combine: Combine) -> bool:
    return any(x.dtype in dtypes.HALVES for x in combine.leaves)


@memoised
def scalarise(combine: Combine) -> Scalars:
    """Raises Unsupported."""
    eqns, variables, sources, earlier, results, batch_axes, describe = analyse(combine)
    known = [x for x in variables if x.known is not None]
    tables = [x for x in known if batch_axes.shape(x) != x.shape]
    sources = sources | {("table", i): x for i, x in enumerate(tables)}
    shapes = {
        source: _factored_shape(batch_axes, x, combine.axis if source[0] == "x" else None)
        for source, x in sources.items()
    }
    for source, x in sources.items():
        if shapes[source].count > MAX_STATE:
            raise evaluation.make_array_size_error(shapes[source].count, describe(x), MAX_STATE)
    evaluation.check_sizes(variables, batch_axes, describe)

    graph = Graph()
    values = {x: evaluation.constants(graph, x) for x in known if x not in tables}
    for source, x in sources.items():
        values[x] = _inputs(graph, "later", source, shapes[source], batch_axes.shape(x))
    for i, x in enumerate(earlier):
        values[x] = _inputs(graph, "earlier", ("x", i), shapes["x", i], batch_axes.shape(x))
    evaluation.evaluate(eqns, values, batch_axes, graph)

    after = sources | {("x", i): x for i, x in enumerate(results)}
    nodes = {
        (source, i): node
        for source, x in after.items()
        for i, node in enumerate(part for scalar in values[x].flat for part in parts(scalar))
    }
    return Scalars(graph, shapes, nodes, [np.asarray(x.known, x.dtype) for x in tables])


def fits_in_state(combine: Combine) -> bool:
    """Whether it compiles with room for all its leaves and its closure in one state."""
    try:
        return suits_loops(combine) or len(scalarise(combine).results) <= MAX_STATE
    except Unsupported:
        return False


def _factored_shape(batch_axes: BatchAxes, x: Variable, axis: int | None) -> FactoredShape:
    factors = [
        [AxisFactor(1, STEP)] if d == axis else batch_axes.factors(x, d)
        for d in range(len(x.shape))
    ]
    return FactoredShape(x.dtype, tuple(factor for of_axis in factors for factor in of_axis))


def _inputs(
    graph: Graph, side: str, source: Source, factored: FactoredShape, shape: Any
) -> np.ndarray:
    held = dtypes.held_in(factored.dtype)
    nodes = [graph.input((side, (source, i)), held) for i in range(factored.count)]
    return np.array(dtypes.join_parts(nodes, factored.dtype)).reshape(shape)
