"""Evaluates a step for one problem, as a graph of scalar expressions."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from jaxscan._compiler.errors import make_operation_count_error
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.passes.infer_batch_axes import analyse
from jaxscan._compiler.rules import evaluation
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.fma import contract, lone_products
from jaxscan._compiler.scalar.graph import Graph, Node, ancestry
from jaxscan._compiler.tensor.analysis import Analysis
from jaxscan._compiler.tensor.batch_axes import NONE, Span
from jaxscan._compiler.tensor.step import Name, Step

MAX_OPERATIONS = 6_000  # A step this long takes about three seconds to compile.
# These limit the scalars of an array when an axis is coupled by choice: see `_worth_coupling`.
_MAX_SINGLE_AXIS, _MAX_SEVERAL_AXES = 256, 64
_ENOUGH_PROBLEMS = 16


@dataclasses.dataclass
class ScalarStep:
    """The graph's inputs are named (name, i), for the i-th real scalar of an argument."""

    analysis: Analysis
    graph: Graph
    outputs: dict[Name, list[Node]]

    def inputs(self, name: Name) -> list[Node]:
        given = self.analysis.types[name]
        return [
            self.graph.input((name, i), dtypes.held_in(given.dtype)) for i in range(given.words)
        ]


def analyse_for_unrolling(step: Step) -> Analysis:
    return analyse(step, _worth_coupling)


@memoised
def estimate_operations(step: Step) -> tuple[int, int]:
    """Counts what one problem's step would unroll to, and the problems. Raises Unsupported."""
    analysis = analyse_for_unrolling(step)
    count = sum(x.words for (role, _), x in analysis.types.items() if role in ("final", "y"))
    count += evaluation.estimate_operations(analysis.eqns, analysis.batch_axes)
    return count, math.prod(analysis.extents.values())


@memoised
def scalarise(step: Step) -> ScalarStep:
    """Raises Unsupported."""
    if (count := estimate_operations(step)[0]) > MAX_OPERATIONS:
        raise make_operation_count_error(f"about {count:,}", MAX_OPERATIONS)
    analysis = analyse_for_unrolling(step)
    evaluation.check_sizes(analysis.variables, analysis.batch_axes, analysis.describe)
    scalars = ScalarStep(analysis, Graph(10 * MAX_OPERATIONS, has_fused_operations=True), {})
    values = {}
    for name, x in analysis.arguments.items():
        joined = dtypes.join_parts(scalars.inputs(name), x.dtype)
        values[x] = np.array(joined).reshape(analysis.batch_axes.shape(x))
    known = [x for x in analysis.variables if x.known is not None and x not in values]
    values |= {x: evaluation.constants(scalars.graph, x) for x in known}
    cotangent_indices: set[int] = set()
    for eqn in analysis.eqns:
        first_index = len(scalars.graph.nodes)
        evaluation.evaluate([eqn], values, analysis.batch_axes, scalars.graph)
        if eqn.output in analysis.cotangents:
            cotangent_indices.update(range(first_index, len(scalars.graph.nodes)))
    for name, x in analysis.outputs.items():
        scalars.outputs[name] = [part for scalar in values[x].flat for part in parts(scalar)]
    roots = [x for group in scalars.outputs.values() for x in group]
    nodes = ancestry(roots)
    # No other kernel computes a cotangent, so its sums may absorb any product that remains.
    products = lone_products(nodes, roots).items()
    copies = contract(
        nodes, {x: product for x, product in products if x.index in cotangent_indices}
    )
    scalars.outputs = {name: [copies[x] for x in group] for name, group in scalars.outputs.items()}
    return scalars


def _worth_coupling(analysis: Analysis, _: int) -> Span | None:
    """Picks the shortest axis that the ys are summed over, if one problem had better take it all.

    Adding shares up at every step costs more than a sum within a problem, as in Mamba's `h @ c`.
    But the state must stay small, and enough problems must remain to fill the lanes.
    """
    ys = [x for (role, _), x in analysis.types.items() if role == "y"]
    for axis, extent in sorted(analysis.extents.items(), key=lambda item: item[1]):
        domains = [x.batch_axes | x.summed for x in ys if axis in x.summed]
        if not domains:
            continue
        others = math.prod(n for n, _ in analysis.factors_along(NONE.union(*domains) - {axis}))
        words = max(x.words for x in analysis.types.values() if axis in x.batch_axes)
        limit = _MAX_SINGLE_AXIS if words <= 2 else _MAX_SEVERAL_AXES
        if words * extent <= limit and others >= min(extent, _ENOUGH_PROBLEMS):
            return analysis.batch_axes.span(axis)
    return None
