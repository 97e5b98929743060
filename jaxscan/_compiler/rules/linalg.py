"""The factorisations under solve, inv, slogdet, cholesky and qr.

Unrolled, they have the order of operations of csrc/core/linalg.h, and so the same bits. Lowered,
each copies its matrices for that file's functions to work on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxscan._compiler.errors import USE_SMALLER_ARRAYS, TooLarge
from jaxscan._compiler.kernel.arrays import Access, Lazy, Shape, Stored
from jaxscan._compiler.kernel.builder import Builder
from jaxscan._compiler.kernel.ir import Call
from jaxscan._compiler.rules.base import (
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    map_scalars,
)
from jaxscan._compiler.scalar.complex import Complex, parts
from jaxscan._compiler.scalar.graph import I32, Barrier, Node
from jaxscan._compiler.tensor.batch_axes import Constraints
from jaxscan._compiler.tensor.ir import Equation

_MAX_UNROLLED_ORDER = 8
_MAX_ORDER = 128


def _link_matrices(constraints: Constraints, eqn: Equation) -> None:
    a = eqn.inputs[0]
    batch = range(len(a.shape) - 2)
    # The right-hand sides of a solve are independent of one another.
    free = [len(batch) + eqn.params["left_side"]] if len(eqn.inputs) == 2 else []
    constraints.link_axes(eqn.inputs[-1], free, eqn.output, free)
    for x in eqn.inputs + eqn.outputs:
        constraints.link_axes(a, batch, x, batch)
        matrix_axes = range(len(batch), len(x.shape))
        constraints.couple_axes(x, [d for d in matrix_axes if x is a or d not in free])


def _evaluate_each_matrix(
    function: Callable[..., Any], ctx: RuleContext, *arrays: np.ndarray
) -> list[np.ndarray]:
    _check_order(ctx, arrays[0].shape, max, _MAX_UNROLLED_ORDER)
    results = [np.empty(ctx.batch_axes.shape(y), object) for y in ctx.eqn.outputs]
    for index in np.ndindex(arrays[0].shape[:-2]):
        values = function(ctx, *(x[index].copy() for x in arrays))
        for result, value in zip(results, values, strict=True):
            result[index] = value
    return results


def _measure_pivot(x: Any) -> Node:
    """Measures a pivot as LAPACK does. The choice of one does not change what a solve computes."""
    sizes = [part.magnitude() for part in parts(x)]
    return functools.reduce(Node.__add__, sizes).barrier(Barrier.STOP_GRADIENT)


def _compute_reciprocal(x: Any) -> Any:
    """A complex number is scaled first, so that its square neither overflows nor underflows."""
    if not isinstance(x, Complex):
        return x.like(1) / x
    size = _measure_pivot(x)
    re, im = x.re / size, x.im / size
    square = re.multiply_add(re, im * im)
    return Complex(re / square / size, -im / square / size)


def _evaluate_lu(ctx: RuleContext, a: np.ndarray) -> list[Any]:
    """Factorises with partial pivoting. The permutation rides along as one more column."""
    rows, columns = a.shape
    table = np.column_stack([a, np.array([ctx.graph.constant(i, I32) for i in range(rows)])])
    pivots = []
    for k in range(min(rows, columns)):
        pivot, largest = ctx.graph.constant(k, I32), _measure_pivot(table[k, k])
        for i in range(k + 1, rows):
            size = _measure_pivot(table[i, k])
            beats = largest < size
            pivot, largest = pivot.like(i).where(beats, pivot), size.where(beats, largest)
            largest = largest.barrier(Barrier.STOP_GRADIENT)
        pivots.append(pivot)
        first = table[k].copy()
        for i in range(k + 1, rows):
            chosen = pivot.equals(i)
            table[k] = map_scalars(lambda x, y, mask: x.where(mask, y), table[i], table[k], chosen)
            table[i] = map_scalars(lambda x, y, mask: x.where(mask, y), first, table[i], chosen)
        scale = _compute_reciprocal(table[k, k].like(1).where(table[k, k].equals(0), table[k, k]))
        for i in range(k + 1, rows):
            table[i, k] *= scale
            for j in range(k + 1, columns):
                table[i, j] = table[i, k].multiply_add(table[k, j], table[i, j], "sub_mul")
    return [table[:, :-1], pivots, table[:, -1]]


def _evaluate_triangular_solve(ctx: RuleContext, a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    params = ctx.params
    lower = params["lower"]
    if params["conjugate_a"]:
        a = map_scalars(lambda x: x.conjugate(), a)
    # x a = b is the transpose of a' x' = b'.
    if params["transpose_a"] == params["left_side"]:
        a, lower = a.T, not lower
    x = b if params["left_side"] else b.T
    order = list(range(len(a)))[:: 1 if lower else -1]
    for column in x.T:
        for done, i in enumerate(order):
            for j in order[:done]:
                column[i] = a[i, j].multiply_add(column[j], column[i], "sub_mul")
            if not params["unit_diagonal"]:
                column[i] *= _compute_reciprocal(a[i, i])
    return [b]


def _evaluate_cholesky(_: RuleContext, a: np.ndarray) -> list[np.ndarray]:
    """Reads the lower triangle. The factor is all NaN unless the matrix is positive definite."""
    definite = []
    for j in range(len(a)):
        for i in range(j, len(a)):
            for k in range(j):
                a[i, j] = a[j, k].conjugate().multiply_add(a[i, k], a[i, j], "sub_mul")
        square = parts(a[j, j])[0]
        definite.append(square > 0)
        root = square.call("sqrt")
        for i in range(j, len(a)):
            entry = [root, root.like(0)] if i == j else [part / root for part in parts(a[i, j])]
            a[i, j] = Complex(*entry) if isinstance(a[i, j], Complex) else entry[0]
    valid = functools.reduce(Node.__and__, definite)
    failed = complex(np.nan, np.nan) if isinstance(a[0, 0], Complex) else np.nan
    lower = np.tri(len(a), dtype=bool)
    return [map_scalars(lambda x, kept: x.where(valid, failed) if kept else x.like(0), a, lower)]


def _evaluate_qr(*_: Any) -> Any:
    """Only the emitter for large states has QR."""
    raise NotImplementedError


def _transpose_matrices(x: Lazy) -> Lazy:
    *batch, rows, columns = range(len(x.shape))
    return x.along([*batch, columns, rows], (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _check_order(
    ctx: RuleContext, shape: Shape, measure: Callable[..., int] = min, limit: int = _MAX_ORDER
) -> None:
    if measure(shape[-2:]) > limit:
        cause = "is called on a {}x{} matrix".format(*shape[-2:])
        raise TooLarge(cause, USE_SMALLER_ARRAYS, ctx.eqn.origin, f"{limit}x{limit}")


def _copy_rows(builder: Builder, x: Lazy) -> Stored:
    return builder.copy(x, len(x.shape) - 1)


def _allocate_row(builder: Builder, a: Lazy, size: int, dtype: Any) -> Stored:
    """Returns memory for a matrix of one row beside each matrix of `a`."""
    return builder.new((*a.shape[:-2], 1, size), dtype, len(a.shape) - 1)


def _lower_lu(ctx: LoweringContext, a: Lazy) -> list[Lazy]:
    _check_order(ctx, a.shape)
    builder, factors = ctx.builder, _copy_rows(ctx.builder, a)
    orders = [_allocate_row(builder, a, shape[-1], I32) for shape in ctx.shapes[1:]]
    builder.append(Call("lu", (), [factors, *orders]))
    return [builder.read(factors), *(builder.read(x).take(len(a.shape) - 2, 0) for x in orders)]


def _lower_triangular_solve(ctx: LoweringContext, a: Lazy, b: Lazy) -> Lazy:
    """Turns every form into that of a lower triangle on the left."""
    _check_order(ctx, a.shape)
    builder, params, rank = ctx.builder, ctx.params, len(a.shape)
    lower = params["lower"]
    a = a.holding(a.scalar.conjugate()) if params["conjugate_a"] else a
    if params["transpose_a"] == params["left_side"]:
        a, lower = _transpose_matrices(a), not lower
    solution = _copy_rows(builder, b if params["left_side"] else _transpose_matrices(b))
    a = a if lower else a.flipped(rank - 2).flipped(rank - 1)
    rows = solution.shape[-2]
    target = (
        solution if lower else solution.changed(solution.shape, lambda x: x.flipped(rank - 2, rows))
    )
    builder.append(
        Call("triangular_solve", (params["unit_diagonal"],), [target, _store_matrices(builder, a)])
    )
    return (
        builder.read(solution)
        if params["left_side"]
        else _transpose_matrices(builder.read(solution))
    )


def _store_matrices(builder: Builder, x: Lazy) -> Stored:
    """Copies an array only if it is not in memory yet, with the same strides for each part."""
    accesses = [part.value for part in x.parts if isinstance(part.value, Access)]
    if len(accesses) == len(x.parts) and len({access.strides for access in accesses}) == 1:
        return Stored(x.shape, x.dtype, accesses)
    return builder.copy(x)


def _lower_cholesky(ctx: LoweringContext, a: Lazy) -> Lazy:
    _check_order(ctx, a.shape)
    factor = _copy_rows(ctx.builder, _transpose_matrices(a))
    ctx.builder.append(Call("cholesky", (), [factor]))
    return _transpose_matrices(ctx.builder.read(factor))


def _lower_qr(ctx: LoweringContext, a: Lazy) -> list[Lazy]:
    if ctx.params["pivoting"]:
        raise NotImplementedError
    _check_order(ctx, a.shape)
    builder, (q_shape, r_shape), rank = ctx.builder, ctx.shapes, len(a.shape)
    factors, taus = _copy_rows(builder, a), _allocate_row(builder, a, min(a.shape[-2:]), a.dtype)
    builder.append(Call("qr", (), [factors, taus]))
    q = builder.new(q_shape, a.dtype, rank - 1)
    builder.append(Call("orthogonal_factor", (), [q, factors, taus]))
    row, column = (builder.indices(r_shape, d).scalar for d in (rank - 2, rank - 1))
    upper = builder.read(factors).corner(r_shape).scalar
    return [builder.read(q), Lazy(r_shape, a.dtype, upper.where(~(column < row), 0))]


def _define_rule(
    evaluate: Callable[..., Any], lower: Callable[..., Any], **properties: Any
) -> PrimitiveRule:
    """`evaluate` takes one matrix of each operand."""
    return PrimitiveRule(
        category=Category.FACTORISATION,
        constrain=_link_matrices,
        evaluate=functools.partial(_evaluate_each_matrix, evaluate),
        lower=lower,
        count_operations=lambda _, shape, matrix, *others: math.prod(shape) * matrix[-1],
        **properties,
    )


RULES = {
    "lu": _define_rule(_evaluate_lu, _lower_lu),
    "triangular_solve": _define_rule(
        _evaluate_triangular_solve, _lower_triangular_solve, linear_operands=slice(1, None)
    ),
    "cholesky": _define_rule(_evaluate_cholesky, _lower_cholesky),
    "qr": _define_rule(_evaluate_qr, _lower_qr),
}
