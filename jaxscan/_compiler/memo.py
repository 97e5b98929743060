"""Caches what the compiler derives from a combine or a step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

from jaxscan._compiler.errors import Unsupported


def memoised[T](function: Callable[..., T]) -> Callable[..., T]:
    """Caches a function of a combine or a step, and hashable values, for as long as that lives."""

    @functools.wraps(function)
    def wrapper(combine: Any, *args: Hashable) -> T:
        key = (function, *args)
        if key not in combine.memo:
            try:
                made: Any = function(combine, *args)
            except Unsupported as error:
                made = dataclasses.replace(error)
            combine.memo.setdefault(key, made)  # Threads that race must all get the same object.
        result = combine.memo[key]
        if isinstance(result, Unsupported):
            raise dataclasses.replace(result)
        return result

    return wrapper
