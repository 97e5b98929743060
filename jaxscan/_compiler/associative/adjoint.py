"""The backward pass of a scan, which is one more operator, run against the scan's direction.

With y[t] = f(y[t-1], x[t]) and g the cotangent of y, let u[t] be what step t hands to y[t-1]:

    (u[t], dx[t]) = vjp(f, y[t-1], x[t]) (u[t+1] + g[t])

Over a stretch of steps, u leaves as an affine function of the u that enters, and the operator's
state is that function: an offset, and a linear part in one of two forms.

- *Implicit*: the y that enters the stretch, and the fold of its x. By associativity the linear part
  is the VJP of one combine of those two. For k scalars that is 3 k of state, not k^2.
- *Explicit*: the nonzeros of the Jacobian. At a tie in a maximum, the one combine could favour
  another input than the single steps do, and gradient would be lost or counted twice. So a combine
  that is not smooth (max, min) takes this form.

Beside the scan's own inputs, the operator reads ("y", i), ("d_out", i) and ("d_final", i). It
writes ("d_x", i), ("d_closure", i) and ("d_initial", i) for every batch element, and the caller
sums over those that share an array.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxscan._compiler.associative.combine import Combine, Source, affected_by, dual
from jaxscan._compiler.associative.program import (
    Builder,
    Name,
    Program,
    dependency_closure,
    group_by_batch_axes,
    within_limit,
)
from jaxscan._compiler.associative.scalars import Key, Scalars, scalarise
from jaxscan._compiler.associative.transpose import LinearMap
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.graph import BOOL, F32, Barrier, Node, Substitution, ancestry

Vector = dict[Key, Node]  # Zeros are left out.
Reader = Callable[[Key], Node]


def source_of(name: Name) -> Source:
    return ("closure" if name[0] == "closure" else "x", name[1])


def linearised(combine: Combine, wanted: Collection[Name]) -> Combine:
    return dual(combine, affected_by(combine, set(map(source_of, wanted))))


@memoised
def backward(combine: Combine, present: frozenset[Name], wanted: tuple[Name, ...]) -> list[Program]:
    """Returns operators whose results sum to the cotangents of `wanted`. They may read any y."""
    both = linearised(combine, wanted)
    scalars, tangent_of = scalarise(both), dict(both.primal_tangent_pairs)
    given = sorted(
        n for n in present if n[0] in ("d_out", "d_final") and source_of(n) in tangent_of
    )
    shared = {name for name in present if not name[0].startswith("d_")}
    shared |= {("y", i) for i in range(len(combine.leaves))}
    programs = [
        _Adjoint(scalars, tangent_of, shared | set(names), names, combine.flag).program(wanted)
        for names in group_by_batch_axes(scalars, given)
    ]
    return within_limit([program for program in programs if program.outputs])


class _Adjoint:
    """Builds the operator. It runs backwards, so its earlier state belongs to the later steps.

    Its keys are ("u", key), and ("y", key) and ("x", key) or else ("jacobian", row, column).
    """

    def __init__(
        self,
        scalars: Scalars,
        tangent_of: dict[Source, Source],
        present: set[Name],
        given: list[Name],
        flag: int | None,
    ) -> None:
        self.scalars, self.present, self.given = scalars, present, given
        self.builder = Builder(scalars, present)
        self.tangent_of, self.flag = tangent_of, flag
        self.primals = {tangent: primal for primal, tangent in tangent_of.items()}

        seeds = [key for name in given for key in scalars.keys(tangent_of[source_of(name)])]
        tangents = dependency_closure(
            seeds, scalars.results.__getitem__, ["earlier"], self.is_tangent
        )
        self.roots = {self.primal(key): node for key, node in tangents.items()}
        self.linear = LinearMap(tangents.values(), lambda node: self.is_tangent(node.value[1]))
        self.explicit = _is_nonsmooth([scalars.results[key] for key in self.roots])
        self.starts = any(role == "initial" for role, _ in present)
        self.last = scalars.graph.input(("last",), BOOL)
        self.at_step = self.at(self.previous, self.builder.element)

    def is_tangent(self, key: Key) -> bool:
        return key[0] in self.primals

    def primal(self, key: Key) -> Key:
        return self.primals[key[0]], key[1]

    def state(self, side: str, *key: Any) -> Node:
        return self.scalars.graph.input((side, key), self.scalars.results[key[1]].dtype)

    def conjugated(self, key: Key, x: Node) -> Node:
        """JAX's cotangent of a complex number is the conjugate of its parts' gradients."""
        return -x if self.scalars.shapes[key[0]].dtype.kind == "c" and key[1] % 2 else x

    def cotangent(self, role: str) -> Vector:
        return {
            key: self.conjugated(key, self.builder.read(role, key, per_line=role == "d_final"))
            for key in self.roots
            if (role, key[0][1]) in self.present
        }

    def previous(self, key: Key) -> Node:
        y = self.builder.read("y", key, how="next")
        return self.builder.initial(key).where(self.last, y) if self.starts else y

    def at(self, earlier: Reader, later: Reader) -> Substitution:
        readers = {"earlier": earlier, "later": later}
        return Substitution(lambda x: readers[x.value[0]](x.value[1]), self.scalars.graph)

    def pullback(self, vector: Vector, at: Substitution) -> dict[str, Vector]:
        """Returns the cotangents of the combine's "earlier" and "later" arguments."""
        sides: dict[str, Vector] = {"earlier": {}, "later": {}}
        pairs = ((self.roots[key], value) for key, value in vector.items())
        for node, value in self.linear.pullback(pairs, at).items():
            side, key = node.value
            sides[side][self.primal(key)] = value
        return sides

    @functools.cached_property
    def jacobian(self) -> dict[Key, Vector]:
        """One step's Jacobian by columns, with explicit zeros where a product of steps fills in."""
        columns = {
            key: self.pullback({key: self.builder.zero(key).like(1)}, self.at_step)["earlier"]
            for key in self.roots
        }
        for middle, rows in columns.items():
            for column in columns.values():
                if middle in column:
                    column |= {row: self.builder.zero(row) for row in rows if row not in column}
        return columns

    def apply(self, vector: Vector) -> Vector:
        """Applies the linear part of the later state to a vector."""
        if not self.explicit:
            y, x = (functools.partial(self.state, "later", part) for part in ("y", "x"))
            return self.pullback(vector, self.at(y, x))["earlier"]
        result: Vector = {}
        for column, value in vector.items():
            for row in self.jacobian[column]:
                entry = self.state("later", "jacobian", row, column)
                _accumulate(result, {row: entry * value.convert(entry.dtype)})
        return result

    def program(self, wanted: tuple[Name, ...]) -> Program:
        builder, zero = self.builder, self.builder.zero
        g = self.cotangent("d_out")
        entering = {key: self.state("state", "u", key) for key in self.roots}
        self.write(wanted, _accumulate(dict(entering), g), entering)
        offset = self.pullback(g, self.at_step)["earlier"]
        carried = self.apply({key: self.state("earlier", "u", key) for key in self.roots})
        folded = self.at(*(functools.partial(self.state, s, "x") for s in ("later", "earlier")))

        @functools.cache
        def product(column: Key) -> Vector:
            rows = self.jacobian[column]
            return self.apply({row: self.state("earlier", "jacobian", row, column) for row in rows})

        def load(name: tuple[Any, ...]) -> Node:
            part, key = name[:2]
            if part == "jacobian":
                return self.jacobian[name[2]][key]
            if part == "u":
                return offset.get(key, zero(key))
            return self.previous(key) if part == "y" else builder.element(key)

        def combine(name: tuple[Any, ...]) -> Node:
            part, key = name[:2]
            if part == "jacobian":
                return product(name[2]).get(key, zero(key))
            if part == "x":
                return folded(self.scalars.results[key])
            later = self.state("later", *name)
            return later + carried[key] if part == "u" and key in carried else later

        def initial(name: tuple[Any, ...]) -> Node:
            return final.get(name[1], zero(name[1])) if name[0] == "u" else zero(name[1])

        final = self.cotangent("d_final")
        domain = source_of(self.given[0])
        return builder.finish(domain, load, initial if final else None, combine, backward=True)

    def write(self, wanted: tuple[Name, ...], total: Vector, leaving: Vector) -> None:
        """`total` is the cotangent of a step's y, and `leaving` the u at the end of the line."""
        per_step = self.pullback(total, self.at_step)["later"]
        if not self.starts:  # The first step is no combine, but a copy.
            per_step = {
                key: total.get(key, self.builder.zero(key)).where(self.last, per_step.get(key, 0))
                for key in {**per_step, **total}
            }
        if self.flag is not None:  # The combine's result is dropped, and 0 times its NaN is no 0.
            flags = map(self.builder.element, self.scalars.keys(("x", self.flag)))
            reset = functools.reduce(operator.and_, flags)
            per_step |= {
                key: x.where(~reset, 0) for key, x in per_step.items() if key[0][0] == "closure"
            }
        batch_axes = self.scalars.shapes[source_of(self.given[0])].batch_axes
        for role, i in wanted:
            source = source_of((role, i))
            keys, values = self.scalars.keys(source), leaving if role == "initial" else per_step
            if values.keys().isdisjoint(keys):
                continue
            port = self.builder.port(f"d_{role}", source, role == "initial")
            summed = role == "closure" or port.factored.batch_axes != batch_axes
            self.builder.write(
                port,
                [self.conjugated(key, values.get(key, self.builder.zero(key))) for key in keys],
                F32 if summed and port.factored.dtype in dtypes.HALVES else None,
            )


def _accumulate(sums: Vector, terms: Mapping[Key, Node]) -> Vector:
    for key, term in terms.items():
        sums[key] = sums[key] + term if key in sums else term
    return sums


def _is_nonsmooth(roots: list[Node]) -> bool:
    """Whether the result may hinge on which of two floats is the greater."""

    def is_stopped(node: Node) -> bool:
        return node.is_barrier(Barrier.STOP_GRADIENT)

    def is_comparison(node: Node) -> bool:
        moving = [
            x for x in node.args if x.dtype.kind == "f" and not (x.is_constant or is_stopped(x))
        ]
        return len(moving) >= {"max": 1, "min": 1, "lt": 2}.get(node.op, 4)

    return any(map(is_comparison, ancestry(roots, lambda node: not is_stopped(node))))
