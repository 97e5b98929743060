"""The public functions that show and search schedules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jaxscan._api import arguments
from jaxscan._jax_compat import is_tracing
from jaxscan._tuning import report, winners
from jaxscan._tuning.inspection import InspectedFunction

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> report.Report:
    """Says how each jaxscan call in `fn(*args)` would run. It compiles kernels, and runs nothing.

    Args:
        fn: A function that `jax.jit` can trace.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array. Arrays and floats are
            traced; anything else, such as an axis, is passed as it is.
        platform: "cpu", "cuda", "rocm" or "tpu". No such device is needed. By default, where the
            arguments are.

    Returns:
        A tuple with an entry for each kernel or fallback, in the program's order. Print it to read
        it. An entry has `operation`, `kind`, `reason`, `view`, `schedule`, `origin`, `loops`,
        `fused`, `bytes_moved`, `scratch_bytes`, `source` and `state`. Under `patch` it lists JAX's
        scans too, with `called_at` and `benefit`.
    """
    subject = _subject("explain", fn, args)
    if platform is not None:
        arguments.choice("explain", "platform", platform, _PLATFORMS)
    return report.of_notes(subject.calls(platform or subject.platform))


def autotune(
    fn: Callable[..., Any], *args: Any, trials: int = 32, seed: int = 0, progress: bool = True
) -> report.Report:
    """Finds the fastest schedule for each jaxscan call in `fn(*args)`, and stores it.

    `fn` runs once, to give each kernel its inputs. Each is then checked and timed alone. A schedule
    that beats the default by more than the noise is used from then on, in every process, by calls
    that have the same operator, view, types and device, and no `schedule` of their own. To that
    end JAX's caches are cleared, so jitted functions compile once more. A `jax.distributed` job of
    several processes uses a winner only if it is passed as `schedule`.

    Args:
        fn: A function that `jax.jit` can trace.
        *args: Its arguments, as for `explain`, but with real arrays on the device to tune for.
        trials: The most schedules to try for each call.
        seed: It decides which.
        progress: Show a progress bar.

    Returns:
        A tuple with an entry for each of those of `explain`, and for each layer of `jaxscan.nn`
        that runs on kernels. Print it to read it. An entry has
        `operation`, `view`, `default`, `schedule` (the winner, or None), `default_seconds`,
        `seconds`, `trials`, `finalists`, `skipped` and `path`.
    """
    subject = _subject("autotune", fn, args)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in subject.operands):
        raise TypeError("autotune: it runs fn, so it needs arrays and not ShapeDtypeStructs.")
    trials = arguments.integer("autotune", "trials", trials)
    seed = arguments.integer("autotune", "seed", seed)
    if trials < 1:
        raise ValueError(f"autotune: trials must be at least 1, not {trials}.")
    progress = arguments.flag("autotune", "progress", progress)
    return report.Report(winners.tune(subject, trials, seed, progress))


def _subject(function: str, fn: Any, args: tuple[Any, ...]) -> InspectedFunction:
    if not callable(fn):
        raise TypeError(f"{function}: fn must be callable, not {type(fn).__name__}.")
    if is_tracing() or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
        raise TypeError(f"{function}: it is being traced. Call it outside jit, vmap and grad.")
    return InspectedFunction(fn, args)
