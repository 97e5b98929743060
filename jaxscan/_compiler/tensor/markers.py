"""Identity equations that carry a decision about a step through JAX's transforms.

The forward, tangent and backward kernels of one loop are compiled from different jaxprs, each
without the equations that it does not need. A decision that depends on the whole step is therefore
made once, and recorded in the jaxpr.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params, no_effects
from jax.interpreters import ad, batching, mlir

from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.interpreter import variables

ADDITIONS = ("add", "add_any", "sub")
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


class Marker(enum.Enum):
    ROUNDED = enum.auto()  # A product that must not become part of a fused multiply-add.
    COTANGENT = enum.auto()  # Sums of values that depend on it may be reassociated.


marker_p = Primitive("jaxscan_marker")


def _compute_jvp(primals: Any, tangents: Any, *, marker: Marker) -> tuple[Array, Array]:
    (tangent,) = tangents
    tangent = mark_cotangent(tangent) if marker is Marker.COTANGENT else tangent
    return marker_p.bind(*primals, marker=marker), tangent


marker_p.def_impl(lambda x, marker: x)
marker_p.def_abstract_eval(lambda x, marker: x)
mlir.register_lowering(marker_p, lambda ctx, x, marker: [x])
batching.defvectorized(marker_p)
ad.primitive_jvps[marker_p] = _compute_jvp
ad.primitive_transposes[marker_p] = lambda cotangent, x, marker: [cotangent]


def mark_cotangent(x: Array) -> Array:
    return marker_p.bind(x, marker=Marker.COTANGENT)


def is_product(primitive: str, params: dict[str, Any]) -> bool:
    return primitive in ("mul", "square") or (primitive == "integer_pow" and params["y"] == 2)


def mark_rounded_products(jaxpr: Jaxpr, carries: Collection[Var], merges_equal: bool) -> Jaxpr:
    """Marks each product that an addition must not absorb, in a jaxpr and in those that it calls.

    A product is fused only into its single use, so that all uses of a value see the same bits. Of
    two products in one addition, one that depends on `carries` is fused, to shorten the step.
    With `merges_equal`, a product that is computed twice counts as one value.
    """
    scope = _Scope(jaxpr, list(jaxpr.invars), {}, collections.Counter(), merges_equal)
    return scope.insert_markers(carries)


class _Scope:
    """A jaxpr at one call site. Values that are known to be equal have one key, in all scopes."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        argument_keys: Sequence[Hashable],
        numbers: dict[Hashable, int],
        use_counts: collections.Counter[Hashable],
        merges_equal: bool,
    ) -> None:
        self.jaxpr, self.use_counts = jaxpr, use_counts
        self.keys: dict[Var, Hashable] = dict(zip(jaxpr.invars, argument_keys, strict=True))
        self.callees: dict[tuple[int, Jaxpr], _Scope] = {}  # By the index of the equation.
        for index, eqn in enumerate(jaxpr.eqns):
            name, operands = eqn.primitive.name, list(map(self.get_key, eqn.invars))
            for callee in jaxprs_in_params(eqn.params):
                is_direct = name != "scan" and len(callee.invars) == len(operands)
                arguments = operands if is_direct else [object() for _ in callee.invars]
                merges = merges_equal or name in _CUSTOM_CALLS
                self.callees[index, callee] = _Scope(callee, arguments, numbers, use_counts, merges)
            use_counts.update(operands)
            expression: Hashable = (
                name,
                *((k, _make_hashable(x)) for k, x in eqn.params.items()),
                *operands,
            )
            if is_product(name, eqn.params):
                expression = (frozenset(operands), eqn.outvars[0].aval.dtype)
            for i, x in enumerate(eqn.outvars):
                key = (expression, i) if merges_equal else object()
                self.keys[x] = numbers.setdefault(key, len(numbers))
        use_counts.update(map(self.get_key, jaxpr.outvars))

    def get_key(self, atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return np.asarray(atom.val).tobytes()
        return self.keys.get(atom, atom)

    def insert_markers(self, carries: Collection[Var]) -> Jaxpr:
        rounded, eqns = self._find_rounded_values(carries), []
        for index, eqn in enumerate(self.jaxpr.eqns):
            eqn = self._mark_callees(index, eqn)
            renamed = {x: Var(x.aval) for x in eqn.outvars if x in rounded}
            eqns.append(
                eqn.replace(outvars=[renamed.get(x, x) for x in eqn.outvars]) if renamed else eqn
            )
            marker = {
                "primitive": marker_p,
                "params": {"marker": Marker.ROUNDED},
                "effects": no_effects,
            }
            eqns += (eqn.replace(invars=[y], outvars=[x], **marker) for x, y in renamed.items())
        is_unchanged = list(map(id, eqns)) == list(map(id, self.jaxpr.eqns))
        return self.jaxpr if is_unchanged else self.jaxpr.replace(eqns=eqns)

    def _mark_callees(self, index: int, eqn: JaxprEqn) -> JaxprEqn:
        def mark_parameter(value: Any) -> Any:
            if isinstance(value, Jaxpr):
                return self.callees[index, value].insert_markers(value.invars)
            if type(value) is tuple:  # The branches of a `cond`.
                marked = tuple(map(mark_parameter, value))
                return value if list(map(id, marked)) == list(map(id, value)) else marked
            return value

        params = {name: mark_parameter(value) for name, value in eqn.params.items()}
        is_unchanged = all(params[name] is value for name, value in eqn.params.items())
        return eqn if is_unchanged else eqn.replace(params=params)

    def _find_rounded_values(self, carries: Collection[Var]) -> set[Var]:
        """JAX's transforms may inline a call, so no product is fused across one."""
        products: set[Var] = set()
        carried, rounded = set(carries), set()
        for eqn in self.jaxpr.eqns:
            name, operands = eqn.primitive.name, variables(eqn.invars)
            candidates = [x for x in operands if x in products]
            if any(True for _ in jaxprs_in_params(eqn.params)):
                rounded.update(candidates)
            elif name in (*ADDITIONS, "reduce_sum"):
                rounded.update(x for x in candidates if self.use_counts[self.keys[x]] > 1)
                if len(candidates) == 2 and rounded.isdisjoint(candidates):
                    rounded.add(min(candidates, key=carried.__contains__))
            if not carried.isdisjoint(operands):
                carried.update(eqn.outvars)
            results = (x for x in eqn.outvars if is_inexact(x.aval))
            if name in _CUSTOM_CALLS:  # Its derivative rule may end in a product.
                rounded.update(results)
            elif is_product(name, eqn.params):
                products.update(results)
        return rounded | products.intersection(variables(self.jaxpr.outvars))


def _make_hashable(value: Any) -> Hashable:
    """In JAX 0.11.2, `custom_root` has a parameter with no hash. It then equals only itself."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
