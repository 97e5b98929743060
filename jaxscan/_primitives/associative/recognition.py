"""Recognises a combine that the built-in kernels already have, so that it needs no compiler."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscan import _operators
from jaxscan._compiler.associative.combine import Combine
from jaxscan._compiler.associative.scalars import Key, Scalars, scalarise, suits_loops
from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import Node, Substitution, inputs_of
from jaxscan._compiler.tensor.batch_axes import AxisFactor
from jaxscan._operation import Arrays, CustomScan, Leaves
from jaxscan._operators.base import Operator
from jaxscan._primitives.builtin import run
from jaxscan._sharding.shards import align


class Match(NamedTuple):
    operator: type[Operator]
    options: dict[str, Any]
    leaves: tuple[int, ...]  # These leaves of the combine are the operator's state, value first.


def recognise(combine: Combine) -> list[Match] | None:
    """Returns how to scan each leaf, if that is known for all."""
    try:
        if suits_loops(combine):
            return None
        scalars = scalarise(combine)
    except Unsupported:
        return None
    matches = [_match(scalars, i) for i in range(len(combine.leaves))]
    return matches if all(matches) else None  # type: ignore[return-value]


@functools.cache
def _spellings(dtype: np.dtype) -> list[tuple[type[Operator], dict[str, bool], Scalars]]:
    """Compiles each way of writing a built-in scan of this type."""
    found = []
    for operator in _operators.SCANS:
        state = [jax.ShapeDtypeStruct((1,), dtype)] * len(operator.operands)
        for function, options in operator.spellings(dtype) if operator.accepts(dtype) else ():
            combine = Combine(jax.make_jaxpr(function)(state, state), 0)
            found.append((operator, options, scalarise(combine)))
    return found


def _match(scalars: Scalars, leaf: int) -> Match | None:
    """Equal expressions are one node, so it is enough to build each candidate in the same graph.

    A function with a custom derivative has a barrier, and so matches only that same function.
    """
    value = scalars.shapes["x", leaf]
    if value.count != dtypes.part_count(value.dtype) or value.dtype == np.bool_:
        return None
    read = {key[0] for _, key in inputs_of(scalars.results[k] for k in scalars.keys(("x", leaf)))}
    gains = [
        i
        for (kind, i), other in scalars.shapes.items()
        if kind == "x" and i != leaf and (kind, i) in read
        if (other.dtype, other.count) == (value.dtype, value.count)
        if _broadcasts(other.factors, value.factors)
    ]
    for operator, options, spelling in _spellings(value.dtype):
        for others in itertools.permutations(gains, len(operator.operands) - 1):
            if _computes(scalars, spelling, (leaf, *others)):
                return Match(operator, options, (leaf, *others))
    return None


def _computes(scalars: Scalars, spelling: Scalars, leaves: tuple[int, ...]) -> bool:
    """Whether the combine gives these leaves the results that `spelling` gives its own."""

    def renamed(key: Key) -> Key:
        return ("x", leaves[key[0][1]]), key[1]

    def replace(x: Node) -> Node:
        return scalars.input(x.value[0], renamed(x.value[1]))

    copy = Substitution(replace, scalars.graph)
    return all(copy(x) is scalars.results[renamed(key)] for key, x in spelling.results.items())


def _broadcasts(factors: tuple[AxisFactor, ...], full: tuple[AxisFactor, ...]) -> bool:
    return list(factors) == [factor for factor in full if factor in factors]


def run_builtins(
    scan: CustomScan,
    combine: Combine,
    matches: list[Match],
    leaves: Leaves,
    initial: Leaves | None,
    resets: Array | None,
) -> dict[str, Leaves]:
    results: dict[str, Leaves] = {role: [] for role in scan.roles}
    for i, (match, x) in enumerate(zip(matches, leaves, strict=True)):
        operator = match.operator
        accumulator = operator.accumulator_type(x.dtype)
        gains = [
            _spread(scalarise(combine), k, leaves[k], i, x, scan.axis) for k in match.leaves[1:]
        ]
        operands: Arrays = dict(zip(operator.operands[::-1], [x, *gains], strict=True))
        if initial is not None:
            operands["initial"] = initial[i].astype(accumulator)
        if resets is not None:
            operands["resets"] = align(resets, x)
        builtin = operator(
            axes=(scan.axis - x.ndim,),
            accumulator=accumulator,
            reverse=scan.reverse,
            schedule=scan.schedule,
            **match.options,
        )
        made = {"out": x.dtype, "final": operator.final_type(x.dtype)}
        for role, value in run(builtin.replace({r: made[r] for r in scan.roles}), operands).items():
            results[role].append(value.astype(x.dtype))
    return results


def _spread(scalars: Scalars, gain: int, a: Array, leaf: int, b: Array, axis: int) -> Array:
    """Reshapes `a` to broadcast against `b`."""
    of_gain, full = (scalars.shapes["x", i].factors for i in (gain, leaf))
    pending = list(full)
    # For each axis of b, this has each factor's size in a and in b.
    extents: list[list[tuple[int, int]]] = []
    for d, extent in enumerate(b.shape):
        extents.append([(extent, extent)] if d == axis and pending.pop(0) else [])
        while d != axis and np.prod([size for _, size in extents[-1]]) < extent:
            factor = pending.pop(0)
            extents[-1].append((factor.size if factor in of_gain else 1, factor.size))
    # An axis that has only some of its factors in `a` cannot broadcast, so it is filled.
    filled = [any(size > 1 for size, _ in pairs) for pairs in extents]
    a = a.reshape([size for pairs in extents for size, _ in pairs])
    target = [pair[fill] for pairs, fill in zip(extents, filled, strict=True) for pair in pairs]
    return jnp.broadcast_to(a, target).reshape(
        [n if fill else 1 for n, fill in zip(b.shape, filled, strict=True)]
    )
