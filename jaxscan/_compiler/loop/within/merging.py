"""Merges neighbouring nests over the same elements, so that a value need not go through memory.

A step often ends with such nests: one computes a state, and others copy it to a carry and a y.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from jaxscan._compiler.kernel.arrays import Local, accesses_in, substitute
from jaxscan._compiler.kernel.ir import Nest, Statement, Store

_MAX_NODES = 64  # A longer body gains little, and is less likely to be the same as another.


def merge_nests(functions: dict[str, list[Statement]], results: Collection[Local]) -> None:
    """Rewrites the functions. A store then goes if nothing reads it, unless it is to a result."""
    for name, statements in functions.items():
        functions[name] = _merged(statements)
    read = {*results, *(x for group in functions.values() for y in group for x in _reads(y))}
    for statements in functions.values():
        for i, nest in enumerate(statements):
            if isinstance(nest, Nest) and not nest.fold:
                stores = [x for x in nest.stores if x.target.local in read]
                if 0 < len(stores) < len(nest.stores):
                    statements[i] = dataclasses.replace(nest, stores=stores)


def _reads(statement: Statement) -> list[Local]:
    if isinstance(statement, Nest):
        return [x.local for x in accesses_in(statement.nodes)]
    return statement.locals


def _merged(statements: Sequence[Statement]) -> list[Statement]:
    done: list[Statement] = []
    for second in statements:
        first = done[-1] if done else None
        if isinstance(first, Nest) and isinstance(second, Nest) and _can_merge(first, second):
            stored = {x.target: x.value for x in first.stores}
            values = substitute(second.roots, lambda x, stored=stored: stored.get(x, x))  # type: ignore[misc]
            stored |= zip(second.targets, values, strict=True)
            done[-1] = dataclasses.replace(first, stores=[Store(*x) for x in stored.items()])
        else:
            done.append(second)
    return done


def _can_merge(first: Nest, second: Nest) -> bool:
    """No element may read or write a word that another element writes."""
    if first.fold or second.fold or (first.shape, first.lanes) != (second.shape, second.lanes):
        return False
    nodes, targets = first.nodes + second.nodes, first.targets + second.targets
    if len(nodes) > _MAX_NODES or any(x.offset for x in first.stores + second.stores):
        return False
    written = {x.local: x for x in targets}
    return all(written.get(x.local, x) == x for x in accesses_in(nodes) + targets)
