"""`lax.associative_scan`, extended to an axis of symbolic length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxscan._jax_compat import lax_associative_scan, lax_scan


def scan_any_length(
    combine: Callable[[Any, Any], Any], elems: Any, reverse: bool, axis: int
) -> Any:
    symbolic = jax.export.is_symbolic_dim(jax.tree.leaves(elems)[0].shape[axis])
    return (_scan_by_doubling if symbolic else lax_associative_scan)(combine, elems, reverse, axis)


def _scan_by_doubling(
    combine: Callable[[Any, Any], Any], elems: Any, reverse: bool, axis: int
) -> Any:
    """Doubles the span in each round. A plain loop would lose accuracy."""
    length = jnp.asarray(jax.tree.leaves(elems)[0].shape[axis], int)

    def double(elems: Any, span: Array) -> Any:
        def except_at_start(x: Array, other: Array) -> Array:
            order = lax.broadcasted_iota(length.dtype, x.shape, axis)
            return jnp.where((length - 1 - order if reverse else order) < span, x, other)

        earlier = jax.tree.map(lambda x: jnp.roll(x, -span if reverse else span, axis), elems)
        # Steps with nothing that far back pair with themselves, so later NaNs cannot reach them.
        earlier = jax.tree.map(except_at_start, elems, earlier)
        return jax.tree.map(except_at_start, elems, combine(earlier, elems))

    def one_round(elems: Any, span: Array) -> tuple[Any, None]:
        return lax.cond(span < length, double, lambda elems, _: elems, elems, span), None

    spans = 1 << jnp.arange(jnp.iinfo(length.dtype).bits - 1, dtype=length.dtype)
    return lax_scan(one_round, elems, spans)[0]
