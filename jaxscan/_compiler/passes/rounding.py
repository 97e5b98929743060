"""Passes that decide where values are rounded, before a kernel's layout can influence that.

Each decision depends only on an equation and its direct operands. So all the kernels of a loop
compute the same bits for a value, however they are mapped to the hardware.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence

from jaxscan._compiler.rules import RULES
from jaxscan._compiler.scalar.dtypes import HALVES, is_inexact
from jaxscan._compiler.scalar.graph import F32
from jaxscan._compiler.tensor.ir import Equation, Variable
from jaxscan._compiler.tensor.markers import ADDITIONS, Marker, is_product, marker_p


def find_cotangents(eqns: Iterable[Equation]) -> set[Variable]:
    """Returns the marked cotangents, and every variable that depends on one.

    A marker inside a call belongs to a gradient that the user's step takes, which is a value here.
    """
    cotangents: set[Variable] = set()
    for eqn in eqns:
        if eqn.params.get("marker") is Marker.COTANGENT and len(eqn.calls) == 1:
            cotangents.update(eqn.inputs)
        if not cotangents.isdisjoint(eqn.inputs):
            cotangents.update(eqn.outputs)
    return cotangents


def remove_markers(
    eqns: Iterable[Equation], results: Iterable[Variable]
) -> tuple[list[Equation], list[Variable]]:
    sources: dict[Variable, Variable] = {}
    kept = []
    for eqn in eqns:
        inputs = [sources.get(x, x) for x in eqn.inputs]
        if eqn.primitive == marker_p.name:
            sources[eqn.output] = inputs[0]
        else:
            kept.append(dataclasses.replace(eqn, inputs=inputs))
    return kept, [sources.get(x, x) for x in results]


def fuse_products(
    eqns: Sequence[Equation], results: Iterable[Variable], cotangents: Collection[Variable]
) -> list[Equation]:
    """Merges each product into the addition or sum that is its only use, and tags exp(a * b).

    markers.py has already put a marker after each product that must be rounded. Additions of
    `cotangents` are left for later, when it is known which sums are deferred.
    """
    use_counts = collections.Counter([*results, *(x for eqn in eqns for x in eqn.inputs)])
    producers = {x: eqn for eqn in eqns for x in eqn.outputs}

    def find_factors(x: Variable) -> list[Variable]:
        """Returns the two factors of a product of floats, or no variable."""
        eqn = producers.get(x)
        if eqn is None or not (is_product(eqn.primitive, eqn.params) and is_inexact(x)):
            return []
        return (2 * eqn.inputs)[:2] if all(y.dtype == x.dtype for y in eqn.inputs) else []

    rewritten: list[Equation] = []
    fused: set[Variable] = set()
    for eqn in eqns:
        products = [x for x in eqn.inputs if use_counts[x] == 1 and find_factors(x)]
        is_addition = eqn.primitive in ADDITIONS and eqn.output not in cotangents
        if products and (is_addition or eqn.primitive == "reduce_sum"):
            fused.add(products[-1])
            rewritten += _absorb_product(eqn, products[-1], find_factors(products[-1]))
        elif eqn.primitive == "exp" and eqn.output.dtype == F32:
            (exponent,) = eqn.inputs
            while exponent in producers and producers[exponent].primitive == marker_p.name:
                (exponent,) = producers[exponent].inputs
            primitive = "exp_of_product" if find_factors(exponent) else "exp"
            rewritten.append(dataclasses.replace(eqn, primitive=primitive))
        else:
            rewritten.append(eqn)
    return [eqn for eqn in rewritten if fused.isdisjoint(eqn.outputs)]


def _absorb_product(eqn: Equation, product: Variable, factors: list[Variable]) -> list[Equation]:
    if eqn.primitive != "reduce_sum":
        is_first = eqn.inputs[0] is product
        form = "mul_add" if eqn.primitive != "sub" else "mul_sub" if is_first else "sub_mul"
        inputs = [*factors, eqn.inputs[is_first]]
        return [Equation("multiply_add", {"form": form}, inputs, eqn.outputs, eqn.calls)]
    broadcasts = []
    for i, x in enumerate(factors):
        if x.shape != product.shape:
            factors[i] = Variable(product.shape, x.dtype)
            params = {"broadcast_dimensions": tuple(range(len(x.shape)))}
            broadcasts.append(Equation("broadcast_in_dim", params, [x], [factors[i]], eqn.calls))
    summed = tuple(sorted(eqn.params["axes"]))
    kept = tuple(d for d in range(len(product.shape)) if d not in summed)
    numbers = {"dimension_numbers": ((summed, summed), (kept, kept))}
    return [*broadcasts, Equation("dot_general", numbers, factors, eqn.outputs, eqn.calls)]


def round_half_operands(
    eqns: Iterable[Equation], unrounded_inputs: Iterable[Variable], exempt: Collection[Variable]
) -> list[Equation]:
    """Rounds a 16-bit value, which is held in float32, wherever it is compared or converted.

    The operands in `exempt` keep their extra precision.
    """
    unrounded = {x for x in unrounded_inputs if x.dtype in HALVES}
    rewritten = []
    for eqn in eqns:
        inputs, rule = list(eqn.inputs), RULES.get(eqn.primitive)
        for i, x in enumerate(inputs):
            is_observed = eqn.output.dtype != x.dtype or (rule and rule.is_discontinuous)
            if is_observed and x in unrounded and x not in exempt:
                inputs[i] = Variable(x.shape, x.dtype)
                params = {"is_cast": is_inexact(eqn.output) and eqn.output.dtype != x.dtype}
                rewritten.append(Equation("round_to_type", params, [x], [inputs[i]], eqn.calls))
        is_exact = rule and rule.is_exact and unrounded.isdisjoint(inputs)
        if not (is_exact or eqn.primitive == "round_to_type"):
            unrounded.update(x for x in eqn.outputs if x.dtype in HALVES)
        rewritten.append(dataclasses.replace(eqn, inputs=inputs))
    return rewritten


def keep_casts_wide(
    eqns: list[Equation], inputs: Sequence[Variable], results: list[Variable]
) -> tuple[list[Equation], list[Variable]]:
    """Takes the rounding out of casts on the way from a 16-bit input to a 16-bit result.

    A state is held in float32, and such a cast would round it again at every step. A comparison of
    the cast's value, or a wider result, still gets it rounded.
    """
    if not any(x.dtype in HALVES for x in inputs):
        return eqns, results
    narrow = _feeding(eqns, [x for x in results if x.dtype in HALVES])
    narrow -= _feeding(eqns, [x for x in results if x.dtype not in HALVES])
    sources = {x: {x.dtype} for x in inputs if x.dtype in HALVES}
    unrounded: dict[Variable, Variable] = {}
    rewritten = []
    for eqn in eqns:
        types = set().union(*(sources.get(x, ()) for x in eqn.inputs))
        sources |= dict.fromkeys(filter(is_inexact, eqn.outputs), types)
        wide = dataclasses.replace(eqn, inputs=[unrounded.get(x, x) for x in eqn.inputs])
        rewritten.append(wide if narrow.intersection(eqn.outputs) else eqn)
        is_cast = eqn.primitive == "convert_element_type" or eqn.params.get("is_cast")
        if is_cast and eqn.output.dtype in types:
            unrounded_output = unrounded[eqn.output] = Variable(eqn.output.shape, eqn.output.dtype)
            params = eqn.params | {"rounds": False}
            rewritten.append(dataclasses.replace(wide, params=params, outputs=[unrounded_output]))
    return rewritten, [unrounded.get(x, x) for x in results]


def _feeding(eqns: Sequence[Equation], results: Sequence[Variable]) -> set[Variable]:
    """Finds the floats that flow into these results as floats, not through a test or an index."""
    found = set(filter(is_inexact, results))
    for eqn in reversed(eqns):
        if found.intersection(eqn.outputs):
            found.update(filter(is_inexact, eqn.inputs))
    return found
