"""Computes lazy arrays into memory. It lays out that memory, and chooses the lanes of each nest."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxscan._compiler.errors import ANY_ARRAY, TooLarge, make_array_size_error
from jaxscan._compiler.kernel.arrays import (
    Access,
    Lazy,
    Local,
    Shape,
    Stored,
    accesses_in,
    substitute,
)
from jaxscan._compiler.kernel.ir import (
    LANES,
    Fold,
    Nest,
    Statement,
    Store,
    Transfer,
    Transposition,
    aligned,
    transposition_cost,
)
from jaxscan._compiler.kernel.program import (
    FUNCTIONS,
    INVARIANT_ROLES,
    decode,
    encode,
    stored_type,
    word_type,
)
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.graph import BOOL, U32, Graph, Node
from jaxscan._compiler.tensor.analysis import Analysis, ArrayType
from jaxscan._compiler.tensor.step import Name

MAX_STORED = 2**18  # One problem may have this many scalars of an array in memory.
_MAX_STATEMENTS = 1_000  # A hundred take about a second to compile.
_ALWAYS_PADDED = 1024  # An operand's rows are padded if it then has at most this many words.
# An array of more words than this outgrows a CPU's first cache. If its rows are a multiple of the
# second number apart, a column falls into a few of the cache's sets, and evicts itself.
_CACHED_WORDS, _CONFLICTING_PITCH = 2**13, 128


def _held(dtype: np.dtype) -> np.dtype:
    return U32 if dtype == BOOL else dtypes.held_in(dtype)


def _words(value: Lazy) -> list[Node]:
    return [encode(x, BOOL) if x.dtype == BOOL else x for x in value.parts]


class Builder:
    """Collects the statements of one kernel. They go to the function that is named `function`."""

    def __init__(self, analysis: Analysis, platform: str) -> None:
        self.analysis, self.platform, self.graph = (
            analysis,
            platform,
            Graph(has_fused_operations=True),
        )
        self.functions: dict[str, list[Statement]] = {name: [] for name in FUNCTIONS}
        self.function, self._is_fixed = "step", False
        self.arrays: dict[Name, ArrayType] = {}
        self.images: dict[Name, Stored] = {}  # Each has the words of an operand or a result.
        self._made: dict[Any, Any] = {}
        self._transposed: dict[Any, Access] = {}

    @contextlib.contextmanager
    def inside(self, function: str, is_fixed: bool = False) -> Iterator[None]:
        before = self.function, self._is_fixed
        self.function, self._is_fixed = function, is_fixed
        try:
            yield
        finally:
            self.function, self._is_fixed = before

    def hoisted_if(self, is_fixed: bool) -> contextlib.AbstractContextManager[None]:
        """Work on values that no step changes is done once, before the first."""
        return self.inside("start", True) if is_fixed else contextlib.nullcontext()

    def append(self, statement: Statement) -> None:
        self.functions[self.function].append(statement)
        if sum(map(len, self.functions.values())) > _MAX_STATEMENTS:
            remedy = "Apply operations to whole arrays, and not to their slices one by one"
            raise TooLarge(
                "one step takes too many loops over its arrays", remedy, limit=_MAX_STATEMENTS
            )

    def _pitch(self, rows: int, columns: int) -> int:
        """Spreads the words of a column over CUDA's banks, or over the sets of a CPU's cache."""
        if self.platform != "cpu":
            return columns | 1
        pitch = aligned(columns, LANES)
        conflicts = rows * pitch > _CACHED_WORDS and pitch % _CONFLICTING_PITCH == 0
        return pitch + LANES * conflicts

    def _local(self, dtype: np.dtype, rows: int, columns: int, pitch: int) -> Local:
        if rows * columns > MAX_STORED:
            raise make_array_size_error(rows * columns, ANY_ARRAY, MAX_STORED)
        return Local(dtype, rows, columns, pitch, self._is_fixed)

    def new(
        self, shape: Shape, dtype: np.dtype, fastest: int | None = None, is_dense: bool = False
    ) -> Stored:
        """Returns memory for an array, with adjacent words along the axis `fastest`."""
        if fastest is None and shape:
            fastest = max(reversed(range(len(shape))), key=lambda d: self._filling(shape[d]))
        columns = 1 if fastest is None else shape[fastest]
        rows = math.prod(shape) // columns
        pitch = columns if is_dense else self._pitch(rows, columns)
        strides, count = _strides(shape, fastest, pitch), dtypes.part_count(dtype)
        made = [self._local(_held(dtype), rows, columns, pitch) for _ in range(count)]
        return Stored(shape, dtype, [Access(x, 0, strides) for x in made])

    def _filling(self, columns: int) -> float:
        """Says how well an axis fills the lanes. Half is as good as all, to keep axes in order."""
        return (
            min(columns / aligned(columns, LANES), 0.5)
            if self.platform == "cpu"
            else min(columns, 2)
        )

    def read(self, stored: Stored) -> Lazy:
        nodes = [self.graph.input(x, x.local.dtype) for x in stored.accesses]
        nodes = [decode(x, BOOL) for x in nodes] if stored.dtype == BOOL else nodes
        return Lazy(stored.shape, stored.dtype, dtypes.join_parts(nodes, stored.dtype)[0])

    def write(self, target: Stored, value: Lazy) -> None:
        self.run(Nest(target.shape, list(map(Store, target.accesses, _words(value)))))

    def copy(self, value: Lazy, fastest: int | None = None, is_dense: bool = False) -> Stored:
        """Computes an array into new memory. By default it lies as is cheapest."""
        if fastest is None:
            trial = self.new(value.shape, value.dtype)
            nest = Nest(
                value.shape,
                [
                    Store(_anywhere(x), y)
                    for x, y in zip(trial.accesses, _words(value), strict=True)
                ],
            )
            fastest = self._with_best_lanes(nest).lanes
        stored = self.new(value.shape, value.dtype, fastest, is_dense)
        self.write(stored, value)
        return stored

    def store(self, value: Lazy) -> Lazy:
        """Returns the same array, which then costs only loads. What is broadcast is stored once."""
        if not value.cost or not value.accesses:
            return value
        key = value.distinct_shape, value.dtype, value.scalar, value.is_fixed or self.function
        if key not in self._made:
            with self.hoisted_if(value.is_fixed):
                distinct = Lazy(value.distinct_shape, value.dtype, value.scalar)
                self._made[key] = self.read(self.copy(distinct)).scalar
        return value.holding(self._made[key])

    def operands(self, values: Sequence[Lazy]) -> list[Lazy]:
        """Stores those of a nest's operands that it would otherwise compute many times.

        They must have the nest's shape.
        """
        size = math.prod(map(max, zip(*(x.distinct_shape for x in values), strict=True)))
        varies = not all(x.is_fixed for x in values)
        return [
            self.store(x)
            if (x.distinct_size < size or (varies and x.is_fixed)) and x.distinct_size <= MAX_STORED
            else x
            for x in values
        ]

    def total(self, kind: str, dtype: np.dtype) -> Any:
        """Returns the scalar that stands for one of a fold's totals."""
        count, held = dtypes.part_count(dtype), dtypes.held_in(dtype)
        return dtypes.join_parts([self.graph.input((kind, i), held) for i in range(count)], dtype)[
            0
        ]

    def fold(
        self,
        shape: Shape,
        dims: Sequence[int],
        identity: Lazy,
        update: Callable[[Any], Any],
        merge: Callable[[Any, Any], Any],
        wanted: int | None = None,
        partial_count: int | None = None,
    ) -> Lazy:
        """Folds along some axes of a shape. `update` adds the term at an element to a total.

        The result will have to be transposed, unless its words are adjacent along `wanted`.
        `Fold` describes `partial_count`.
        """
        dtype, kept = identity.dtype, [d for d in range(len(shape)) if d not in dims]
        total, other = self.total("total", dtype), self.total("other", dtype)
        finished = _words(identity.holding(dtypes.wrap(total, dtype)))
        fold = Fold(
            tuple(dims),
            identity.parts,
            parts(update(total)),
            parts(merge(total, other)),
            [],
            partial_count,
        )
        lanes = self._with_best_lanes(
            Nest(shape, [], fold), None if wanted is None else kept[wanted]
        ).lanes
        fastest = kept.index(lanes) if lanes in kept else wanted
        result = self.new(tuple(shape[d] for d in kept), dtype, fastest)
        targets = [x.along(kept, len(shape)) for x in result.accesses]
        self.run(Nest(shape, [], fold._replace(results=list(map(Store, targets, finished)))), lanes)
        return self.read(result)

    def in_order(
        self,
        target: Stored,
        value: Lazy,
        dims: Sequence[int],
        offset: Node | None = None,
        identity: Lazy | None = None,
    ) -> None:
        """Is like `write`, but takes the elements along some axes in order.

        With an `identity`, the value is a running total, and may be made of the one before it.
        """
        stores = [Store(x, y, offset) for x, y in zip(target.accesses, _words(value), strict=True)]
        unused = [self.graph.constant(0, U32)]
        totals = (identity.parts, value.parts) if identity else (unused, unused)
        self.run(Nest(target.shape, stores, Fold(tuple(sorted(dims)), *totals, [], [], 1)))

    def run(self, nest: Nest, lanes: int | None = None) -> None:
        nest = (
            self._with_best_lanes(nest) if lanes is None else dataclasses.replace(nest, lanes=lanes)
        )
        copies = {x: self._adjacent(nest, x) for x in self._strided(nest)}

        def changed(nodes: Sequence[Node]) -> list[Node]:
            return substitute(nodes, lambda x: copies.get(x, x)) if copies else list(nodes)

        stores = [
            Store(x.target, *changed([x.value, x.offset] if x.offset else [x.value]))
            for x in nest.stores
        ]
        fold = nest.fold and nest.fold._replace(update=changed(nest.fold.update))
        self.append(Nest(nest.shape, stores, fold, nest.lanes))

    def _with_best_lanes(self, nest: Nest, wanted: int | None = None) -> Nest:
        def cost(candidate: Nest) -> int:
            missing = [x for x in self._strided(candidate) if not x.local.is_fixed]
            missing = [x for x in missing if self._key(candidate, x) not in self._transposed]
            copying = sum(_copying_cost(candidate, x) for x in missing)
            if (
                self.platform == "cpu"
                and wanted is not None
                and candidate.lanes not in (wanted, *nest.folded)
            ):
                made = tuple(1 if d in nest.folded else n for d, n in enumerate(nest.shape))
                copying += transposition_cost(made, wanted, candidate.lanes)  # type: ignore[arg-type]
            return candidate.cost(self.platform) + copying

        count = nest.fold and nest.fold.partial_count
        barred = () if count is None else nest.folded[: -1 if count > 1 else None]
        dims = [d for d, n in enumerate(nest.shape) if n > 1 and d not in barred]
        candidates = [dataclasses.replace(nest, lanes=d) for d in reversed(dims)]
        return min(candidates, key=cost) if len(candidates) > 1 else (candidates or [nest])[0]

    def _strided(self, nest: Nest) -> list[Access]:
        """Finds what the lanes of a CPU's vector could not load at once."""
        found = accesses_in(nest.nodes) if self.platform == "cpu" else []
        return [x for x in found if not x.is_address and nest.stride(x) not in (0, 1)]

    def _key(self, nest: Nest, access: Access) -> Any:
        """Identifies the words of an access, whatever the order of the nest's axes."""
        axes = sorted((x, n) for x, n in zip(access.strides, nest.shape, strict=True) if x)
        place = access.local.is_fixed or self.function
        return access.local, access.offset, tuple(axes), nest.stride(access), place

    def _adjacent(self, nest: Nest, access: Access) -> Access:
        """Returns an access to a copy of the words, in which those of the lanes are adjacent."""
        dims = [d for d, stride in enumerate(access.strides) if stride]
        dims.sort(key=lambda d: (access.strides[d], nest.shape[d]))
        key = self._key(nest, access)
        if key not in self._transposed:
            shape, columns = tuple(nest.shape[d] for d in dims), dims.index(nest.lanes)  # type: ignore[arg-type]
            source = access._replace(strides=tuple(access.strides[d] for d in dims))
            with self.hoisted_if(access.local.is_fixed):
                (target,) = self.new(shape, access.local.dtype, columns).accesses
                if 1 in source.strides:
                    self.append(
                        Transposition(shape, source.strides.index(1), columns, source, target)
                    )
                else:
                    word = self.graph.input(source, source.local.dtype)
                    self.append(Nest(shape, [Store(target, word)], lanes=columns))
            self._transposed[key] = target
        return self._transposed[key].along(dims, len(nest.shape))

    def image(self, name: Name) -> Stored:
        """Returns the kernel's copy of an operand or a result: see core/loop/matrix_array.h."""
        if name not in self.images:
            given = self.arrays[name] = stored_type(self.analysis, name)
            shape = () if name[0] == "first" else given.shape
            last = max((d for d, n in enumerate(shape) if n > 1), default=None)
            columns, count = (1 if last is None else shape[last]), dtypes.part_count(given.dtype)
            rows = math.prod(shape) // columns
            pitch = self._pitch(rows, columns)
            pitch = pitch if rows * pitch <= max(2 * rows * columns, _ALWAYS_PADDED) else columns
            local = self._local(word_type(given.dtype), count * rows, columns, pitch)
            local.is_fixed = name[0] in INVARIANT_ROLES
            strides = _strides(shape, last, pitch)
            accesses = [Access(local, part * rows * pitch, strides) for part in range(count)]
            self.images[name] = Stored(shape, given.dtype, accesses)
        return self.images[name]

    def load(self, name: Name) -> Lazy:
        is_new, image = name not in self.images, self.image(name)
        local = image.accesses[0].local
        if is_new and name[0] != "x":
            with self.hoisted_if(local.is_fixed):
                self.append(Transfer(name, local))
        words = [decode(self.graph.input(x, local.dtype), image.dtype) for x in image.accesses]
        return Lazy(image.shape, image.dtype, dtypes.join_parts(words, image.dtype)[0])

    def output(self, name: Name, value: Lazy) -> None:
        image = self.image(name)
        words = [encode(x, image.dtype) for x in value.parts]
        self.run(Nest(image.shape, list(map(Store, image.accesses, words))))
        if name[0] != "y":
            self.append(Transfer(name, image.accesses[0].local))

    def constant(self, values: Any, dtype: np.dtype) -> Lazy:
        """Returns a known array. Unless its elements are all the same, it is a new operand."""
        values = np.asarray(values, dtype)
        if values.tobytes() == values.flat[:1].tobytes() * values.size:
            return Lazy(
                values.shape,
                dtype,
                dtypes.constant(self.graph, values.astype(object).flat[0], dtype),
            )
        key = values.shape, dtype, values.tobytes()
        if key not in self._made:
            self._made[key] = self.load(self.analysis.add_table(values))
        return self._made[key]

    def indices(self, shape: Shape, d: int) -> Lazy:
        """Returns each element's index along an axis."""
        return self.constant(np.arange(shape[d]), np.dtype("i4")).along([d], shape)


def _strides(shape: Shape, fastest: int | None, pitch: int) -> Shape:
    strides, stride = [0] * len(shape), pitch
    for d in reversed(range(len(shape))):
        if shape[d] > 1:
            strides[d] = 1 if d == fastest else stride
            stride *= 1 if d == fastest else shape[d]
    return tuple(strides)


def _anywhere(access: Access) -> Access:
    """Stands for a target whose layout is still open, and so costs the same along every axis."""
    return access._replace(strides=(1,) * len(access.strides))


def _copying_cost(nest: Nest, access: Access) -> int:
    assert nest.lanes is not None
    shape = tuple(n if x else 1 for n, x in zip(nest.shape, access.strides, strict=True))
    if 1 in access.strides:
        return transposition_cost(shape, access.strides.index(1), nest.lanes)
    return 2 * math.prod(shape)
