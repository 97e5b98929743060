"""The public loop, for any step function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxscan._api import arguments
from jaxscan._jax_compat import lax_scan
from jaxscan._tuning import loop_schedule
from jaxscan._tuning.schedule import Schedule


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    schedule: Schedule | None = None,
) -> Any:
    """carry, ys[t] = f(carry, xs[t]), for each t in order, as `lax.scan` but in one kernel.

    `f` need not be associative. The gradient is one more kernel, and keeps only the inputs and a
    carry for each chunk of steps.

    Args:
        f: Maps the carry and one slice of `xs` to a new carry of the same types, and an output.
            It may close over traced arrays.
        init: The first carry, a pytree of arrays.
        xs: A pytree of arrays whose leading axis has the steps, or None.
        length: The number of steps. It is needed only where `xs` has no array.
        reverse: Take the steps from the last to the first.
        unroll: A hint, which is used only where the loop runs as `lax.scan`.
        _split_transpose: Accepted because `lax.scan` takes it. It has no effect.
        schedule: Its `tile` is the steps in a chunk, its `vector` the problems that run side by
            side, and its `threads` the workers. By default, as planned.

    Returns:
        `(carry, ys)`: the last carry, and the outputs stacked along a new leading axis.
    """
    if arguments.schedule("scan", schedule) is not None:
        loop_schedule.check(schedule)  # type: ignore[arg-type]
    return lambda engine: engine(lambda: lax_scan(f, init, xs, length, reverse, unroll), schedule)
