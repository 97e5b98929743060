"""What the derivative rules of scans share. Each one's tangent is a linear scan."""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jaxscan._operation import Arrays, Engine, Shape, common_shape
from jaxscan._operators.base import Avals, Operator
from jaxscan._sharding import explicit
from jaxscan._tuning.schedule import hint

Operands = Mapping[str, Array | None]  # None stands for zeros, or for an absent operand.

# A scan's results are the cotangents of its transpose's operands.
_RESULT_FOR = {"x": "out", "b": "out", "initial": "final", "da": "da"}


def present(operands: Operands) -> Arrays:
    return {name: x for name, x in operands.items() if x is not None}


def run_linear(engine: Engine, scan: Operator, operands: Operands, shape: Shape) -> Arrays:
    """Runs a linear scan whose results must have `shape`, whichever of its operands are zero."""
    name = scan.operands[-1]
    term = operands.get(name)
    if term is None:
        term = jnp.zeros((1,) * len(shape), scan.accumulator)
    # The operands that are left may not span the shape. The term grows only where they do not.
    spanned = common_shape([term, *present(operands).values()])
    sizes = zip(term.shape, spanned, shape, strict=True)
    term = jnp.broadcast_to(term, [extent if n == full else full for extent, n, full in sizes])
    return engine(scan.replace(schedule=hint(scan.schedule)), present({**operands, name: term}))


def run_with_states(engine: Engine, scan: Operator, operands: Arrays) -> tuple[Arrays, Array]:
    """Returns the results, and the state after each step at the accumulator's precision."""
    if scan.exclusive:
        results = engine(scan, operands)
        return results, run_with_states(engine, scan.replace(exclusive=False), operands)[1]
    results = engine(scan.replace({**scan.dtypes, "out": scan.accumulator}), operands)
    return scan.conform(results, results["out"].shape), results["out"]


def run_transposed(
    engine: Engine,
    scan: Operator,
    operands: Operands,
    cotangents: Arrays,
    linear: Avals,
    shape: Shape,
) -> Arrays:
    """Runs `scan` the other way, on the cotangents. The results have not been `unbroadcast`."""
    final = cotangents["final"].astype(scan.accumulator) if "final" in cotangents else None
    operands = {**operands, scan.operands[-1]: cotangents.get("out"), "initial": final}
    # The cotangent of a broadcast operand is summed before it is rounded to the operand's type.
    dtypes = {
        _RESULT_FOR[name]: aval.dtype if aval.shape == shape else scan.accumulator
        for name, aval in linear.items()
    }
    results = run_linear(engine, scan.reversed.replace(dtypes), operands, shape)
    return {name: results[_RESULT_FOR[name]] for name in linear}


def unbroadcast(cotangents: Arrays, linear: Avals) -> Arrays:
    results = {}
    for name, aval in linear.items():
        x = cotangents[name]
        axes = [d for d, n in enumerate(aval.shape) if n != x.shape[d]]
        x = x.sum(axes, keepdims=True) if axes else x
        results[name] = explicit.like(x.astype(aval.dtype), aval)
    return results
