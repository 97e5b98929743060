"""Transposes the linear part of a scalar graph: reverse mode, from JAX's own forward mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.scalar.graph import Node, ancestry


class LinearMap:
    """The map from the inputs that are `is_linear` to `roots`. The rest are its coefficients."""

    def __init__(self, roots: Iterable[Node], is_linear: Callable[[Node], bool]) -> None:
        self._linear: dict[Node, None] = {}
        for node in ancestry(roots):
            if is_linear(node) if node.op == "input" else any(map(self._has, node.args)):
                self._linear[node] = None

    def _has(self, node: Node) -> bool:
        return node in self._linear

    def pullback(
        self, cotangents: Iterable[tuple[Node, Node]], at: Callable[[Node], Node]
    ) -> dict[Node, Node]:
        """Maps (root, cotangent) pairs to the inputs' cotangents, leaving out those that are 0.

        `at` evaluates a coefficient at the point of linearisation.
        """
        sums: dict[Node, Node] = {}

        def add(terms: Iterable[tuple[Node, Node]]) -> None:
            for node, term in terms:
                if self._has(node) and not (term.is_constant and term.value == 0):
                    sums[node] = sums[node] + term if node in sums else term

        add(cotangents)
        for node in reversed(self._linear):
            if node.args and node in sums:
                add(self._terms(node, sums.pop(node), at))
        return sums

    def _terms(
        self, node: Node, ct: Node, at: Callable[[Node], Node]
    ) -> Iterator[tuple[Node, Node]]:
        first, *rest = node.args
        if node.op in ("add", "sub"):
            yield from ((first, ct), (rest[0], ct if node.op == "add" else -ct))
        elif node.op == "neg":
            yield first, -ct
        elif node.op == "mul" and not all(map(self._has, node.args)):
            linear, factor = node.args if self._has(first) else node.args[::-1]
            yield linear, ct * at(factor)
        elif node.op == "div" and not self._has(rest[0]):
            yield first, ct / at(rest[0])
        elif node.op == "select" and not self._has(first):
            yield rest[0], ct.where(at(first), 0)
            yield rest[1], ct.like(0).where(at(first), ct)
        elif node.op in ("convert", "round_to", "barrier") and node.dtype.kind == "f":
            yield first, ct.convert(first.dtype)
        else:
            raise Unsupported(
                "a JVP rule in the combine is not linear in its tangents",
                "In its `custom_jvp`, only add, select and scale the tangents",
            )
