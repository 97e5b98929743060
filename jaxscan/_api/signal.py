"""Digital filters with the arguments, results and errors of `scipy.signal`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxscan._api import arguments
from jaxscan._layers import filters
from jaxscan._layers.gain_scaling import balance_gains

_PADTYPES = ("even", "odd", "constant", None)


def lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None
) -> Any:
    """a[0] y[t] = b[0] x[t] + b[1] x[t-1] + ... - a[1] y[t-1] - ..., as `scipy.signal.lfilter`.

    It is differentiable in every array. For a batch of filters, use `jax.vmap`. Above the fourth
    order or so, `sosfilt` is far more accurate.

    Args:
        b: The numerator's coefficients.
        a: The denominator's. The first must not be 0.
        x: The signal, real or complex.
        axis: The axis of its samples.
        zi: The first state, with `max(len(a), len(b)) - 1` delays along `axis`. Its other axes are
            those of `x`, or have size 1. By default, zeros.

    Returns:
        The output, or with `zi` the pair of that and the final state.
    """
    top, bottom = (_coefficients(name, value) for name, value in (("b", b), ("a", a)))
    signal, axis = _signal("lfilter", x, axis)
    if (known := _known(bottom)) is not None and known[0] == 0:
        raise ValueError("lfilter: filter coefficient a[0] == 0, so the filter has no output.")
    shape = _with_delays(signal, axis, max(len(top), len(bottom)) - 1)
    start = _array("lfilter", "zi", 0.0 if zi is None else zi)
    if zi is not None and start.ndim != signal.ndim:
        raise ValueError(
            "lfilter: Dimensions of parameters x and zi must match, but they have shapes "
            f"{signal.shape} and {start.shape}."
        )
    fits = (n == shape[d] or (n == 1 and d != axis) for d, n in enumerate(start.shape))
    if not all(fits):
        raise ValueError(
            f"lfilter: Unexpected shape for zi: expected {shape}, found {start.shape}."
        )
    dtype, wide = _types(top, bottom, signal, start)
    if known is not None and (numerator := _known(top)) is not None:
        # Until they are divided by a[0], they may be out of the range of the state's type.
        top, bottom = numerator / known[0], known / known[0]

    def run(scan: Any) -> Any:
        state = jnp.broadcast_to(start.astype(wide), shape)
        final, y = filters.lfilter(
            scan, axis, dtype, top.astype(wide), bottom.astype(wide), _floats(signal, wide), state
        )
        return y if zi is None else (y, final)

    return run


def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> Any:
    """Filters by a cascade of second-order sections, as `scipy.signal.sosfilt`.

    It is differentiable in every array. For a batch of filters, use `jax.vmap`.

    Args:
        sos: A row `b0, b1, b2, 1, a1, a2` for each section.
        x: The signal, real or complex.
        axis: The axis of its samples.
        zi: The first state. It has an axis for the sections, and then the shape of `x` with 2 along
            `axis`. By default, zeros.

    Returns:
        The output, or with `zi` the pair of that and the final state.
    """
    sections, (signal, axis) = _sections("sosfilt", sos), _signal("sosfilt", x, axis)
    shape = (len(sections), *_with_delays(signal, axis, 2))
    start = _array("sosfilt", "zi", 0.0 if zi is None else zi)
    if zi is not None and start.shape != shape:
        raise ValueError(
            f"sosfilt: Invalid zi shape. For {len(sections)} sections along axis {axis} of an "
            f"input of shape {signal.shape}, zi must have shape {shape}, got {start.shape}."
        )
    dtype, wide = _types(sections, signal, start)
    sections, factors = _balanced(sections, wide)
    if zi is not None and (known := _known(factors)) is not None:
        limits = np.finfo(wide)
        if (is_too_small := known.max() > limits.max) or known.min() < limits.tiny:
            raise ValueError(
                f"sosfilt: this filter's state is too {'small' if is_too_small else 'large'} for "
                f"{wide}, so zi cannot hold it. Use float64, with jax_enable_x64, or distribute "
                "the gain evenly among the sections."
            )

    def run(scan: Any) -> Any:
        scale = 1 if zi is None else factors.astype(wide).reshape(-1, *[1] * signal.ndim)
        state = jnp.broadcast_to(start.astype(wide) * scale, shape)
        final, y = filters.sosfilt(scan, axis, dtype, False, sections, _floats(signal, wide), state)
        return y if zi is None else (y, final / scale)

    return run


def sosfiltfilt(
    sos: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
) -> Any:
    """Filters forwards and then backwards, for no change of phase, as `scipy.signal.sosfiltfilt`.

    Args:
        sos: As for `sosfilt`.
        x: The signal. It must be longer than `padlen`.
        axis: The axis of its samples.
        padtype: How each end is extended: "odd", "even", "constant", or None for not at all.
        padlen: By how many samples. By default, three times the number of the filter's taps.

    Returns:
        The output, with the shape of `x`.
    """
    sections, (signal, axis) = _sections("sosfiltfilt", sos), _signal("sosfiltfilt", x, axis)
    if not isinstance(padtype, str | None) or padtype not in _PADTYPES:
        raise ValueError(
            f"sosfiltfilt: Unknown value {padtype!r} given to padtype, which must be 'even', "
            "'odd', 'constant' or None."
        )
    dtype, wide = _types(sections, signal)
    known, (rounded, _) = _known(sections), _balanced(sections, wide)
    if known is not None and not filters.at_one(rounded[:, 3:]).all():
        remedy = f" once it is rounded to {wide}. Use float64, with jax_enable_x64"
        raise ValueError(
            "sosfiltfilt: Filter not stable, for a section has a pole at z = 1"
            f"{remedy if filters.at_one(known[:, 3:]).all() else ''}."
        )
    # Each end is extended by `edge` samples. If that is traced, `room` is the most that it can be.
    if padtype is None or padlen is not None:
        edge = room = max(arguments.integer("sosfiltfilt", "padlen", padlen), 0) if padtype else 0
    else:
        taps = 2 * len(sections) + 1
        missing = ((sections if known is None else known)[:, 2::3] == 0).sum(0).min()
        edge = 3 * (taps - missing)  # A section of the first order has one tap less.
        room = 3 * taps if known is None else edge
    if signal.shape[axis] <= room:
        raise ValueError(
            "sosfiltfilt: The length of the input vector x must be greater than padlen, which is "
            f"{room}. Pass a smaller one."
        )
    return lambda scan: filters.sosfiltfilt(
        scan, axis, dtype, padtype, int(room), edge, rounded, _floats(signal, wide)
    )


def _array(function: str, name: str, value: Any) -> Any:
    """Takes lists too, as SciPy does. NumPy's arrays stay, so that their values can be checked."""
    if isinstance(value, list | tuple | range):
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
    value = arguments.array(function, name, value)
    return value if hasattr(value, "dtype") else jnp.asarray(value)


def _known(x: Any) -> np.ndarray | None:
    """Returns the values in double precision, or None if they are traced."""
    if isinstance(x, jax.core.Tracer):
        return None
    return np.asarray(x, complex if np.iscomplexobj(x) else float)


def _balanced(sos: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Known sections are rounded only afterwards, for their gain may be too small for the type."""
    known = _known(sos)
    sections, factors = balance_gains(sos.astype(dtype) if known is None else known)
    return sections.astype(dtype), factors


def _floats(x: Any, dtype: np.dtype) -> Any:
    """Converts NumPy's integers, of which `jax.jit` would keep only the low 32 bits."""
    return x.astype(dtype) if isinstance(x, np.ndarray) and x.dtype.kind in "iu" else x


def _coefficients(name: str, value: Any) -> Any:
    x = _array("lfilter", name, value)
    if x.ndim > 1 or x.size == 0:
        raise ValueError(
            f"lfilter: Parameter {name} is not a non-empty 1d array, for it has shape {x.shape}. "
            "For a batch of filters, use jax.vmap."
        )
    return x.reshape(-1)


def _sections(function: str, value: Any) -> Any:
    sos = _array(function, "sos", value)
    if sos.ndim > 2:
        raise ValueError(f"{function}: sos array must be 2D. For a batch of filters, use jax.vmap.")
    sos = sos if sos.ndim == 2 else sos.reshape(1, -1)
    if sos.shape[1] != 6 or len(sos) == 0:
        raise ValueError(f"{function}: sos array must be shape (n_sections, 6), not {sos.shape}.")
    if (known := _known(sos)) is not None and np.any(known[:, 3] != 1):
        raise ValueError(f"{function}: sos[:, 3] should be all ones, not {known[:, 3]}.")
    return sos


def _signal(function: str, value: Any, axis: Any) -> tuple[Array, int]:
    """Returns the signal, and its axis counted from the front."""
    x, axis = _array(function, "x", value), arguments.integer(function, "axis", axis)
    if x.ndim == 0:
        raise ValueError(f"{function}: x must be at least 1-D.")
    if not -x.ndim <= axis < x.ndim:
        raise np.exceptions.AxisError(axis, x.ndim, function)
    return x, axis % x.ndim


def _with_delays(x: Array, axis: int, count: int) -> tuple[int, ...]:
    return (*x.shape[:axis], count, *x.shape[axis + 1 :])


def _types(*arrays: Any) -> tuple[np.dtype, np.dtype]:
    """Returns the output's type and the state's, which has 32 bits at least."""
    dtype = jnp.result_type(float, *arrays)
    return dtype, jnp.promote_types(dtype, jnp.float32)
