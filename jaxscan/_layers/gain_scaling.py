"""Scales second-order sections, so that the signals between them stay in a float's range."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def balance_gains(sos: Any) -> tuple[Any, Any]:
    """Distributes a cascade's gain among its sections. It takes NumPy's arrays, or JAX's.

    SciPy puts the whole gain in the first section, which for a narrow filter makes the signal so
    small there that it is flushed to zero. This multiplies each section's output by a power of two,
    which changes no other bit of the result. The factor moves the peak gains of the sections before
    and after that point towards 1, and stops when either gets there. So neither the signal nor its
    cotangent is closer to underflow or overflow than without it.

    Returns:
        The sections, and those factors. A section's state is multiplied by its factor too.
    """
    xp = sos.__array_namespace__()
    values, limits = sos if xp is np else lax.stop_gradient(sos), xp.finfo(sos.dtype)
    b0, b1, b2, a0, a1, a2 = (values[:, i, None] for i in range(6))
    subnormals = 0 if xp is np else _normalize_subnormals(values[:, :3])
    # A peak is near a pole, or else broad enough to be found among a few other frequencies.
    root = xp.sqrt(a1 * a1 - 4 * a0 * a2 + 0j)
    poles = xp.concat([root - a1, -root - a1])[:, 0]
    z = xp.exp(1j * xp.concat([xp.angle(poles), xp.linspace(0, np.pi, 8)]))[None]
    # The gradient of a zero numerator passes through the section, as if that numerator were 1.
    is_zero = ((values[:, :3] == 0) & (subnormals == 0)).all(1, keepdims=True)
    top = xp.maximum(abs((b0 * z + b1) * z + xp.where(is_zero, 1, b2)), limits.tiny)
    bottom = xp.maximum(abs((a0 * z + a1) * z + a2), limits.eps)
    gains = xp.log2(top) - xp.log2(bottom)
    before, after = xp.cumsum(gains, 0).max(1)[:-1], xp.cumsum(gains[::-1], 0).max(1)[::-1][1:]
    shifts = xp.nan_to_num(xp.clip(0, xp.minimum(-before, after), xp.maximum(-before, after)))
    shifts = xp.clip(shifts, limits.minexp, -limits.minexp).astype(int)
    factors = xp.ldexp(xp.ones(len(sos) + 1, limits.dtype), xp.pad(shifts, 1))
    ratios = (factors[1:] / factors[:-1])[:, None]
    numerators = sos[:, :3] * ratios
    numerators += xp.where(numerators == 0, subnormals * (ratios * limits.tiny), 0)
    return xp.concat([numerators, sos[:, 3:]], axis=1), factors[1:]


def _normalize_subnormals(x: Array) -> Array:
    """Returns `x / tiny` where `x` is subnormal, and 0 elsewhere.

    XLA's arithmetic treats a subnormal number as zero, so this reads the bits.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(_normalize_subnormals(x.real), _normalize_subnormals(x.imag))
    limits = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{limits.bits}")
    magnitude = bits & jnp.iinfo(bits.dtype).max
    mantissa = jnp.where(magnitude >> limits.nmant == 0, jnp.sign(bits) * magnitude, 0)
    # Without the barrier, XLA could fold `eps` and a later `tiny` into one subnormal constant.
    return lax.optimization_barrier(mantissa.astype(x.dtype) * limits.eps)
