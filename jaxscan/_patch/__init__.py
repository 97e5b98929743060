"""Puts jaxscan in the place of JAX's own scans.

- functions.py has what stands in the place of each, and finds where it was called.
- calls.py takes a call, and either runs it on jaxscan or says why not.
- regrouping.py tests whether a kernel would change the results of `associative_scan`.
- benefit.py estimates whether a kernel is faster.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import jax

from jaxscan._patch import functions

_lock = threading.Lock()
_patches: set[Patch] = set()
_restorers: list[Callable[[], None]] = []


class Patch:
    """JAX's functions are restored once every patch has been undone."""

    def undo(self) -> None:
        """Ends this patch. To call it again does nothing."""
        with _lock:
            if _patches == {self}:
                while _restorers:
                    _restorers.pop()()
                jax.clear_caches()
            _patches.discard(self)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes JAX's own scans run on jaxscan, wherever it expects that to be faster.

    It replaces `scan`, `associative_scan`, `cumsum`, `cumprod`, `cummax`, `cummin` and
    `cumlogsumexp` in `jax.lax`, and `cumsum` and `cumprod` in `jax.numpy`, for all threads. They
    keep their signatures, types and errors, and never warn. `explain` says what each call runs on.

    A name that was imported before, as by `from jax.lax import scan`, stays JAX's. So call this
    first. To patch and to undo both clear JAX's caches, and jitted functions compile once more.

    Returns:
        An object whose `undo()`, or whose exit as a context manager, restores the functions.
    """
    made = Patch()
    with _lock:
        if not _patches:
            _restorers.extend(functions.install())
            jax.clear_caches()  # Whatever has been traced has JAX's functions in it.
        _patches.add(made)
    return made
