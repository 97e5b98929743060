"""Checks that the `custom_vjp` rules of a combine are linear in their cotangents.

JAX transposes a rule that adds a constant without complaint, and drops the constant.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxscan._compiler.associative.combine import Combine
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.rules import RULES
from jaxscan._compiler.rules.base import ALL_OPERANDS
from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.import_jaxpr import flatten
from jaxscan._compiler.tensor.ir import Variable


def _inexact(values: Any) -> list[Any]:
    return [x for x in values if is_inexact(x)]


def _pullback(combine: Combine, groups: list[list[Array]], cotangents: list[Array]) -> list[Array]:
    _, pullback = jax.vjp(lambda *groups: _inexact(combine(*groups)), *groups)
    return _inexact(jax.tree.leaves(pullback(cotangents)))


@memoised
def has_affine_vjp(combine: Combine) -> bool:
    """Whether a term of some input's cotangent may not be proportional to those of the results."""
    cotangents = _inexact(combine.leaves)
    closed = jax.make_jaxpr(_pullback, static_argnums=0)(
        combine, [combine.closure, combine.leaves, combine.leaves], cotangents
    )
    inputs = [Variable.like(aval) for aval in closed.in_avals]
    eqns, results = flatten(closed, inputs)
    linear, zeros = set(inputs[len(inputs) - len(cotangents) :]), set()

    def is_zero(x: Variable) -> bool:
        return x in zeros or x.is_empty or (x.known is not None and not np.any(x.known))

    for eqn in eqns:
        rule = RULES.get(eqn.primitive)
        is_bilinear, terms = rule and rule.is_bilinear, rule and rule.get_linear_operands(eqn)
        operands = eqn.inputs[terms or ALL_OPERANDS]
        if linear.intersection(eqn.inputs):
            has_constant = not all(x in linear or is_zero(x) for x in _inexact(operands))
            if not _inexact(eqn.outputs) or (has_constant and not is_bilinear):
                return True
            linear.update(eqn.outputs)
        elif (terms and all(map(is_zero, operands))) or (
            is_bilinear and any(map(is_zero, operands))
        ):
            zeros.update(eqn.outputs)
    return not all(x in linear or is_zero(x) for x in results)
