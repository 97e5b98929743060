"""A combine function, traced on elements of one step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal, jaxpr_as_fun
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

from jaxscan import _jax_compat
from jaxscan._compiler.errors import MAX_OPERATIONS, make_operation_count_error
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.rules.evaluation import count_operations
from jaxscan._compiler.tensor.interpreter import has_custom_vjp

# ("x", i) is a leaf of the elements, and ("closure", i) an array that the function closes over.
Source = tuple[str, int]

_MAX_EMBEDDED = 4096  # A known array of up to this many elements is compiled in.
_MAX_PARAMETERS = 64  # An eager call passes this many known elements as data instead.


@dataclasses.dataclass(frozen=True, eq=False)
class Combine:
    """The jaxpr maps the closure, the earlier leaves and the later leaves to leaves."""

    jaxpr: Jaxpr
    axis: int
    names: tuple[str, ...] = ()  # These name the leaves in messages.
    primal_tangent_pairs: tuple[tuple[Source, Source], ...] = ()  # Only `dual` sets these.
    flag: int | None = None  # This leaf has the resets, at which nothing is combined.
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Combine({len(self.leaves)} leaves, axis={self.axis})"

    @property
    def leaves(self) -> list[ShapedArray]:
        return list(self.jaxpr.in_avals[len(self.jaxpr.in_avals) - len(self.jaxpr.out_avals) :])

    @property
    def closure(self) -> list[ShapedArray]:
        return list(self.jaxpr.in_avals[: -2 * len(self.jaxpr.out_avals)])

    def __call__(
        self, closure: Sequence[Array], earlier: Sequence[Array], later: Sequence[Array]
    ) -> list[Array]:
        return list(jaxpr_as_fun(self.jaxpr)(*closure, *earlier, *later))

    @functools.cached_property
    def has_custom_vjp(self) -> bool:
        return has_custom_vjp(self.jaxpr)

    def jvp(self, function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
        """Acts as `jax.jvp` with `has_aux`, for a function that calls this combine.

        A `custom_vjp` has no forward mode, so the reverse one is then transposed.
        """
        if not self.has_custom_vjp:
            return jax.jvp(function, primals, tangents, has_aux=True)
        results, pullback, aux = jax.vjp(function, *primals, has_aux=True)
        return results, jax.linear_transpose(pullback, results)(tuple(tangents))[0], aux

    def restricted(
        self, active: Collection[Source], *groups: Sequence[Array]
    ) -> tuple[Callable[..., tuple[list[Array], list[Array]]], list[dict[int, Array]]]:
        """Returns the combine as a function of the active arrays alone, and those arrays.

        `groups` are the closure, the earlier leaves and the later ones. The function returns the
        active leaves of the result, and then all of them.
        """

        def function(*chosen: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            pairs = zip(chosen, groups, strict=True)
            results = self(*([new.get(i, x) for i, x in enumerate(old)] for new, old in pairs))
            return [results[i] for kind, i in active if kind == "x"], results

        return function, [
            {i: group[i] for which, i in active if which == kind}
            for kind, group in zip(("closure", "x", "x"), groups, strict=True)
        ]

    def without_axis(self, closure: Sequence[Array], *pair: Sequence[Array]) -> list[Array]:
        """Combines an earlier state and a later one, whose leaves lack the axis of the steps."""
        earlier, later = ([jnp.expand_dims(x, self.axis) for x in side] for side in pair)
        return [x.squeeze(self.axis) for x in self(closure, earlier, later)]

    def on_steps(self, closure: Sequence[Array]) -> Callable[[Any, Any], list[Array]]:
        """Returns the combine as a function of any number of steps."""
        return jax.vmap(functools.partial(self.without_axis, closure), self.axis, self.axis)


def check_length(jaxpr: Jaxpr) -> None:
    """Refuses a very long combine at once. Inferring its batch axes would take many seconds.

    An equation is usually one scalar operation or more. The margin is for those that fold away.
    """
    count = count_operations(jaxpr)
    if count > 2 * MAX_OPERATIONS:
        raise make_operation_count_error(f"about {count:,}")


def one_step(aval: ShapedArray, axis: int) -> ShapedArray:
    """Returns the type of a single step of a leaf."""
    spec = [None if d == axis else axes for d, axes in enumerate(aval.sharding.spec)]
    return aval.update(
        shape=(*aval.shape[:axis], 1, *aval.shape[axis + 1 :]),
        sharding=aval.sharding.update(spec=PartitionSpec(*spec)),
        weak_type=False,
    )


def _snapshot(closed: Jaxpr) -> Jaxpr:
    """Copies its NumPy arrays, which may have changed by the time that it is differentiated."""

    def copy(value: Any) -> Any:
        return np.array(value) if isinstance(value, np.ndarray) else value

    def atom(x: Any) -> Any:
        return Literal(copy(x.val), x.aval) if isinstance(x, Literal) else x

    eqns = [eqn.replace(invars=list(map(atom, eqn.invars))) for eqn in closed.eqns]
    return Jaxpr(closed.replace(eqns=eqns), list(map(copy, closed.consts)))


def _parameters(known: dict[int, Any]) -> set[int]:
    """Finds the known arrays that may well differ in the next call, such as a rate or a modulus.

    Under `jit` there are none, as JAX too compiles again for each, and constants are faster. Nor
    are there under a transfer guard, which would object to their being sent to the device.
    """
    candidates = [
        i
        for i, x in known.items()
        if x.size == 1 or jnp.issubdtype(x.dtype, jnp.inexact)
        if not any(jax.typeof(x).sharding.spec)
    ]
    guard = _jax_compat.setting("jax_transfer_guard_host_to_device")
    if not candidates or guard not in (None, "allow") or _jax_compat.is_tracing():
        return set()
    candidates.sort(key=lambda i: known[i].size)
    totals = np.cumsum([known[i].size for i in candidates])
    pairs = zip(candidates, totals, strict=True)
    return {i for i, total in pairs if known[i].size > 0 and total <= _MAX_PARAMETERS}


def trace(
    function: Callable[[Any, Any], Any],
    leaves: Sequence[Array],
    axis: int,
    names: tuple[str, ...],
    fits_in_state: Callable[[Combine], bool],
) -> tuple[Combine, list[Array]]:
    """Returns the combine, and the arrays that `function` closes over which are not compiled in.

    Those are the traced and the large ones, and the likely parameters if the state has room for
    them. Raises Unsupported.
    """
    avals = [one_step(jax.typeof(x), axis) for x in leaves]
    # A new function each time: JAX caches traces by identity, and this one may read changing state.
    closed = jax.make_jaxpr(lambda x, y: function(x, y))(avals, avals)
    check_length(closed)
    closed = _snapshot(closed)
    known: dict[int, Any] = {
        i: x
        for i, x in enumerate(closed.consts)
        if not isinstance(x, jax.core.Tracer)
        and jnp.size(x) <= _MAX_EMBEDDED
        and getattr(x, "is_fully_addressable", True)
    }

    def embedding(embedded: Collection[int]) -> tuple[Combine, list[Array]]:
        # On the host, a parameter can go with elements that are on any device.
        closure = [
            jax.device_get(x) if i in known else x
            for i, x in enumerate(closed.consts)
            if i not in embedded
        ]
        if not closure:
            return Combine(closed, axis, names), []

        def explicit(closure: list[Array], earlier: Any, later: Any) -> Any:
            given = iter(closure)
            consts = [known[i] if i in embedded else next(given) for i in range(len(closed.consts))]
            return jax.core.eval_jaxpr(closed, consts, *earlier, *later)

        types = list(map(jax.typeof, closure))
        return Combine(jax.make_jaxpr(explicit)(types, avals, avals), axis, names), closure

    if parameters := _parameters(known):
        combine, closure = embedding(known.keys() - parameters)
        if fits_in_state(combine):
            return combine, closure
    return embedding(known)


@memoised
def _dependencies(combine: Combine) -> list[set[Source]]:
    """Lists what each leaf of the result is computed from."""
    count = len(combine.leaves)
    sources = [("closure", i) for i in range(len(combine.closure))]
    sources += 2 * [("x", i) for i in range(count)]
    found = []
    for leaf in range(count):
        _, used = partial_eval.dce_jaxpr(combine.jaxpr, [i == leaf for i in range(count)])
        found.append({source for source, flag in zip(sources, used, strict=True) if flag})
    return found


def affected_by(
    combine: Combine, sources: Collection[Source], kind: Any = jnp.inexact
) -> tuple[Source, ...]:
    """Returns the sources, and the leaves of that kind that change with them over a scan."""
    found = set(sources)
    while more := {
        ("x", i)
        for i, (aval, needs) in enumerate(zip(combine.leaves, _dependencies(combine), strict=True))
        if ("x", i) not in found and needs & found and jnp.issubdtype(aval.dtype, kind)
    }:
        found |= more
    return tuple(sorted(found))


@memoised
def dual(combine: Combine, active: tuple[Source, ...]) -> Combine:
    """Returns the combine of values with their tangents, which is associative too.

    `active` must include all that it affects. The tangents come after the leaves and the closure.
    """
    avals = {"x": combine.leaves, "closure": combine.closure}
    varied = {kind: [i for role, i in active if role == kind] for kind in avals}
    kinds = ("closure", "x", "x")

    def both(*groups: list[Array]) -> list[Array]:
        primals = [group[: len(avals[kind])] for kind, group in zip(kinds, groups, strict=True)]
        tangents = [
            dict(zip(varied[kind], group[len(avals[kind]) :], strict=True))
            for kind, group in zip(kinds, groups, strict=True)
        ]
        _, derived, results = combine.jvp(*combine.restricted(active, *primals), tangents)
        return results + derived

    doubled = {kind: arrays + [arrays[i] for i in varied[kind]] for kind, arrays in avals.items()}
    primal_tangent_pairs = tuple(
        ((kind, i), (kind, place))
        for kind, arrays in avals.items()
        for place, i in enumerate(varied[kind], len(arrays))
    )
    jaxpr = jax.make_jaxpr(both)(*(doubled[kind] for kind in kinds))
    return Combine(jaxpr, combine.axis, combine.names, primal_tangent_pairs, combine.flag)
