"""Infers a step's batch axes. The result is the IR that both emitters start from."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxscan._compiler.errors import Unsupported, make_operation_count_error
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.passes import rounding
from jaxscan._compiler.passes.defer_sums import Shares
from jaxscan._compiler.rules import evaluation
from jaxscan._compiler.rules.evaluation import count_operations
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.tensor.analysis import Analysis, type_of
from jaxscan._compiler.tensor.batch_axes import (
    NONE,
    Axes,
    BatchAxes,
    Constraints,
    MeshAxis,
    Span,
    whole,
)
from jaxscan._compiler.tensor.import_jaxpr import flatten
from jaxscan._compiler.tensor.ir import Equation, Variable, variables_of
from jaxscan._compiler.tensor.step import Step

_MAX_EQUATIONS = 4_000  # Inferring the batch axes of this many takes about a second.


# An emitter's preference looks at an analysis, and returns a part of a batch axis to couple too.
# It is asked again until it has none, and is told how often it has been asked before.
Preference = Callable[[Analysis, int], Span | None]


@memoised
def analyse(step: Step, prefer: Preference) -> Analysis:
    """Raises Unsupported."""
    inference, attempt = _infer(step)
    for asked in itertools.count():
        if (span := prefer(attempt.analysis, asked)) is None:
            break
        attempt = inference.settle(inference.attempt(_coupling(attempt, [span])))
    given = attempt.analysis
    analysis = given.copy()
    analysis.eqns, outputs = attempt.shares.rewrite(
        [(x, given.types[name].summed) for name, x in given.outputs.items()],
        lambda axes: analysis.arguments[analysis.is_first(axes)],
    )
    analysis.outputs = dict(zip(given.outputs, outputs, strict=True))
    for axes in filter(None, (given.types["initial", i].summed for i in range(step.carries))):
        analysis.is_first(axes)
    return analysis


class _Attempt(NamedTuple):
    constraints: Constraints
    analysis: Analysis
    shares: Shares


@memoised
def _infer_linear_uses(step: Step) -> tuple[_Inference, _Attempt]:
    """Starts with every sum deferred, and couples axes until each share has only linear uses."""
    inference, constraints = _Inference(step), Constraints(is_loop=True)
    for i in range(step.carries):
        carry = inference.arguments["initial", i], inference.outputs["final", i]
        constraints.link(*map(whole, carry))
    evaluation.constrain(constraints, inference.eqns)
    return inference, inference.settle(inference.attempt(constraints), may_reassociate=True)


@memoised
def _infer(step: Step) -> tuple[_Inference, _Attempt]:
    inference, attempt = _infer_linear_uses(step)
    return inference, inference.settle(attempt)


def find_separable_sums(step: Step, min_state_size: int) -> list[Equation]:
    """Finds the sums that couple an axis only because other operations follow them.

    Returns none unless an axis is of a mesh, or together they join `min_state_size` scalars.
    """
    try:
        _, (_, analysis, shares) = _infer_linear_uses(step)
    except Unsupported:
        return []

    def count_joined_scalars(axes: Axes) -> float:
        if any(isinstance(axis, MeshAxis) for axis in axes):
            return math.inf
        words = (x.words for x in analysis.types.values() if axes & x.batch_axes)
        return math.prod(analysis.batch_axes.span(x).size for x in axes) * max(words, default=1)

    sums = [(eqn, shares.find_summed_axes(eqn) & shares.reassociated) for eqn in analysis.eqns]
    joined = NONE.union(*(axes for _, axes in sums))
    is_large = joined and count_joined_scalars(joined) >= min_state_size
    return [eqn for eqn, axes in sums if axes and is_large]


def _coupling(attempt: _Attempt, spans: Iterable[Span]) -> Constraints:
    constraints = copy.copy(attempt.constraints)
    constraints.coupled = [*constraints.coupled, *spans]
    return constraints


class _Inference:
    def __init__(self, step: Step) -> None:
        if (count := count_operations(step.jaxpr)) > _MAX_EQUATIONS:
            raise make_operation_count_error(f"{count:,} or more", _MAX_EQUATIONS)
        self.carries = [("initial", i) for i in range(step.carries)]
        given = [Variable.like(aval) for aval in step.jaxpr.in_avals]
        eqns, made = flatten(step.jaxpr, given)
        cotangents = rounding.find_cotangents(eqns)
        eqns = rounding.round_half_operands(eqns, (), cotangents)
        eqns = rounding.fuse_products(eqns, made, cotangents)
        self.cotangents = rounding.find_cotangents(eqns)
        self.eqns, made = rounding.remove_markers(eqns, made)
        self.arguments = dict(zip(step.arguments, given, strict=True))
        self.outputs = dict(zip(step.outputs, made, strict=True))
        self.variables = variables_of(self.eqns, *given, *made)
        avals = [*step.jaxpr.in_avals, *step.jaxpr.out_avals]
        self.mesh_axes = {
            name: frozenset(map(MeshAxis, aval.mat.varying))
            for name, aval in zip(step.arguments + step.outputs, avals, strict=True)
        }
        words = {"initial": "the carry", "x": "the xs"}
        names = {x: words[role] for (role, _), x in self.arguments.items() if role in words}
        self.describe = functools.partial(evaluation.describe, eqns=self.eqns, names=names)
        evaluation.check_types(self.variables, self.describe)

    def settle(self, attempt: _Attempt, may_reassociate: bool = False) -> _Attempt:
        while coupled := attempt.shares.coupled | (
            NONE if may_reassociate else attempt.shares.reassociated
        ):
            if any(isinstance(axis, MeshAxis) for axis in coupled):
                sums = (x for x in self.eqns if coupled & attempt.shares.find_summed_axes(x))
                origin = next(x.origin for x in sums if x.primitive == "psum_invariant")
                cause = "sums over devices, and the step needs that total before it can continue"
                raise Unsupported(
                    cause, "Return the local terms, and sum them after `scan`", origin
                )
            spans = map(attempt.analysis.batch_axes.span, coupled)
            attempt = self.attempt(_coupling(attempt, spans))
        return attempt

    def attempt(self, constraints: Constraints) -> _Attempt:
        batch_axes = BatchAxes(self.variables, constraints)
        tables = [
            x for x in self.variables if x.known is not None and batch_axes.shape(x) != x.shape
        ]
        arguments = self.arguments | {("table", i): x for i, x in enumerate(tables)}
        types = {name: type_of(x, batch_axes) for name, x in (arguments | self.outputs).items()}
        labels = sorted(NONE.union(*(x.batch_axes for x in types.values())))  # type: ignore[type-var]
        extents = {label: batch_axes.span(label).size for label in labels}
        analysis = Analysis(
            self.eqns,
            batch_axes,
            arguments,
            self.outputs,
            types,
            extents,
            self.describe,
            self.cotangents,
        )
        return _Attempt(constraints, analysis, self.find_shares(analysis))

    def find_shares(self, analysis: Analysis) -> Shares:
        """Fills in each array's `summed`. A carry that gets a share holds one from the start."""
        types, arguments = analysis.types, analysis.arguments
        along = {name: x.batch_axes | self.mesh_axes.get(name, NONE) for name, x in types.items()}
        varies = {x: along[name] for name, x in arguments.items()}
        while True:
            summed = {arguments[name]: types[name].summed for name in self.carries}
            shares = Shares(self.eqns, analysis.batch_axes, varies, summed, self.cotangents)
            for name, x in self.outputs.items():
                over = types[name].summed | shares.summed[x]
                types[name] = types[name]._replace(summed=over)
                # A 16-bit carry is rounded at each step. And an axis that no argument or output has
                # would multiply the problems for nothing.
                is_rounded = name[0] == "final" and x.dtype in dtypes.HALVES
                unused = {x for x in over - analysis.extents.keys() if not isinstance(x, MeshAxis)}
                shares.coupled |= over if is_rounded else (over & along[name]) | unused
                if name[0] == "final" and x not in self.cotangents:
                    shares.reassociated |= shares.summed[x]
            if all(types[name].summed == types["final", name[1]].summed for name in self.carries):
                return shares
            types |= {name: types["final", name[1]] for name in self.carries}
