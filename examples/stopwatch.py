"""Runs an example on jaxscan and on stock JAX, and prints how long each takes."""

import time
from collections.abc import Callable
from typing import Any

import jax


def race(ours: Callable[[], Any], stock: dict[str, Callable[[], Any]]) -> tuple[Any, Any]:
    """Returns jaxscan's result, and that of the fastest of the named ways in stock JAX.

    Each runs twice, so that the time to compile shows.
    """
    results = {}
    first: dict[str, float] = {}
    again: dict[str, float] = {}
    for name, run in {"jaxscan": ours, **stock}.items():
        for seconds in (first, again):
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run())
            seconds[name] = time.perf_counter() - start
        print(f"{name:>22}: {first[name]:6.2f} s end to end, {again[name]:6.3f} s once compiled")
    best = min(stock, key=again.__getitem__)
    print(
        f"On JAX {jax.__version__}, {best} takes {first[best] / first['jaxscan']:.1f} times as long"
        f" as jaxscan end to end, and {again[best] / again['jaxscan']:.1f} once compiled."
    )
    return results["jaxscan"], results[best]
