"""The Euclidean norm, scaled so that no square overflows or underflows."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxscan._operation import Arrays, Engine, Leaves
from jaxscan._operators.base import Operator, float_type

# For each size of float, terms above the first number or below its reciprocal are scaled by the
# second before they are squared.
_THRESHOLDS = {4: (2.0**40, 2.0**84), 8: (2.0**330, 2.0**680)}


def _safe_scale(size: Array) -> Array:
    """Returns a constant near `size` whose reciprocal is normal too, as XLA may multiply by it."""
    tiny = jnp.finfo(size.dtype).tiny
    return jnp.clip(lax.stop_gradient(size), 4 * tiny, 0.25 / tiny)


class Norm(Operator):
    name = "norm"
    kinds = ("float",)
    identity_value = 0
    default_type = staticmethod(float_type)

    def reduce(self, x: Array) -> Arrays:
        x = self.without_nans(x)
        sizes = lax.stop_gradient(jnp.abs(x))
        scale = _safe_scale(jnp.max(sizes, self.axes, keepdims=True, initial=-jnp.inf))
        scaled = x / scale
        # The selection changes nothing. Without it, XLA squares a constant x and its scale apart.
        squares = self.total(jnp.square(jnp.where(jnp.isnan(scaled), x, scaled)))
        root = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
        return {"final": root * scale}

    def weights(self, engine: Engine, x: Array, result: Array) -> Array:
        # Unscaled, the norm's reciprocal or, in a second derivative, its square could underflow.
        scale = _safe_scale(result)
        norm = result / scale
        # The barrier keeps XLA from joining the two divisions.
        scaled = lax.optimization_barrier(1 / scale) * self.without_nans(x)
        return jnp.where(norm == 0, 0, scaled / jnp.where(norm == 0, 1, norm))

    def kernel_state(self, value: Array) -> Leaves:
        """The state has sums of the small, the middle and the large squares (Blue's method)."""
        large, up = _THRESHOLDS[value.dtype.itemsize]
        is_small, is_large = jnp.abs(value) < 1 / large, jnp.abs(value) > large
        scaled = jnp.where(is_small, value * up, jnp.where(is_large, value * (1 / up), value))
        square = jnp.square(scaled)
        return [jnp.where(mask, square, 0) for mask in (is_small, ~(is_small | is_large), is_large)]

    def kernel_combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        return list(map(jnp.add, earlier, later))

    def kernel_value(self, state: Leaves) -> Array:
        (small, middle, big), (_, up) = state, _THRESHOLDS[self.accumulator.itemsize]
        plain = jnp.where(middle == 0, jnp.sqrt(small) / up, jnp.sqrt(middle + small / up / up))
        return jnp.where(big == 0, plain, jnp.sqrt(big + middle / up / up) * up)
