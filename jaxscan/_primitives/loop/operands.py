"""Takes operands out of a step, where a kernel does better without them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from jaxscan._compiler.tensor.step import Step
from jaxscan._primitives.base import zeros

_MAX_EMBEDDED = 4096  # A known array of up to this many indices is compiled in.


def embed(
    body: Jaxpr, parameters: int, carries: int, values: Sequence[Any]
) -> tuple[Step, list[int]]:
    """Makes constants of the empty arguments, and of parameters that are known indices.

    `values` has each operand's value, if that is known. Returns a step that has no empty output,
    and the places of its arguments among the body's.
    """
    known = {i: b"" for i, x in enumerate(body.in_avals) if x.size == 0}
    known |= {i: np.array(x).tobytes() for i, x in enumerate(values[:parameters]) if _is_indices(x)}
    places = [i for i in range(len(values)) if i not in known]
    return _embedded(body, parameters, carries, tuple(known.items())), places


def _is_indices(x: Any) -> bool:
    """Whether it is a known array of signed integers, which as an index would cost no search.

    A constant could not keep a weak type, or a place on some devices.
    """
    is_known = isinstance(x, np.ndarray | Array) and not isinstance(x, jax.core.Tracer)
    is_plain = is_known and not (getattr(x, "committed", False) or jax.typeof(x).weak_type)
    return is_plain and 1 < x.size <= _MAX_EMBEDDED and jnp.issubdtype(x.dtype, jnp.signedinteger)


@functools.lru_cache(64)
def _embedded(
    body: Jaxpr, parameters: int, carries: int, known: tuple[tuple[int, bytes], ...]
) -> Step:
    """JAX gives a function the same jaxpr each time, so an eager call finds its earlier work."""
    step = Step(body, parameters, carries).mark_rounded_products()
    avals, constants = body.in_avals, dict(known)
    if not known and all(x.size for x in body.out_avals):
        return step

    def constant(i: int) -> Any:
        if not avals[i].size:
            return zeros(avals[i])
        return np.frombuffer(constants[i], avals[i].dtype).reshape(avals[i].shape)

    def embedding(*arguments: Array) -> list[Array]:
        given = iter(arguments)
        results = step(*(constant(i) if i in constants else next(given) for i in range(len(avals))))
        return [x for x in results if np.size(x)]

    groups = step.split(range(len(avals)))
    return Step.trace(embedding, ([avals[i] for i in x if i not in constants] for x in groups))
