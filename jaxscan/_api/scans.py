"""The signatures and docstrings of the public scans. call.py does their work."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, Literal

from jax.typing import ArrayLike, DTypeLike

from jaxscan._api.arguments import Unset
from jaxscan._api.call import check_scan
from jaxscan._operators import Extremum, Logsumexp, Product, Recurrence, Sum
from jaxscan._tuning.schedule import Schedule

Axis = int | Unset | None
AxisName = Hashable

_ARGUMENTS = {
    "dtype": """
        dtype: The result's type, to which `x` is converted. By default it follows `jnp`.""",
    "scan": """
        axis: The axis to scan; None flattens. Required if there is more than one.
        reverse: Scan from the last element to the first.
        exclusive: Give the state before each step, or the identity where there is none.
        initial: The state to start from. It broadcasts to the result's shape without `axis`.
        resets: Booleans. The state is dropped just before each True, so flag a segment's first
            element in scan order. They are 1-D along `axis`, or have the result's shape up to and
            including it, or its rank.
        segment_ids: Integers, in place of `resets` and shaped alike. The state is dropped wherever
            the id changes, in either direction of scan.
        return_final: Also return the last state, to continue from as `initial`.
        axis_name: Inside `shard_map`, a mesh axis or a tuple of them. The scan is then that of the
            shards joined in `axis_index` order, and `final` is the same on all.
        schedule: How the work is cut among workers. By default, as tuned or else as planned.""",
    "extremum": """
        nan: With "propagate" NaN beats every number, and with "ignore" it loses to every number.
        return_indices: Make `out` and `final` pairs of (values, indices). `initial` may then be
            such a pair; a bare value, and the identity, have index -1.
        ties: Which of equal elements wins, in scan order. It alone gets the gradient.
        index_dtype: int32 or int64. By default int32, unless the axis needs more.
        index_offset: Added to the indices along `axis`. It may be traced.""",
}
_RETURNS = """Returns:
    `out`, or `(out, final)` with `return_final`. `final` has no `axis`."""


def _documented[F: Callable[..., Any]](function: F) -> F:
    """Fills the parts that the docstrings share."""
    parts = {
        name: textwrap.indent(textwrap.dedent(text), "    ").lstrip()
        for name, text in _ARGUMENTS.items()
    }
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").format(returns=_RETURNS, **parts)
    return function


@_documented
def cumsum(
    x: ArrayLike,
    axis: Axis = Unset.AXIS,
    *,
    dtype: DTypeLike | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_final: bool = False,
    axis_name: AxisName = None,
    schedule: Schedule | None = None,
) -> Any:
    """Running sum: out[t] = out[t-1] + x[t]. The identity is 0.

    Terms are added in blocks, so the error stays near that of a pairwise sum.

    Args:
        x: An array. float16 and bfloat16 accumulate in float32, which `final` keeps.
        {dtype}
        {scan}

    {returns}
    """
    return check_scan("cumsum", Sum, **locals())


@_documented
def cumprod(
    x: ArrayLike,
    axis: Axis = Unset.AXIS,
    *,
    dtype: DTypeLike | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_final: bool = False,
    axis_name: AxisName = None,
    schedule: Schedule | None = None,
) -> Any:
    """Running product: out[t] = out[t-1] * x[t]. The identity is 1.

    The gradient is exact at zeros.

    Args:
        x: An array. float16 and bfloat16 accumulate in float32, which `final` keeps.
        {dtype}
        {scan}

    {returns}
    """
    return check_scan("cumprod", Product, **locals())


@_documented
def cumlogsumexp(
    x: ArrayLike,
    axis: Axis = Unset.AXIS,
    *,
    dtype: DTypeLike | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_final: bool = False,
    axis_name: AxisName = None,
    schedule: Schedule | None = None,
) -> Any:
    """out[t] = log(exp(out[t-1]) + exp(x[t])), without overflow. The identity is -inf.

    Inputs of -inf act as a mask: they have zero gradient, and cause no NaN.

    Args:
        x: A real array. float16 and bfloat16 accumulate in float32, which `final` keeps.
        {dtype}
        {scan}

    {returns}
    """
    return check_scan("cumlogsumexp", Logsumexp, **locals())


@_documented
def cummax(
    x: ArrayLike,
    axis: Axis = Unset.AXIS,
    *,
    dtype: DTypeLike | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    initial: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_final: bool = False,
    axis_name: AxisName = None,
    schedule: Schedule | None = None,
    nan: Literal["propagate", "ignore"] = "propagate",
    return_indices: bool = False,
    ties: Literal["first", "last"] = "last",
    index_dtype: DTypeLike | None = None,
    index_offset: ArrayLike = 0,
) -> Any:
    """Running maximum: out[t] = max(out[t-1], x[t]). The identity is the type's lowest value.

    Args:
        x: A real array.
        {dtype}
        {scan}
        {extremum}

    {returns}
    """
    return check_scan("cummax", Extremum, **locals())


@_documented
def cummin(
    x: ArrayLike,
    axis: Axis = Unset.AXIS,
    *,
    dtype: DTypeLike | None = None,
    reverse: bool = False,
    exclusive: bool = False,
    initial: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_final: bool = False,
    axis_name: AxisName = None,
    schedule: Schedule | None = None,
    nan: Literal["propagate", "ignore"] = "propagate",
    return_indices: bool = False,
    ties: Literal["first", "last"] = "last",
    index_dtype: DTypeLike | None = None,
    index_offset: ArrayLike = 0,
) -> Any:
    """Running minimum: out[t] = min(out[t-1], x[t]). The identity is the type's highest value.

    Args:
        x: A real array.
        {dtype}
        {scan}
        {extremum}

    {returns}
    """
    return check_scan("cummin", Extremum, minimum=True, **locals())


@_documented
def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = Unset.AXIS,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    return_final: bool = False,
    axis_name: AxisName = None,
    schedule: Schedule | None = None,
) -> Any:
    """h[t] = a[t] * h[t-1] + b[t], or with h[t+1] when reversed. The identity is 0.

    Where there is no state (at a reset, or at the start with no `initial`), h[t] = b[t]:
    a[t] is ignored and has zero gradient.

    Args:
        a: The gains, real or complex.
        b: The inputs. `a` and `b` broadcast together, without copies, and promote as in `jnp`.
        {scan}

    {returns}
    """
    return check_scan("linear_recurrence", Recurrence, **locals())
