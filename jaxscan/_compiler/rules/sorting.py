"""Sorting by one integer key, as a transposed solve does to invert its permutation."""

from __future__ import annotations

import math
import operator

import numpy as np

from jaxscan._compiler.kernel.arrays import Lazy
from jaxscan._compiler.kernel.windows import make_windows, update_windows
from jaxscan._compiler.rules.base import (
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    link_alike,
    map_scalars,
)
from jaxscan._compiler.rules.reductions import reduce_axes
from jaxscan._compiler.scalar.graph import BOOL, I32
from jaxscan._compiler.tensor.batch_axes import Constraints
from jaxscan._compiler.tensor.ir import Equation

_MAX_UNROLLED_LENGTH = 8


def _link_sort(constraints: Constraints, eqn: Equation) -> None:
    key, d = eqn.inputs[0], eqn.params["dimension"]
    if eqn.params["num_keys"] > 1 or key.dtype.kind not in "iu":
        raise NotImplementedError
    link_alike(constraints, eqn)
    constraints.couple_axes(eqn.output, [d])


def _evaluate_sort(ctx: RuleContext, *arrays: np.ndarray) -> list[np.ndarray]:
    """Swaps neighbours whose keys are out of order, which is stable."""
    d = ctx.params["dimension"]
    if arrays[0].shape[d] > _MAX_UNROLLED_LENGTH:
        raise NotImplementedError
    lines = [np.moveaxis(x, d, -1).copy() for x in arrays]
    for end in reversed(range(arrays[0].shape[d])):
        for i in range(end):
            swaps = map_scalars(operator.lt, lines[0][..., i + 1], lines[0][..., i])[..., None]
            for x in lines:
                pair = x[..., i : i + 2]
                pair[:] = map_scalars(lambda a, b, m: a.where(m, b), pair[..., ::-1], pair, swaps)
    return [np.moveaxis(x, -1, d) for x in lines]


def _lower_sort(ctx: LoweringContext, *arrays: Lazy) -> list[Lazy]:
    """Counts the keys that belong before each one, and scatters the arrays to those ranks."""
    builder, d, shape = ctx.builder, ctx.params["dimension"], ctx.shape
    pairs, rank = (*shape, shape[d]), len(shape)
    mine, theirs = list(range(rank)), [rank if e == d else e for e in range(rank)]
    key, other = (builder.store(arrays[0]).along(x, pairs).scalar for x in (mine, theirs))
    index, other_index = (builder.indices(pairs, e).scalar for e in (d, rank))
    is_before = (other < key) | (other.equals(key) & (other_index < index))
    ranks = reduce_axes(builder, "sum", Lazy(pairs, BOOL, is_before).converted(I32), [rank])
    windows = make_windows(builder, shape, shape, [None if e == d else e for e in mine], {d: ranks})
    return [update_windows(builder, x, windows, [], lambda _, x=x: x.scalar) for x in arrays]  # type: ignore[misc]


RULES = {
    "sort": PrimitiveRule(
        category=Category.OTHER,
        constrain=_link_sort,
        evaluate=_evaluate_sort,
        lower=_lower_sort,
        count_operations=lambda _, shape, *operands: math.prod(shape) * shape[-1],
        is_exact=True,
    )
}
