"""The public decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxscan._fusion import call_region
from jaxscan._jax_compat import setting


def fuse(fn: Callable[..., Any] | None = None, **jit_options: Any) -> Any:
    """Compiles `fn` as `jax.jit` does, with its elementwise work inside jaxscan's kernels.

    What feeds a scan or reduction is worked out as its kernel loads, and what follows from the
    result as it stores, so neither is written to memory. The same goes for the backward pass.
    Results change only by rounding.

    Args:
        fn: Any function that `jax.jit` takes. Without it, the result is a decorator.
        **jit_options: For `jax.jit`, such as `static_argnums`.
    """
    if fn is None:
        return functools.partial(fuse, **jit_options)
    if not callable(fn):
        raise TypeError(f"fuse: fn must be callable, not {type(fn).__name__}.")

    @functools.wraps(fn)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if setting("jax_disable_jit"):
            return fn(*args, **kwargs)
        return call_region(lambda: fn(*args, **kwargs))

    return jax.jit(fused, **jit_options)
