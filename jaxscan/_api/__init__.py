"""The public functions: their argument checks, type rules and docstrings.

`jaxscan` and `jaxscan.reference` share the scans and reductions. So each of those only checks its
arguments, and returns the rest of its work as a function of an engine. `with_engine` joins the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def with_engine[**P](
    checked: Callable[P, Any], engine: Callable[..., Any], module: str
) -> Callable[P, Any]:
    """Returns the public function of that module."""

    @functools.wraps(checked)
    def public(*args: P.args, **kwargs: P.kwargs) -> Any:
        return checked(*args, **kwargs)(engine)

    public.__module__ = module
    return public
