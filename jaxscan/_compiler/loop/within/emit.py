"""Writes the storage and the functions of a program whose lanes go along one problem's arrays.

csrc/cpu/loop/nests.h describes the templates that it calls.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxscan._compiler.codegen.cpp import TYPES, Body, leaf_type
from jaxscan._compiler.kernel.arrays import Access, Local, Shape, accesses_in
from jaxscan._compiler.kernel.ir import (
    LANES,
    Call,
    Nest,
    Statement,
    Store,
    Transfer,
    Transposition,
    aligned,
)
from jaxscan._compiler.loop.emit import LoopEmitter, block
from jaxscan._compiler.loop.layout import Buffer
from jaxscan._compiler.loop.within.program import NestProgram
from jaxscan._compiler.loop.within.storage import SPARE_BYTES
from jaxscan._compiler.scalar.cost import calls_library, cost
from jaxscan._compiler.scalar.graph import Node, ancestry
from jaxscan._compiler.tensor.step import Name

_TOTALS_COST = 64  # A fold works on as many totals at once as take this many operations.
_MAX_TOTALS = 16
_MAX_INLINED_COST = 40
_SHORT_STEP_COST = 600  # Such a step mostly waits for its own stores, unless its nests are inlined.
_SHUFFLE_COST = 4  # Rows are packed if a body has this many operations for each load and store.


class Emitter(LoopEmitter):
    header = "within.h"
    program: NestProgram

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.nests: dict[tuple[str, ...], str] = {}  # It maps each one's text to its name.

    @functools.cached_property
    def staged(self) -> dict[Local, Name]:
        return {self.local(name): name for name, x in self.buffers.items() if x.is_staged}

    def local(self, name: Name) -> Local:
        return self.program.images[name].accesses[0].local

    def macros(self) -> dict[str, int]:
        if self.platform == "cpu":
            return {"WIDTH": 1, "NESTS": len(self.nests)}
        storage = self.program.storage
        stage = sum(aligned(self.plan.tile * x.bytes, 16) for x in self.staged)
        sizes = (size + SPARE_BYTES for size in (stage, storage.line_bytes, storage.tape_bytes))
        return {"THREADS": self.program.threads} | self.block_memory(*sizes)

    def extended(self, buffer: Buffer, description: str) -> str:
        local, parts = self.local(buffer.name), len(self.program.images[buffer.name].accesses)
        run = math.prod(
            n for n, _ in itertools.takewhile(lambda x: x[1] is None, buffer.factors[::-1])
        )
        sizes = local.rows // parts, local.columns, local.pitch, parts, int(run >= local.columns)
        return f"MatrixArray<{description}, {_listed(sizes)}>"

    def storage(self) -> list[str]:
        storage = self.program.storage
        stage = [
            f"{TYPES[x.dtype]} a{self.numbers[name]}[kTile * {x.rows * x.pitch}];"
            for x, name in self.staged.items()
        ]
        members = {
            "Line": [f"char bytes[{storage.line_bytes + SPARE_BYTES}];"],
            "Stage": [*stage, f"char spare[{SPARE_BYTES}];"],
            "Tape": [f"char bytes[{storage.tape_bytes + SPARE_BYTES}];"],
        }
        return [
            line
            for name, fields in members.items()
            for line in block(f"struct {name}", (f"JAXSCAN_ALIGNED {x}" for x in fields), "};")
        ]

    def function(self, function: str) -> tuple[list[str], bool]:
        return [x for y in self.program.functions[function] for x in self.statement(y)], True

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Nest():
                yield self.nest(statement)
            case Transfer(name, local):
                action = "unstage" if self.buffers[name].is_result else "stage"
                yield f"{action}<A{self.numbers[name]}>(at, chunk, 1, {self.start(local)});"
            case Transposition(shape, rows, columns, source, target):
                batch = {"m": [d for d in range(len(shape)) if d not in (rows, columns)]}
                sizes = shape[rows], shape[columns], source.strides[columns], target.strides[rows]
                arrays = (self.address(x, shape, batch) for x in (source, target))
                yield _over(
                    shape, batch["m"], f"transpose_matrix<{_listed(sizes)}>({_listed(arrays)});"
                )
            case Call(function, options, matrices):
                shape = matrices[0].shape
                batch = {"m": list(range(len(shape) - 2))}
                arguments = []
                for x in matrices:
                    words = _listed(self.address(part, shape, batch) for part in x.accesses)
                    words = f"Complex{{{words}}}" if len(x.accesses) > 1 else words
                    layout = (*x.shape[-2:], *x.accesses[0].strides[-2:])
                    arguments.append(f"matrix_of<Team, {_listed(layout)}>({words})")
                call = f"{function}<{_listed(['Team', *map(int, options)])}>({_listed(arguments)});"
                yield _over(shape, batch["m"], call)

    def nest(self, nest: Nest) -> str:
        """Returns a call of the nest. Those that differ only in their arrays are one function."""
        writer = _NestWriter(nest, self.platform)
        lines = writer.lines()
        parameters = (f"{TYPES[x.dtype]}* {name}" for (x, _), name in writer.pointers.items())
        is_step_short = self.platform == "cpu" and self.program.cost <= _SHORT_STEP_COST
        is_inlined = is_step_short or nest.cost("cpu") <= _MAX_INLINED_COST
        inlining = "MEMBER" if is_inlined else "LONG_MEMBER"
        text = (inlining, _listed(parameters), *lines)
        name = self.nests.setdefault(text, f"nest{len(self.nests)}")
        return f"{name}({_listed(self.start(*x) for x in writer.pointers)});"

    def helpers(self) -> list[str]:
        return [
            line
            for (inlining, parameters, *lines), name in self.nests.items()
            for line in block(f"static JAXSCAN_{inlining} void {name}({parameters})", lines)
        ]

    def start(self, local: Local, offset: int = 0) -> str:
        """Returns the address of one of a local's words."""
        storage = self.program.storage
        if local in self.staged:
            first = f"s.a{self.numbers[self.staged[local]]} + t * {local.rows * local.pitch}"
        elif local in storage.tape:
            first = f"words_at<{TYPES[local.dtype]}>(*tape, {storage.tape[local]})"
        else:
            first = f"words_at<{TYPES[local.dtype]}>(line, {storage.line[local]})"
        return first + f" + {offset}" * bool(offset)

    def address(self, access: Access, shape: Shape, indices: dict[str, list[int]]) -> str:
        return self.start(access.local, access.offset) + _offset(access, shape, indices)


def _offset(access: Access, shape: Shape, indices: dict[str, list[int]]) -> str:
    """Each of the `indices` is a variable that counts through some of the axes."""
    terms = []
    for variable, dims in indices.items():
        axes: list[list[int]] = []  # Neighbouring axes are one, if their strides allow.
        for d in (d for d in reversed(dims) if shape[d] > 1):
            if axes and access.strides[d] == math.prod(axes[-1]):
                axes[-1][0] *= shape[d]
            else:
                axes.append([shape[d], access.strides[d]])
        inner = 1
        for i, (size, stride) in enumerate(axes, 1):
            index = variable + f" / {inner}" * (inner > 1) + f" % {size}" * (i < len(axes))
            terms += [f"{index} * {stride}"] * bool(stride)
            inner *= size
    return f" + ({' + '.join(terms)})" if terms else ""


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _over(shape: Shape, dims: Sequence[int], statement: str) -> str:
    count = math.prod(shape[d] for d in dims)
    return f"for (int m = 0; m < {count}; ++m) " * (count > 1) + statement


class _NestWriter:
    """A nest's variables are the matrix `m`, its row `r`, its columns `c` and the term `k`."""

    def __init__(self, nest: Nest, platform: str) -> None:
        self.nest = nest
        self.pointers: dict[tuple[Local, int], str] = {}  # These are its function's parameters.
        others = [d for d, n in enumerate(nest.shape) if n > 1 and d != nest.lanes]
        free = [d for d in others if d not in nest.folded]
        vectors = [x for x in accesses_in(nest.nodes) if nest.stride(x)]
        # The rows of a block share the vectors that do not depend on the row.
        free.sort(key=lambda d: (sum(not x.strides[d] for x in vectors), min(nest.shape[d], 4)))
        terms = [d for d in nest.folded if d in others]
        self.indices = {"m": free[:-1], "r": free[-1:], "k": terms}
        self.packs_rows = platform == "cpu" and self.repays_packing()

    def repays_packing(self) -> bool:
        """Whether a vector had better take several rows: see csrc/cpu/loop/packed_rows.h."""
        nest, rows = self.nest, self.indices["r"]
        if nest.lanes is None or nest.lanes in nest.folded or not rows:
            return False
        if any(x.op == "gather" for x in nest.nodes) or any(x.offset for x in nest.stores):
            return False
        is_narrow = 2 * nest.shape[nest.lanes] <= LANES and nest.shape[rows[0]] % 2 == 0
        shuffles = len(accesses_in(nest.nodes)) + len(nest.stores)
        return is_narrow and cost(nest.nodes) >= _SHUFFLE_COST * shuffles

    def row_stride(self, access: Access) -> list[int]:
        return [access.strides[d] for d in self.indices["r"] if self.packs_rows]

    def lines(self) -> list[str]:
        nest, fold = self.nest, self.nest.fold
        batch, rows, terms = (math.prod(nest.shape[d] for d in x) for x in self.indices.values())
        sizes = [batch, rows, 1 if nest.lanes is None else nest.shape[nest.lanes]]
        place = f"int m, int r, {'auto' if self.packs_rows else 'Columns'} c"
        kind = "_packed" if self.packs_rows else "_rows" * (nest.lanes in nest.folded)
        if fold is None:
            body = self.closure(place, nest.stores, [])
            return [f"for_each{kind}<{_listed(sizes)}>(", *body, ");"]
        work = max(cost(nest.nodes), 1)
        totals = min(max(_TOTALS_COST * 2 // work, 1), _MAX_TOTALS) if fold.merge else 1
        order = [fold.partial_count or 0]
        if nest.lanes not in nest.folded:
            order.append(nest.shape[fold.dims[-1]] if order[0] > 1 else terms)
        total = f"Tuple<{leaf_type(fold.identity[0].dtype)}, {len(fold.identity)}>"
        return [
            f"fold{kind}<{_listed([*sizes, terms, totals, *order])}>(",
            *self.closure("", [], fold.identity, total, "(),"),
            *self.closure(f"{place}, int k, {total} total", nest.stores, fold.update, total, ","),
            *self.closure(
                f"{total} total, {total} other", [], fold.merge or fold.identity, total, ","
            ),
            *self.closure(f"{place}, {total} total", fold.results, []),
            ");",
        ]

    def closure(
        self,
        parameters: str,
        stores: Sequence[Store],
        results: Sequence[Node],
        total: str = "",
        end: str = "",
    ) -> list[str]:
        roots = [*(x for _, *nodes in stores for x in nodes if x is not None), *results]
        names = {node: f"w{i}" for i, node in enumerate(dict.fromkeys(roots))}
        targets = [(f"const auto {name}", node) for node, name in names.items()]
        lines = _Body(self, ancestry(roots), targets).lines
        lines += (self.store(x, names) for x in stores)
        lines += [f"return {total}{{{{{_listed(names[x] for x in results)}}}}};"] * bool(results)
        return block(f"[&]({parameters}) JAXSCAN_INLINE_LAMBDA", lines, "}" + end)

    def row(self, access: Access) -> str:
        pointer = self.pointers.setdefault(access[:2], f"p{len(self.pointers)}")
        return pointer + _offset(access, self.nest.shape, self.indices)

    def store(self, store: Store, names: dict[Node, str]) -> str:
        (target, value, offset), nest = store, self.nest
        stride, row, local = nest.stride(target), self.row(target), target.local
        if offset is not None and not nest.is_uniform(offset):
            return f"scatter<{stride}>({row}, c, {names[offset]}, {names[value]});"
        row += "" if offset is None else f" + first_lane({names[offset]})"
        fills_rows = nest.lanes is not None and nest.shape[nest.lanes] == local.columns
        starts = [target.offset, *(n for d, n in enumerate(target.strides) if d != nest.lanes)]
        is_padded = local.pitch % LANES == 0 and not any(n % local.pitch for n in starts)
        layout = stride, int(fills_rows and is_padded), *self.row_stride(target)
        return f"store<{_listed(layout)}>({row}, c, {names[value]});"

    def input(self, node: Node) -> str:
        if not isinstance(node.value, Access):
            return "{}.at[{}]".format(*node.value)
        if node.value.is_address:
            return self.row(node.value)
        strides = self.nest.stride(node.value), *self.row_stride(node.value)
        return f"load<{_listed(strides)}>({self.row(node.value)}, c)"


class _Body(Body):
    fuses = False

    def __init__(
        self, writer: _NestWriter, nodes: list[Node], targets: list[tuple[str, Node]]
    ) -> None:
        self.nest = writer.nest
        super().__init__(nodes, targets, writer.input, {})

    def operation(self, node: Node, args: list[str]) -> str:
        if node.op == "gather":
            (row, offset), stride = args, self.nest.stride(node.args[0].value)
            if self.nest.is_uniform(node.args[1]):
                return f"load<{stride}>({row} + first_lane({offset}), c)"
            if stride == 0 and node.value is not None:
                return f"pick<{node.value}>({row}, c, {offset})"
            return f"gather<{stride}>({row}, c, {offset})"
        return super().operation(
            node, [f"tame({x}, c)" for x in args] if calls_library(node) else args
        )
