"""Checks whether two results differ by more than rounding."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np


@np.errstate(over="ignore", invalid="ignore")
def mismatch(
    actual: np.ndarray, expected: np.ndarray, roundings: int, slack: float = 0
) -> str | None:
    """Says where they differ. A float may be off by so many roundings of the largest.

    `slack` is the size of terms that may have cancelled, if that is larger.
    """
    wrong = actual != expected
    if jnp.issubdtype(expected.dtype, jnp.inexact) and wrong.any():
        wide = np.float32 if expected.itemsize < 4 else expected.dtype
        ours, theirs = np.asarray(actual, wide), np.asarray(expected, wide)
        size, is_finite = np.abs(theirs), np.isfinite(theirs)
        error = np.abs(ours - theirs)
        # Halves accumulate in float32, so they are as near as float32 is, or one rounding away.
        eps = float(jnp.finfo(expected.dtype).eps)
        largest = max(float(size.max(initial=0, where=is_finite)), slack)
        allowed = eps * size + roundings * min(eps, 2.0**-23) * largest
        wrong &= ~(is_finite & (error <= allowed)) & ~(np.isnan(ours) & np.isnan(theirs))
    if not wrong.any():
        return None
    index = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum():,} wrong, first at {index}: {actual[index]}, not {expected[index]}"
