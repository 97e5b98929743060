"""Finds the work that needs no carry, and that many problems of a step would each repeat.

A gate of a linear attention layer is one example: every column of the state needs all of it.
"""

from __future__ import annotations

import math

from jaxscan._compiler.rules import RULES, evaluation
from jaxscan._compiler.tensor.analysis import Analysis
from jaxscan._compiler.tensor.ir import Equation, Variable, needed_for

_MIN_REPETITIONS = 16
_MIN_COST_PER_ELEMENT = 8  # A cheaper value costs more to store and load than to compute again.
_MIN_COST_SHARE = 0.2  # Of a step's cost. Less would not repay another pass over memory.


def find_shared_values(analysis: Analysis) -> list[Equation]:
    """Returns the equations whose results are worth computing for all steps before the loop."""
    batch_axes, problem_count = analysis.batch_axes, math.prod(analysis.extents.values())

    def estimate_cost(eqn: Equation) -> int:
        count = evaluation.estimate_operations([eqn], batch_axes)
        return count * RULES[eqn.primitive].operation_cost

    def is_repeated(x: Variable) -> bool:
        copy_count = math.prod(x.shape) // math.prod(batch_axes.shape(x))
        return copy_count * _MIN_REPETITIONS <= problem_count

    varying = {x for (role, _), x in analysis.arguments.items() if role == "x"}
    pinned = {x for (role, _), x in analysis.arguments.items() if role == "initial"}
    shared: dict[Variable, Equation] = {}
    for eqn in analysis.eqns:
        if not (pinned.isdisjoint(eqn.inputs) and all(map(is_repeated, eqn.inputs + eqn.outputs))):
            pinned.update(eqn.outputs)
        elif not varying.isdisjoint(eqn.inputs):
            varying.update(eqn.outputs)
            shared |= dict.fromkeys(eqn.outputs, eqn)

    def find_source(x: Variable) -> Variable:
        """A broadcast is not stored."""
        while x in shared and shared[x].primitive == "broadcast_in_dim":
            x = shared[x].inputs[0]
        return x

    def estimate_total_cost(results: list[Variable]) -> int:
        live = needed_for(analysis.eqns, results)
        return sum(estimate_cost(eqn) for x, eqn in shared.items() if x in live)

    used = (x for eqn in analysis.eqns if eqn.output not in shared for x in eqn.inputs)
    frontier = [
        x
        for x in dict.fromkeys(map(find_source, used))
        if x in shared
        and estimate_total_cost([x]) >= _MIN_COST_PER_ELEMENT * math.prod(batch_axes.shape(x))
    ]
    step_cost = sum(map(estimate_cost, analysis.eqns))
    is_worthwhile = estimate_total_cost(frontier) >= _MIN_COST_SHARE * step_cost
    return [shared[x] for x in frontier] if is_worthwhile else []
