"""Taylor mode, for `jax.experimental.jet`, from a primitive's forward-mode rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from jaxscan._compiler.scalar.dtypes import is_inexact

# Each array has its Taylor coefficients, from the first order on.
Series = Sequence[Sequence[Array]]


def taylor_rule(
    primitive: Primitive, primals: Sequence[Array], series: Series, **params: Any
) -> tuple[list[Array], Series]:
    """The operands are polynomials in t, and the results are differentiated in t, again and again.

    A point is each operand's value and derivatives. Moving along t shifts those down by one place.
    """
    order = len(series[0])
    point = {
        i: [x, *(term * math.factorial(k) for k, term in enumerate(terms, 1))]
        for i, (x, terms) in enumerate(zip(primals, series, strict=True))
        if is_inexact(jax.typeof(x))
    }

    def derivatives(point: dict[int, list[Array]], count: int) -> list[list[Array]]:
        """Returns the derivatives of the results, from order 0 to `count`."""
        if count == 0:
            operands = [point[i][0] if i in point else x for i, x in enumerate(primals)]
            return [primitive.bind(*operands, **params)]
        lower: Callable[..., Any] = functools.partial(derivatives, count=count - 1)
        here, velocity = ({i: terms[k : k + count] for i, terms in point.items()} for k in (0, 1))
        values, changes = jax.jvp(lower, (here,), (velocity,))
        return [*values, changes[-1]]

    results, *higher = derivatives(point, order)
    return results, [
        [
            terms[i] / math.factorial(k) if is_inexact(x) else jnp.zeros_like(x)
            for k, terms in enumerate(higher, 1)
        ]
        for i, x in enumerate(results)
    ]
