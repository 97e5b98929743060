"""Tests on real data whether a combine function is associative."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscan._api.elements import CombineFunction, Elements
from jaxscan._operation import Leaves

_NAME = "check_associative"
_MAX_STEPS = 729  # This many are tried from the start, and as many from the end.


def check_associative(fn: CombineFunction, elems: Any, axis: int = 0) -> None:
    """Raises ValueError, with a counterexample, unless fn(fn(a, b), c) is fn(a, fn(b, c)).

    It tries runs of three neighbours in `elems`, and then of what those combine to. Floats may
    differ by the square root of their precision, relative to the largest in the element. Passing is
    evidence, not proof.

    Args:
        fn: As for `associative_scan`.
        elems: At least three elements, which are not traced.
        axis: The axis that would be scanned.
    """
    elements = Elements.of(_NAME, fn, elems, axis)
    if any(isinstance(x, jax.core.Tracer) for x in elements.leaves):
        raise TypeError(f"{_NAME}: elems must have values. Call it outside jit, vmap and grad.")
    length = elements.length
    if length < 3:
        raise ValueError(f"{_NAME}: it takes 3 elements or more along the axis, not {length}.")

    def take(leaves: Leaves, *bounds: int | None) -> Leaves:
        return [x[(slice(None),) * elements.axis + (slice(*bounds),)] for x in leaves]

    leaves = [jnp.asarray(x) for x in jax.device_get(elements.leaves)]  # On one device.
    for start in {0, max(0, length - _MAX_STEPS)}:
        level = take(leaves, start, start + _MAX_STEPS)
        while level[0].shape[elements.axis] >= 3:
            a, b, c = take(level, -2), take(level, 1, -1), take(level, 2, None)
            left = elements.combine(elements.combine(a, b), c)
            right = elements.combine(a, elements.combine(b, c))
            _compare(elements, left, right, {"a": a, "b": b, "c": c})
            level = take(left, 0, None, 3)


def _compare(elements: Elements, left: Leaves, right: Leaves, operands: dict[str, Leaves]) -> None:
    for leaf, path in enumerate(elements.paths):
        arrays = [left[leaf], right[leaf], *(leaves[leaf] for leaves in operands.values())]
        wrong = _differs(*(np.moveaxis(np.asarray(x), elements.axis, 0) for x in arrays))
        if not wrong.any():
            continue
        step, *index = map(int, np.argwhere(wrong)[0])
        shown = operands | {"fn(fn(a, b), c)": left, "fn(a, fn(b, c))": right}
        lines = [f"  {name} = {_show(elements, leaves, step)}" for name, leaves in shown.items()]
        place = f"result{path}{index or ''}" if path or index else "the result"
        raise ValueError(
            "\n".join([f"{_NAME}: fn is not associative. It differs in {place}:", *lines])
        )


def _show(elements: Elements, leaves: Leaves, step: int) -> str:
    with np.printoptions(threshold=16):
        return str(
            elements.tree.unflatten([np.take(np.asarray(x), step, elements.axis) for x in leaves])
        )


def _differs(left: np.ndarray, right: np.ndarray, *operands: np.ndarray) -> np.ndarray:
    if not jnp.issubdtype(left.dtype, jnp.inexact):
        return left != right
    precision = jnp.finfo(left.dtype)
    wide = np.stack([x.astype(complex) for x in (left, right, *operands)])
    sizes = (
        np.nan_to_num(np.abs(wide), posinf=0).reshape(len(wide), len(left), -1).max(2, initial=0)
    )
    # Terms that cancel leave an error in proportion to their own size.
    eps = float(precision.eps)
    allowed = eps**0.5 * sizes[:2].max(0) + 8 * eps * sizes.max(0) + float(precision.tiny)
    allowed = allowed.reshape(-1, *[1] * (left.ndim - 1))
    with np.errstate(invalid="ignore"):
        near = np.abs(wide[0] - wide[1]) <= allowed
    # Regrouping may overflow on one side, or turn an infinity into NaN.
    return ~near & (np.isfinite(wide[0]) | np.isfinite(wide[1])) & ~_overflows(wide, precision)


def _overflows(values: np.ndarray, precision: Any) -> np.ndarray:
    is_finite = np.isfinite(values)
    largest = np.abs(np.nan_to_num(values)).max(0, where=is_finite, initial=0)
    return ~(is_finite[0] & is_finite[1]) & (largest > float(precision.max) ** 0.5)
