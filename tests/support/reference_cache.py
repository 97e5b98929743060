"""Keeps compiled references on disk, in JAX's persistent cache.

Its key is a hash of the lowered program, XLA's flags, the version of jaxlib and the processor, so
an entry is never stale. Only trusted functions are stored. The programs under test, and those that
are compiled for an H100, always go through XLA.
"""

import contextlib
import math
import warnings

import jax

_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"


def enable(folder):
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update(_THRESHOLD, math.inf)


@contextlib.contextmanager
def storing():
    """Within this context, a program that takes more than a moment to compile is stored."""
    previous = getattr(jax.config, _THRESHOLD)
    jax.config.update(_THRESHOLD, 0.05)
    try:
        with warnings.catch_warnings():
            # Another process may be writing the entry. JAX then compiles the program itself.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
            yield
    finally:
        jax.config.update(_THRESHOLD, previous)


def storing_if(is_reference):
    return storing() if is_reference else contextlib.nullcontext()
