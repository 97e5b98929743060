"""Checks on arguments. Each takes the public function's name, for its error messages."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscan._operation import Names, Shape
from jaxscan._tuning.schedule import Request, Schedule


class Unset(enum.Enum):
    AXIS = "<required unless the input is 1-D>"

    def __repr__(self) -> str:
        return self.value


def array(function: str, name: str, value: Any) -> Any:
    """Checks for an array or a scalar. It is not converted, so weak types stay weak."""
    if isinstance(value, int | float | complex):
        return value
    if not isinstance(value, jax.Array):
        if hasattr(value, "__jax_array__"):
            value = value.__jax_array__()
        elif hasattr(value, "__array__"):
            value = np.asarray(value)
            value = value.astype(value.dtype.newbyteorder("="), copy=False)  # JAX has no other.
        else:
            raise TypeError(
                f"{function}: {name} must be an array or a scalar, not {type(value).__name__}. "
                "Convert it with jnp.asarray."
            )
    if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != np.bool_:
        raise TypeError(f"{function}: {name} must be numeric or boolean, not {value.dtype}.")
    return value


def flag(function: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(
            f"{function}: {name} must be True or False, and static under jit, not {value!r}."
        )
    return bool(value)


def integer(function: str, name: str, value: Any, kinds: str = "an integer") -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{function}: {name} must be {kinds}, and static under jit, not {value!r}."
        ) from None


def choice(function: str, name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{function}: {name} must be {' or '.join(map(repr, choices))}, not {value!r}."
        )
    return value


def ignores_nan(function: str, nan: Any) -> bool:
    return choice(function, "nan", nan, ("propagate", "ignore")) == "ignore"


def first_wins(function: str, ties: Any) -> bool:
    return choice(function, "ties", ties, ("first", "last")) == "first"


def scan_axis(function: str, axis: Any, shape: Shape) -> int | None:
    """Returns the axis counted from the end, or None to flatten."""
    if axis is Unset.AXIS and len(shape) > 1:
        raise ValueError(
            f"{function}: an input of shape {shape} needs an axis, because lax defaults to 0 and "
            "NumPy to flattening. Pass an integer, or None to flatten."
        )
    if axis is Unset.AXIS or axis is None:
        return None
    index = integer(function, "axis", axis, "an integer or None")
    rank = max(len(shape), 1)
    if not -rank <= index < rank:
        raise ValueError(f"{function}: axis {index} is out of range for shape {shape}.")
    return index % rank - rank if shape else None


def mesh_axes(function: str, axis_name: Any) -> Names:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if axis_name is None:
        return ()
    for name in names:
        try:
            lax.axis_size(name)
        except (NameError, TypeError):
            raise ValueError(
                f"{function}: axis_name={name!r} is no axis of a shard_map or vmap around this "
                "call. Outside those, leave it out: a sharded array is scanned as a whole."
            ) from None
    mesh = jax.sharding.get_abstract_mesh()
    if len(names) > 1 and len(set(names) & set(mesh.manual_axes)) < len(names):
        raise ValueError(
            f"{function}: axis_name={axis_name!r} must be one name, or distinct axes of a mesh."
        )
    return names


def reduced_axes(function: str, axis: Any, shape: Shape) -> tuple[int, ...]:
    """Returns the axes counted from the end, ascending."""
    rank = len(shape)
    if axis is None:
        return tuple(range(-rank, 0))
    try:
        given = [operator.index(d) for d in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(
            f"{function}: axis must be None, an integer or a tuple of integers, and static under "
            f"jit, not {axis!r}."
        ) from None
    for d in given:
        if not -rank <= d < rank:
            raise ValueError(f"{function}: axis {d} is out of range for shape {shape}.")
    axes = sorted({d % rank - rank for d in given})
    if len(axes) < len(given):
        raise ValueError(f"{function}: axis={axis} names an axis of shape {shape} twice.")
    return tuple(axes)


def broadcast(function: str, operands: dict[str, Any]) -> Shape:
    shapes = [np.shape(x) for x in operands.values()]
    try:
        return jnp.broadcast_shapes(*shapes)
    except (ValueError, TypeError):
        described = " and ".join(f"{name} of shape {np.shape(x)}" for name, x in operands.items())
        raise ValueError(f"{function}: {described} do not broadcast together.") from None


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n in (1, full) for n, full in pairs)


def line_operand(function: str, name: str, value: Any, line_shape: Shape) -> Any:
    value = array(function, name, value)
    if not _broadcasts_to(np.shape(value), line_shape):
        raise ValueError(
            f"{function}: {name} has shape {np.shape(value)}, which does not broadcast to "
            f"{line_shape}, the result's shape without the axis."
        )
    return value


def segments(function: str, resets: Any, segment_ids: Any) -> tuple[str, Any] | None:
    """Returns the name and the value of whichever of the two is given."""
    if resets is not None and segment_ids is not None:
        raise ValueError(f"{function}: give resets or segment_ids, not both.")
    if resets is not None:
        resets = array(function, "resets", resets)
        if (dtype := jnp.result_type(resets)) != np.bool_:
            raise TypeError(
                f"{function}: resets must be boolean, not {dtype}. If it numbers the segments, "
                "pass it as segment_ids. If it flags their starts, pass `resets != 0`."
            )
        return "resets", resets
    if segment_ids is None:
        return None
    segment_ids = array(function, "segment_ids", segment_ids)
    if not jnp.issubdtype(dtype := jnp.result_type(segment_ids), jnp.integer):
        raise TypeError(
            f"{function}: segment_ids must be integers, not {dtype}. Pass flags as resets, or "
            "where there is no such argument, pass their cumsum."
        )
    if isinstance(segment_ids, np.ndarray) and (segment_ids != segment_ids.astype(dtype)).any():
        # Without x64, JAX would keep only the low bits of each id, and so merge segments.
        segment_ids = np.unique(segment_ids, return_inverse=True)[1].reshape(segment_ids.shape)
    return "segment_ids", segment_ids


def segments_shape(function: str, name: str, given: Shape, shape: Shape, axis: int) -> Shape:
    """Pads `given` to the rank of `shape`, to which it broadcasts. `axis` counts from the front."""
    leading, trailing = shape[: axis + 1], (1,) * (len(shape) - axis - 1)
    if given == (shape[axis],):
        return (*(1,) * axis, *given, *trailing)
    for target, more in ((leading, trailing), (shape, ())):
        if len(given) == len(target) and _broadcasts_to(given, target):
            return (*given, *more)
    shapes = " or ".join(map(str, dict.fromkeys([leading, shape])))
    raise ValueError(
        f"{function}: {name} has shape {given}. It must be ({shape[axis]},), along the axis, or "
        f"have the rank of {shapes} and broadcast to it."
    )


def schedule(function: str, value: Any) -> Request | None:
    if value is not None and not isinstance(value, Schedule):
        raise TypeError(
            f"{function}: schedule must be a jaxscan.Schedule or None, not {type(value).__name__}."
        )
    return None if value is None else Request(value)
