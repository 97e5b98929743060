"""Lets a step sum over batch axes, by deferring those sums until after the step.

In `y = h.sum()` over 8,192 neurons, each neuron can still be a problem of its own, which computes
only its *share* of y. The shares are added up as the result is stored.

Shares of a cotangent may also pass through any linear operation, since that of a sum is the sum of
that of its shares. The backward pass relies on this: the cotangent of an operand that many problems
read is such a sum. That reassociates the arithmetic, which is not allowed for the user's own sums.

If a step uses a sum in any other way, as softmax does, its axis has to be coupled.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from jaxscan._compiler.rules import RULES
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.tensor.batch_axes import NONE, Axes, BatchAxes, MeshAxis
from jaxscan._compiler.tensor.ir import Equation, Variable


def _keeps_sum_as_written(eqn: Equation, matrix_products: Collection[Variable]) -> bool:
    """`add_any` joins the terms of a product's tangent. A sum over a mesh follows the kernel."""
    if eqn.primitive == "add_any":
        return all(x in matrix_products for x in eqn.inputs)
    is_move = RULES[eqn.primitive].only_moves_values and len(eqn.inputs) == 1
    return is_move or eqn.primitive == "psum_invariant"


class Shares:
    """Finds the axes that each array is a share along, and those that have to be coupled."""

    def __init__(
        self,
        eqns: Sequence[Equation],
        batch_axes: BatchAxes,
        varies: Mapping[Variable, Axes],
        summed: Mapping[Variable, Axes],
        cotangents: Collection[Variable],
    ) -> None:
        """The two mappings have the axes that each argument varies along, and is a share along."""
        self._eqns, self._batch_axes = eqns, batch_axes
        self.summed = collections.defaultdict(frozenset, summed)
        self.coupled: set[Hashable] = set()
        # Along these axes, an operation on shares would reassociate a sum that is no cotangent.
        self.reassociated: set[Hashable] = set()
        varying = dict(varies)
        matrix_products = {x.output for x in eqns if x.primitive == "dot_general"}
        for eqn in eqns:
            along = NONE.union(*(varying.get(x, NONE) for x in eqn.inputs))
            over = NONE.union(*(self.summed[x] for x in eqn.inputs))
            new = self.find_summed_axes(eqn)
            if over:
                self.coupled |= (over & (along | new)) | self._needed_whole(eqn)
            if over and not _keeps_sum_as_written(eqn, matrix_products):
                self.reassociated.update(
                    *(self.summed[x] for x in eqn.inputs if x not in cotangents)
                )
            for x in eqn.outputs:
                varying[x], self.summed[x] = along - new, over | new

    def find_summed_axes(self, eqn: Equation) -> Axes:
        if eqn.primitive == "psum_invariant":
            return frozenset(map(MeshAxis, eqn.params["axes"]))
        if eqn.primitive == "reduce_sum":
            dims = eqn.params["axes"]
        else:
            dims = eqn.params["dimension_numbers"][0][0] if eqn.primitive == "dot_general" else ()
        factors = (x for d in dims for x in self._batch_axes.factors(eqn.inputs[0], d))
        return frozenset(x.batch_axis for x in factors) - {None}

    def _needed_whole(self, eqn: Equation) -> Axes:
        """Returns the axes along which an equation is not linear in its operands' shares."""
        given = [self.summed[x] for x in eqn.inputs]
        rule = RULES[eqn.primitive]
        if rule.is_bilinear:
            return given[0] & given[1]
        if (terms := rule.get_linear_operands(eqn)) and dtypes.is_inexact(eqn.output):
            del given[terms]
        return NONE.union(*given)

    def rewrite(
        self, outputs: Sequence[tuple[Variable, Axes]], is_first: Callable[[Axes], Variable]
    ) -> tuple[list[Equation], list[Variable]]:
        """Returns equations that give a problem's share of each output, along its axes.

        Of a value that is no sum along those, the first problem's share is all, and the others'
        is zero. `is_first` tells which problem that is.
        """
        eqns: list[Equation] = []

        def share(x: Variable, axes: Axes) -> Variable:
            if not (missing := axes - self.summed[x]):
                return x
            masked, zero = Variable(x.shape, x.dtype), Variable((), x.dtype, 0)
            self._batch_axes.alias(masked, x)
            eqns.append(Equation("select_n", {}, [is_first(missing), zero, x], [masked]))
            return masked

        for eqn in self._eqns:
            over = NONE.union(*(self.summed[x] for x in eqn.inputs))
            if over and (terms := RULES[eqn.primitive].get_linear_operands(eqn)):
                inputs = list(eqn.inputs)
                inputs[terms] = [share(x, over) for x in inputs[terms]]
                # Only the total is rounded to 16 bits.
                rounding = {"rounds": False} if eqn.output.dtype in dtypes.HALVES else {}
                eqn = dataclasses.replace(eqn, inputs=inputs, params=eqn.params | rounding)
            eqns.append(eqn)
        return eqns, [share(x, axes) for x, axes in outputs]
