"""Built-in scans on `lax.associative_scan`, and reductions on `jnp`, for any operator."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxscan._operation import Arrays, Leaves, Shape, common_shape
from jaxscan._operators.base import Derivative, Operator
from jaxscan._reference.doubling import scan_any_length
from jaxscan._sharding.builtin import on_mesh, scan_across_shards
from jaxscan._sharding.shards import select
from jaxscan._sharding.steps import prepend
from jaxscan._sharding.varying import vary_alike


def run(operation: Operator, operands: Arrays) -> Arrays:
    """The reference's engine, on one device or across several."""
    if operation.reduces:  # jnp reduces across devices by itself.
        return run_on_one_shard(operation, operands)
    return on_mesh(functools.partial(scan_across_shards, _run_scan), operation, operands)


def run_on_one_shard(operation: Operator, operands: Arrays) -> Arrays:
    if not operation.reduces:
        return _scan(operation, operands)
    x = operands["x"].astype(operation.accumulator)
    return operation.conform(operation.reduce(x), x.shape)


def _run_scan(scan: Operator, operands: Arrays) -> Arrays:
    """Runs a scan on one shard, with a custom JVP if its state has a floating-point gain."""
    shape, dtypes = common_shape(operands.values()), [scan.accumulator, *scan.dtypes.values()]
    is_inexact = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
    if scan.gain_leaf is None or not is_inexact or 0 in shape:
        return _scan(scan, operands)
    unrounded = scan.replace(dict.fromkeys(scan.dtypes, scan.accumulator))
    return scan.conform(_scan_gains(unrounded, vary_alike(operands)), shape)


def _decompose_or_scan(scan: Operator, operands: Arrays) -> Arrays:
    if scan.decompose is not None:
        return scan.decompose(_decompose_or_scan, operands)
    # A symbolic length runs as a loop, which is transposable only after partial evaluation has
    # separated the gains from the tangents. Partial evaluation does not enter a `custom_jvp`.
    is_symbolic = jax.export.is_symbolic_dim(common_shape(operands.values())[scan.axis])
    return (_scan if is_symbolic else _run_scan)(scan, operands)


def _compute_gains_jvp(
    scan: Operator, primals: tuple[Arrays], tangents: tuple[Arrays]
) -> Derivative:
    """Uses the tangent recurrence, in which the gains are constants.

    Autodiff of a gain would scale a cotangent by 2**exponent apart from the significand that
    offsets it, and so overflow or underflow where the gradient is a normal number.
    """
    nonzero = {
        name: x
        for name, x in tangents[0].items()
        if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
    }
    results, result_tangents = scan.scan_jvp(_decompose_or_scan, primals[0], nonzero)
    return {name: results[name] for name in scan.dtypes}, result_tangents


def _scan(scan: Operator, operands: Arrays) -> Arrays:
    shape, resets = common_shape(operands.values()), operands.get("resets")
    initial, identity = scan.initial(operands), scan.identity()
    steps = [jnp.broadcast_to(leaf, shape) for leaf in scan.states(operands)]
    starts = None if resets is None else jnp.broadcast_to(resets, shape)
    length, before = shape[scan.axis], functools.partial(prepend, scan)

    if length == 0:
        # Joining and slicing empty arrays fails in the compiler of jaxlib 0.11.2.
        return _results(scan, shape, steps, initial or identity)
    # `states` has one more step than the scan: the state that it starts from.
    if initial is None:
        states = list(map(before, identity, _inclusive(scan, identity, steps, starts)))
    else:
        starts = None if starts is None else before(False, starts)
        states = _inclusive(scan, identity, list(map(before, initial, steps)), starts)

    first = 0 if scan.exclusive else 1
    out = [scan.take(leaf, first, first + length) for leaf in states]
    if scan.exclusive and resets is not None:
        out = select(resets, identity, out)
    return _results(scan, shape, out, [scan.take(leaf, length, length + 1) for leaf in states])


_scan_gains = jax.custom_jvp(_scan, nondiff_argnums=(0,))
_scan_gains.defjvp(_compute_gains_jvp, symbolic_zeros=True)


def _results(scan: Operator, shape: Shape, out: Leaves, final: Leaves) -> Arrays:
    results = {"out": scan.get_value(out), "final": scan.get_value(final)}
    results |= {"index": out[-1], "final_index": final[-1]}
    return scan.conform(results, shape)


def _inclusive(scan: Operator, identity: Leaves, steps: Leaves, starts: Array | None) -> Leaves:
    combine, axis = scan.combine, scan.axis + steps[0].ndim

    def segmented(
        earlier: tuple[Array, Leaves], later: tuple[Array, Leaves]
    ) -> tuple[Array, Leaves]:
        # The inner selection keeps NaNs from before a reset out of the gradients after it.
        joined = combine(select(later[0], identity, earlier[1]), later[1])
        return earlier[0] | later[0], select(later[0], later[1], joined)

    if starts is None:
        return scan_any_length(combine, steps, scan.reverse, axis)
    return scan_any_length(segmented, (starts, steps), scan.reverse, axis)[1]
