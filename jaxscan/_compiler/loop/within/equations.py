"""Prepares a step's equations for loop nests: it drops repeated work, and finds what to store."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscan._compiler.rules import RULES
from jaxscan._compiler.tensor.analysis import Analysis
from jaxscan._compiler.tensor.ir import Equation, Variable
from jaxscan._compiler.tensor.step import Name


def without_repeats(analysis: Analysis) -> tuple[list[Equation], dict[Name, Variable]]:
    """Returns the equations and the outputs, with the first of equal equations used for them all.

    A backward step computes much of its forward step twice: to replay it, and for its derivative.
    """
    same: dict[Variable, Variable] = {}
    found: dict[Hashable, Any] = {}
    arguments, eqns = set(analysis.arguments.values()), []

    def first(x: Variable) -> Variable:
        if x not in same and x.known is not None and x not in arguments:
            key = x.shape, x.dtype, np.asarray(x.known, x.dtype).tobytes()
            same[x] = found.setdefault(key, x)
        return same.get(x, x)

    for eqn in analysis.eqns:
        inputs = list(map(first, eqn.inputs))
        if eqn.primitive in ("custom", "stop_gradient"):
            same[eqn.output] = inputs[0]
            continue
        made = [(x.shape, analysis.batch_axes.shape(x), x.dtype) for x in eqn.outputs]
        key = (eqn.primitive, repr(eqn.params), *inputs, *made)
        if key in found:
            same |= zip(eqn.outputs, found[key], strict=True)
        else:
            found[key] = eqn.outputs
            eqns.append(dataclasses.replace(eqn, inputs=inputs))
    return eqns, {name: first(x) for name, x in analysis.outputs.items()}


def used_by_several(eqns: Sequence[Equation], results: Iterable[Variable]) -> set[Variable]:
    """Finds the arrays that more than one nest would compute, if nothing were stored.

    An elementwise equation has no nest of its own. It is part of the one that needs its result.
    """
    nests: dict[Variable, set[Hashable]] = collections.defaultdict(set)
    for i, x in enumerate(results):
        nests[x].add(i)
    for eqn in reversed(eqns):
        users = set().union(*(nests[x] for x in eqn.outputs))
        is_fused = RULES[eqn.primitive].is_elementwise and len(users) == 1
        for x in eqn.inputs:
            nests[x] |= users if is_fused else {eqn.output}
    return {x for x, users in nests.items() if len(users) > 1}


def wanted_lanes(eqns: Sequence[Equation], results: Mapping[Variable, int]) -> dict[Variable, int]:
    """Says along which axis the words of some arrays had better be adjacent.

    Those arrays reach a result, whose layout is fixed, by elementwise work and transpositions.
    """
    wanted = dict(results)
    for eqn in reversed(eqns):
        if (d := wanted.get(eqn.output)) is None:
            continue
        if eqn.primitive == "transpose":
            wanted.setdefault(eqn.inputs[0], eqn.params["permutation"][d])
        elif RULES[eqn.primitive].is_elementwise:
            wanted |= {x: d for x in eqn.inputs if x.shape == eqn.output.shape and x not in wanted}
    return wanted
