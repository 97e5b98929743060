"""Scalar expressions. Equal ones are one node, and what is constant is folded as it is built.

Nodes have the types that kernels compute in. Narrower integers and floats are held in those.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from jaxscan._compiler.errors import make_operation_count_error
from jaxscan._compiler.scalar import intervals

BOOL, I32, U32, I64, U64, F32, F64 = map(np.dtype, ("?", "i4", "u4", "i8", "u8", "f4", "f8"))
_MAX_NODES = 200_000  # A graph also has nodes that no operator keeps.

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "max", "min"})
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "rem": np.fmod,
    "abs": operator.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": operator.eq,
    "lt": operator.lt,
    "max": np.maximum,
    "min": np.minimum,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


class Barrier(enum.Enum):
    """Why a value must be kept as it is."""

    STOP_GRADIENT = enum.auto()  # It has no derivative, so a comparison of it is smooth.
    CUSTOM_DERIVATIVE = enum.auto()  # It has a rule of its own, which a built-in kernel would lose.
    ROUNDED = enum.auto()  # It must not become part of a fused multiply-add.


class Node:
    """`value` is a constant's value, an input's name, or the parameter of another operation."""

    __slots__ = ("args", "dtype", "graph", "index", "interval", "op", "value")

    def __init__(
        self, graph: Graph, op: str, args: tuple[Node, ...], dtype: np.dtype, value: Any
    ) -> None:
        self.graph, self.op, self.args, self.dtype, self.value = graph, op, args, dtype, value
        self.index = len(graph.nodes)
        self.interval = intervals.interval_of(self)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def like(self, value: Any) -> Node:
        return value if isinstance(value, Node) else self.graph.constant(value, self.dtype)

    def apply(
        self, op: str, *others: Any, dtype: np.dtype | None = None, value: Any = None
    ) -> Node:
        args = (self, *map(self.like, others))
        return self.graph.make(op, args, self.dtype if dtype is None else dtype, value)

    def __add__(self, other: Any) -> Node:
        return self.apply("or" if self.dtype == BOOL else "add", other)

    def __sub__(self, other: Any) -> Node:
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> Node:
        return self.apply("and" if self.dtype == BOOL else "mul", other)

    def multiply_add(
        self, factor: Any, addend: Any, form: str = "mul_add", tag: str | None = None
    ) -> Node:
        """Returns `self * factor + addend`, with one rounding if the graph has fused operations.

        The `form` "mul_sub" negates `addend`, and "sub_mul" the product. `tag` goes on the result.
        """
        first, second = sorted((self, self.like(factor)), key=operator.attrgetter("index"))
        is_trivial = any(x.is_constant and x.value == 1 for x in (first, second))
        if self.graph.has_fused_operations and self.dtype.kind == "f" and not is_trivial:
            return first.apply(form, second, addend, value=tag)
        product = first * second
        if form == "mul_add":
            return product.add_tagged(addend, tag)
        return product - addend if form == "mul_sub" else self.like(addend) - product

    def add_tagged(self, other: Any, tag: str | None) -> Node:
        return self.apply("add", other, value=tag) if tag else self + other

    def __truediv__(self, other: Any) -> Node:
        """For integers it truncates, and the quotient must exist."""
        return self.apply("div", other)

    def __neg__(self) -> Node:
        return self.apply("neg")

    def __and__(self, other: Any) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Any) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Any) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        return self ^ ~np.zeros((), self.dtype)

    def __lt__(self, other: Any) -> Node:
        return ~self & other if self.dtype == BOOL else self.apply("lt", other, dtype=BOOL)

    def __gt__(self, other: Any) -> Node:
        return self.like(other) < self

    def equals(self, other: Any) -> Node:
        return ~(self ^ other) if self.dtype == BOOL else self.apply("eq", other, dtype=BOOL)

    def where(self, mask: Node, other: Any) -> Node:
        """Selects this value where `mask` holds, and `other` elsewhere."""
        return self.graph.make("select", (mask, self, self.like(other)), self.dtype)

    def maximum(self, other: Any) -> Node:
        return self.apply("or" if self.dtype == BOOL else "max", other)

    def minimum(self, other: Any) -> Node:
        return self.apply("and" if self.dtype == BOOL else "min", other)

    def convert(self, dtype: np.dtype) -> Node:
        """Converts as C does, so a float must fit the integer type that it is converted to."""
        return self if dtype == self.dtype else self.apply("convert", dtype=dtype)

    def bitcast(self, dtype: np.dtype) -> Node:
        return self if dtype == self.dtype else self.apply("bitcast", dtype=dtype)

    def call(self, function: str, *others: Any) -> Node:
        """Calls a function of C's math library."""
        return self.apply("call", *others, value=function)

    def barrier(self, kind: Barrier) -> Node:
        """Returns the same value, as a node that no rewrite may look through."""
        return self if self.is_constant else self.apply("barrier", value=kind)

    def is_barrier(self, kind: Barrier) -> bool:
        return self.op == "barrier" and self.value is kind

    def magnitude(self) -> Node:
        if self.dtype.kind != "f":
            return (-self).where(self < 0, self) if self.dtype.kind == "i" else self
        return self.apply("abs")

    def conjugate(self) -> Node:
        return self


class Graph:
    def __init__(self, max_nodes: int = _MAX_NODES, has_fused_operations: bool = False) -> None:
        """A combine's graph has no fused operations, so that it can be transposed and matched."""
        self.max_nodes, self.has_fused_operations = max_nodes, has_fused_operations
        self.nodes: dict[Hashable, Node] = {}
        self.tables: dict[
            Hashable, Any
        ] = {}  # Many look-ups may share a table that is slow to make.

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        scalar = np.asarray(value).astype(dtype)
        return self._intern((dtype, scalar.tobytes()), "constant", (), dtype, scalar[()])

    def input(self, name: Hashable, dtype: np.dtype) -> Node:
        return self.make("input", (), dtype, name)

    def make(self, op: str, args: tuple[Node, ...], dtype: np.dtype, value: Any = None) -> Node:
        if op in _COMMUTATIVE and args[0].index > args[1].index:
            args = args[::-1]
        return self._simplify(op, args, dtype) or self._intern(
            (op, args, dtype, value), op, args, dtype, value
        )

    def _intern(self, key: Hashable, *fields: Any) -> Node:
        node = self.nodes.get(key)
        if node is None:
            if len(self.nodes) >= self.max_nodes:
                raise make_operation_count_error(f"over {self.max_nodes:,}", self.max_nodes // 10)
            node = self.nodes.setdefault(key, Node(self, *fields))  # Threads may share a graph.
        return node

    def _simplify(self, op: str, args: tuple[Node, ...], dtype: np.dtype) -> Node | None:
        """Applies only the identities that keep every bit, a NaN's payload aside."""
        if op == "select":
            mask, yes, no = args
            if mask.is_constant:
                return yes if mask.value else no
            return yes if yes is no else None
        if op in ("lt", "max", "min") and (result := intervals.decide(op, *args)) is not None:
            return self.constant(result, BOOL) if isinstance(result, bool) else result
        if op == "and" and (strict := _strict_comparison(*args) or _strict_comparison(*args[::-1])):
            return strict
        constants = [arg for arg in args if arg.is_constant]
        if not constants:
            return None
        if len(constants) == len(args):
            return self._fold(op, [arg.value for arg in args], dtype)
        known = constants[0]
        other = args[args[0] is known]
        if op == "mul" and known.value == 1:
            return other
        if (op, known.value) in (("max", -np.inf), ("min", np.inf)):
            return other
        if op in ("add", "or", "xor") and dtype.kind != "f" and known.value == 0:
            return other
        if op == other.op == "xor" and known in other.args:
            return other.args[other.args[0] is known]
        if dtype == BOOL and op in ("and", "or"):
            return other if op == "and" and known.value else known
        return None

    def _fold(self, op: str, values: list[Any], dtype: np.dtype) -> Node | None:
        with np.errstate(all="ignore"):
            if op in _FOLDS:
                return self.constant(_FOLDS[op](*values), dtype)
            if op in ("convert", "bitcast"):
                return self.constant(values[0] if op == "convert" else values[0].view(dtype), dtype)
        return None


def _strict_comparison(less: Node, unequal: Node) -> Node | None:
    """Returns `a < b`, if the other node is `a != b` and so follows from it."""
    if less.op != "lt" or unequal.op != "xor":
        return None
    equal, flip = sorted(unequal.args, key=lambda x: x.is_constant)
    is_implied = equal.op == "eq" and set(equal.args) == set(less.args) and flip.is_constant
    return less if is_implied else None


def unsigned(dtype: np.dtype) -> np.dtype:
    return U64 if dtype.itemsize == 8 else U32


def ancestry(roots: Iterable[Node], enters: Callable[[Node], bool] = bool) -> list[Node]:
    """Returns the roots and all that they are made of, each after its arguments."""
    pending = list(roots)
    seen = set(pending)
    while pending:
        node = pending.pop()
        for arg in node.args if enters(node) else ():
            if arg not in seen:
                seen.add(arg)
                pending.append(arg)
    return sorted(seen, key=operator.attrgetter("index"))


def inputs_of(roots: Iterable[Node]) -> list[Any]:
    return [node.value for node in ancestry(roots) if node.op == "input"]


class Substitution:
    """Copies expressions, with `replace(input)` in place of each input."""

    def __init__(self, replace: Callable[[Node], Node], into: Graph) -> None:
        self._replace, self._into = replace, into
        self._copies: dict[Node, Node] = {}

    def __call__(self, root: Node) -> Node:
        copies = self._copies
        if root in copies:
            return copies[root]
        for node in ancestry([root], lambda node: node not in copies):
            if node in copies:
                continue
            if node.args:
                args = tuple(copies[arg] for arg in node.args)
                copies[node] = self._into.make(node.op, args, node.dtype, node.value)
            elif node.is_constant:
                copies[node] = self._into.constant(node.value, node.dtype)
            else:
                copies[node] = self._replace(node)
        return copies[root]
