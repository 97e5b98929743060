"""Applies the rules to a list of equations. Combines and the steps of loops share this."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxscan._compiler.errors import Subject, Unsupported, make_array_size_error
from jaxscan._compiler.rules import RULES
from jaxscan._compiler.rules.base import RuleContext, map_scalars
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import Graph
from jaxscan._compiler.tensor.batch_axes import BatchAxes, Constraints
from jaxscan._compiler.tensor.decompositions import unrolled_steps
from jaxscan._compiler.tensor.ir import Equation, Variable

MAX_ARRAY = 8192  # One batch element of an array may have this many scalars.
_DEFAULT_REMEDY = "Apply it before or after the scan, or write it with arithmetic and `jnp.where`"
_REMEDIES = {
    "while": "Give the loop a fixed number of iterations, or run it before or after the scan",
    "scan": "Shorten the inner loop to 1,024 steps, or run it before or after the scan",
    "sort": "Sort integers by one key, use `argmax`, or sort before or after the scan",
}


def describe(x: Variable, eqns: Sequence[Equation], names: dict[Variable, str]) -> Subject:
    """Says which array this is, for a message."""
    producer = next((eqn for eqn in eqns if x in eqn.outputs), None)
    if x in names or producer is None:
        return Subject(names.get(x, "an array that the function closes over"))
    return producer.origin._replace(name=f"a result of {producer.origin.name}")


def check_types(variables: Iterable[Variable], name: Callable[[Variable], Subject]) -> None:
    for x in variables:
        try:
            x.check()
        except Unsupported:  # Naming an array takes a search, so it waits for a failure.
            x.check(name(x))


def check_sizes(
    variables: Iterable[Variable],
    batch_axes: BatchAxes,
    name: Callable[[Variable], Subject],
    limit: int = MAX_ARRAY,
) -> None:
    for x in variables:
        if (count := math.prod(batch_axes.shape(x))) > limit:
            raise make_array_size_error(count, name(x), limit)


def estimate_operations(eqns: Iterable[Equation], batch_axes: BatchAxes) -> int:
    """Counts the scalar operations that `evaluate` would make, without making them."""
    count = 0
    for eqn in eqns:
        shapes = map(batch_axes.shape, (eqn.output, *eqn.inputs))
        part_count = dtypes.part_count(eqn.output.dtype)
        count += RULES[eqn.primitive].count_operations(eqn, *shapes) * part_count**2
    return count


def constrain(constraints: Constraints, eqns: Iterable[Equation]) -> None:
    for eqn in eqns:
        with explained(eqn):
            if eqn.primitive not in RULES:
                raise NotImplementedError
            RULES[eqn.primitive].constrain(constraints, eqn)


def evaluate(
    eqns: Iterable[Equation],
    values: dict[Variable, np.ndarray],
    batch_axes: BatchAxes,
    graph: Graph,
) -> None:
    """Adds the scalars of each equation's results to `values`, for one batch element."""
    for eqn in eqns:
        with explained(eqn):
            made = RULES[eqn.primitive].evaluate(
                RuleContext(eqn, batch_axes, graph), *(values[x] for x in eqn.inputs)
            )
        values |= zip(eqn.outputs, made if isinstance(made, list) else [made], strict=True)


def constants(graph: Graph, x: Variable) -> np.ndarray:
    return map_scalars(
        lambda value: dtypes.constant(graph, value, x.dtype), np.asarray(x.known, x.dtype)
    )


@contextlib.contextmanager
def explained(eqn: Equation) -> Iterator[None]:
    try:
        yield
    except NotImplementedError:
        types = ", ".join(dict.fromkeys(dtypes.describe_type(x.dtype) for x in eqn.inputs))
        cause = f"uses the primitive `{eqn.primitive}` on {types or 'nothing'}, which has no kernel"
        raise Unsupported(
            cause, _REMEDIES.get(eqn.primitive, _DEFAULT_REMEDY), eqn.origin
        ) from None


def count_operations(jaxpr: Jaxpr) -> int:
    count = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(count_operations, jaxprs_in_params(eqn.params)))
        is_free = eqn.primitive.name in RULES and RULES[eqn.primitive.name].only_moves_values
        count += inner * max(unrolled_steps(eqn), 1) or not is_free
    return count
