"""Describes the generated kernels that evaluate the primitive. Raises Unsupported if none can."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from jaxscan._compiler.associative import adjoint
from jaxscan._compiler.associative.combine import Combine, affected_by, dual
from jaxscan._compiler.associative.program import Group, Name, Program, forward
from jaxscan._compiler.associative.scalars import has_halves, scalarise, suits_loops
from jaxscan._compiler.errors import Unsupported
from jaxscan._primitives.associative import log_space
from jaxscan._primitives.associative.core import AssociativeCall, GroupNames, Operands
from jaxscan._primitives.generated import Job, Pass
from jaxscan._tuning.schedule import hint

_MAX_DERIVATIVE_OPERATIONS = 8_000  # More take over five seconds to compile.


class SuitsLoops(Unsupported):
    """The call could perhaps be unrolled, but loops.py should be tried first."""


def make_job(avals: Sequence[ShapedArray], call: AssociativeCall, names: GroupNames) -> Job:
    """Is like `unroll`, but leaves a large combine to the loops, unless it is given a schedule."""
    refusal = SuitsLoops("the combine is too large to unroll", "Call it outside `jaxscan.fuse`")
    if call.schedule is None and suits_loops(call.combine):
        raise refusal
    operands = Operands.of(names, avals)
    if log_space.needs_chunks(call, operands):
        raise Unsupported("this derivative takes several scans", "Call it outside `jaxscan.fuse`")
    job = unroll(avals, call, names)
    if call.schedule is None and (operands.directions or operands.cotangent):
        operations = sum(len(x.nodes()) for scan in job.passes for x in scan.programs)
        if operations > _MAX_DERIVATIVE_OPERATIONS and not has_halves(call.combine):
            raise refusal
    return job


def unroll(avals: Sequence[ShapedArray], call: AssociativeCall, names: GroupNames) -> Job:
    positions = Operands.of(names, range(len(avals)))
    axis = call.batch + call.combine.axis
    length = avals[positions.point["x", 0]].shape[axis]
    schedule = hint(call.schedule) if positions.directions or positions.cotangent else call.schedule
    combine, operands, derivatives = _dual_scan(call.combine, positions)

    def make_pass(programs: list[Program], combine: Combine, reverse: bool) -> Pass:
        leading, tables = tuple(range(call.batch)), scalarise(combine).tables
        constants = {("table", i): np.expand_dims(x, leading) for i, x in enumerate(tables)}
        return Pass(programs, length, axis, reverse, schedule, constants)

    def forward_pass(wanted: Sequence[Name]) -> Pass:
        programs = forward(combine, frozenset(operands), tuple(wanted))
        return make_pass(programs, combine, call.reverse)

    if positions.cotangent:
        cotangent = positions.cotangent.items()
        operands |= {(f"d_{r}", derivatives[i]): x for (r, i), x in cotangent if i in derivatives}
        programs = adjoint.backward(combine, frozenset(operands), call.results)
        # A forward pass works out whichever states the backward one reads that were not saved.
        read = {port.name for x in programs for port in x.inputs if port.name[0] == "y"}
        saved = {("y", i): x for (_, i), x in positions.saved.items() if not positions.directions}
        passes = [
            forward_pass(sorted(read - saved.keys())),
            make_pass(programs, adjoint.linearised(combine, call.results), not call.reverse),
        ]
        operands |= saved
        results = [(f"d_{role}", i) for role, i in call.results]
    else:
        results = [(role, derivatives.get(i, -1)) for role, i in call.results]
        passes = [forward_pass([name for name in results if name[1] >= 0])]
    varying = frozenset().union(*(x.mat.varying for x in avals))
    return Job(call.title(positions), operands, passes, results, call.batch_shape(avals), varying)


def _dual_scan(combine: Combine, operands: Operands) -> tuple[Combine, Group, dict[int, int]]:
    """Builds the scan of dual numbers that has the derivative along every direction.

    Returns its combine, its point, and the leaf that holds each leaf's derivative, if not 0.
    """
    point, derivatives = dict(operands.point), {i: i for i in range(len(combine.leaves))}
    for direction in operands.directions:
        combine = dual(combine, affected_by(combine, set(map(adjoint.source_of, direction))))
        tangents = {primal: tangent[1] for primal, tangent in combine.primal_tangent_pairs}
        point |= {(name[0], tangents[adjoint.source_of(name)]): x for name, x in direction.items()}
        derivatives = {i: tangents["x", k] for i, k in derivatives.items() if ("x", k) in tangents}
    return combine, point, derivatives
