"""Decides which equations of a region go into which kernel.

A *fusion root* is a scan or reduction. Its *epilogue* is its results, and what follows from them
element by element, which its kernel works out as it stores. Its *prologue* is whatever leads to its
operands, back to values that XLA or another kernel has *stored*.

Kernels and XLA round a function differently, so no value is worked out by both: what XLA needs
for itself, kernels read.
"""

from __future__ import annotations

import collections
import math
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxscan._compiler.tensor.interpreter import variables
from jaxscan._fusion import equations
from jaxscan._fusion.equations import size
from jaxscan._operation import LINE_RESULTS, common_shape
from jaxscan._primitives.associative.core import associative_p
from jaxscan._primitives.builtin import builtin_p
from jaxscan._sharding import explicit

_MAX_DEPTH = 100  # A longer chain of operations is cut, because absorb.py follows it by recursion.


def _kinds(eqn: JaxprEqn) -> list[Any] | None:
    """For a root, labels each result. Those with the same label can meet in an epilogue."""
    if eqn.primitive is associative_p:
        kinds: list[Any] = list(range(len(eqn.outvars)))
    elif eqn.primitive is builtin_p:
        scan = eqn.params["operation"]
        if any(explicit.spec_of(x.aval)[d] for x in eqn.invars for d in scan.axes):
            return None
        kinds = [name in LINE_RESULTS for name in scan.dtypes]
    else:
        return None
    return kinds if all(map(size, eqn.invars)) else None


def _elements(builtin: JaxprEqn) -> int:
    return math.prod(common_shape(x.aval for x in builtin.invars))


class FusionPlan:
    def __init__(self, jaxpr: Jaxpr) -> None:
        eqns = jaxpr.eqns
        self.producers = {x: eqn for eqn in eqns for x in eqn.outvars}
        self.views = {
            eqn.outvars[0]: axes for eqn in eqns if (axes := equations.view(eqn)) is not None
        }
        self._calls = {eqn.outvars[0]: n for eqn in eqns if (n := equations.calls(eqn)) is not None}
        self._roots = {i: kinds for i, eqn in enumerate(eqns) if (kinds := _kinds(eqn))}
        self.stored: set[Var] = {*jaxpr.invars, *variables(jaxpr.outvars)}
        # Each variable of an epilogue is mapped to its root's number and its kind.
        self.epilogues: dict[Var, tuple[int, Any]] = {}

        waits_for = self._find_epilogues(eqns)
        self._find_stored(eqns)
        # An epilogue may read whatever does not wait for its root, so all of that comes first.
        self.order = [(i, eqns[i]) for i in sorted(range(len(eqns)), key=waits_for.__getitem__)]

    def _find_epilogues(self, eqns: list[JaxprEqn]) -> list[int]:
        """Returns, for each equation, the last root that it waits for."""
        waits_for: dict[Var, int] = collections.defaultdict(lambda: -1)
        depths: dict[Var, int] = collections.defaultdict(int)
        found = []
        for i, eqn in enumerate(eqns):
            given = variables(eqn.invars)
            last_root = i if i in self._roots else max((waits_for[x] for x in given), default=-1)
            found.append(last_root)
            waits_for |= dict.fromkeys(eqn.outvars, last_root)
            if i in self._roots:
                self.epilogues |= {
                    x: (i, kind) for x, kind in zip(eqn.outvars, self._roots[i], strict=True)
                }
            elif self._is_cheap(eqn):
                (made,) = eqn.outvars
                depths[made] = 1 + max((depths[x] for x in given), default=0)
                latest = [x for x in given if waits_for[x] == last_root]
                places = {self.epilogues.get(x) if size(x) == size(made) else None for x in latest}
                if depths[made] > _MAX_DEPTH:
                    depths[made] = 0
                    self.views.pop(made, None)
                    self._calls.pop(made, None)
                elif len(places) == 1 and None not in places and eqn.primitive.name != "pvary":
                    self.epilogues[made] = self.epilogues[latest[0]]
        return found

    def _is_cheap(self, eqn: JaxprEqn) -> bool:
        return any(x in self.views or x in self._calls for x in eqn.outvars)

    def _find_stored(self, eqns: list[JaxprEqn]) -> None:
        broadcast: set[Var] = set()  # Each element of these is used at several steps or lines.
        for i, eqn in reversed(list(enumerate(eqns))):
            given, made = variables(eqn.invars), eqn.outvars[0] if eqn.outvars else None
            if i in self._roots:
                # A custom scan's leaves have sizes of their own.
                group, full = i, 0 if eqn.primitive is associative_p else _elements(eqn)
            elif made is None or not self._is_cheap(eqn):
                self.stored.update(given, eqn.outvars)
                continue
            else:
                group, full = self.epilogues.get(made, (-1,))[0], size(made)
                if group < 0 and made in broadcast and self._calls.get(made):
                    self.stored.add(made)
                if made in self.stored and (group < 0 or made in self.views):
                    self.stored.update(given)
            broadcast.update(
                x for x in given if size(x) < full or (made in broadcast and i not in self._roots)
            )
            self.stored.update(x for x in given if self.epilogues.get(x, (group,))[0] != group)

    def outputs(self, root: int) -> list[Var]:
        """Returns the variables of a root's epilogue that its kernel stores."""
        return [
            x
            for x, (owner, _) in self.epilogues.items()
            if owner == root and x in self.stored and x not in self.views
        ]

    def is_profitable(self, root: int, eqn: JaxprEqn) -> bool:
        """Whether fusion removes a full-size intermediate. If not, a built-in kernel is better."""
        if root not in self._roots or eqn.primitive is associative_p:
            return root in self._roots
        full = _elements(eqn)

        def is_computed(x: Var) -> bool:
            while x in self.views and x not in self.stored:
                source = self.producers[x].invars[0]
                if size(source) != size(x) or isinstance(source, Literal):
                    return True
                x = source
            return x in self._calls and x not in self.stored

        stores = (x for x in self.outputs(root) if x not in eqn.outvars)
        loads = filter(is_computed, variables(eqn.invars))
        return any(size(x) == full for x in (*stores, *loads))
