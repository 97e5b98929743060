"""The logarithm of a sum of exponentials. An input of -inf is a mask, and has no gradient."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._operation import Arrays, Engine, Leaves
from jaxscan._operators.base import Derivative, Operator, Spelling, float_type
from jaxscan._operators.linear import run_with_states
from jaxscan._operators.recurrence import run_tangent
from jaxscan._sharding.shards import select
from jaxscan._sharding.steps import previous

_MAX_UNSCALED_LENGTH = 2048  # Up to this length, gains near 1 add little rounding error.


@jax.custom_jvp
def _shifted_exp(x: Array, peak: Array) -> Array:
    """Returns exp(x - peak), with `peak` taken as a constant. -inf gives 0, and +inf gives 1."""
    return jnp.exp(jnp.where(x == -jnp.inf, -jnp.inf, jnp.where(x == jnp.inf, 0, x - peak)))


_shifted_exp.defjvps(lambda dx, result, *_: dx * result, None)


def _get_fraction(x: Array) -> Array:
    """Returns x - floor(x), or 0 if `x` is not finite."""
    return jnp.where(jnp.isfinite(x), x - jnp.floor(x), 0)


class Logsumexp(Operator):
    name = "logsumexp"
    kinds = ("float",)
    identity_value = -jnp.inf
    default_type = staticmethod(float_type)

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        peak, low = select(earlier[0] <= later[0], later + earlier, earlier + later)
        gap = jnp.where(jnp.isinf(peak) & ~jnp.isnan(low), -jnp.inf, low - peak)
        return [peak + jnp.log1p(jnp.exp(gap))]

    def states(self, operands: Arrays) -> Leaves:
        return [jnp.where(x == -jnp.inf, -jnp.inf, x) for x in super().states(operands)]

    def reduce(self, x: Array) -> Arrays:
        x = self.without_nans(x)
        peak = jnp.max(lax.stop_gradient(x), self.axes, keepdims=True, initial=-jnp.inf)
        terms = _shifted_exp(x, peak)
        # One peak's term of 1 is taken out before the sum, so that terms far below it still count.
        is_peak = (lax.stop_gradient(terms) == 1).astype(x.dtype)
        peaks = self.total(is_peak)
        rest = self.total(terms - is_peak) + jnp.maximum(peaks - 1, 0)
        return {"final": peak + jnp.log1p(rest)}

    @classmethod
    def spellings(cls, dtype: np.dtype) -> list[Spelling]:
        return [(lambda x, y: [jnp.logaddexp(*x, *y)], {})]

    def scan_jvp(self, engine: Engine, operands: Arrays, tangents: Arrays) -> Derivative:
        """dy[t] = exp(y[t-1] - y[t]) dy[t-1] + exp(x[t] - y[t]) dx[t].

        Those gains are near 1, and their rounding errors would add up over a long line. There the
        recurrence runs on dy[t] exp(y[t] - level[t]), where the level is y rounded down to an
        integer. Its gain is exactly 1 unless the level changes. That costs one more pass.

        Where y is -inf both weights are 0. Where it is +inf, the last infinite input takes it all.
        """
        results, y = run_with_states(engine, self, operands)
        x, resets = operands["x"].astype(self.accumulator), operands.get("resets", False)
        initial = operands.get("initial", -jnp.inf)
        length = y.shape[self.axis]
        is_long = self.shards or jax.export.is_symbolic_dim(length) or length > _MAX_UNSCALED_LENGTH
        before = jnp.where(resets, -jnp.inf, previous(self, y, initial))
        level, level_before = (jnp.floor(y), jnp.floor(before)) if is_long else (y, before)

        def compute_weight(term: Array, is_last_infinity: Array) -> Array:
            gap = jnp.where(jnp.isinf(y), jnp.where(is_last_infinity, 0, -jnp.inf), term - level)
            return jnp.exp(gap)

        gain = compute_weight(level_before, (y == jnp.inf) & (x != jnp.inf))
        point, scaled = {**operands, "a": gain, "h": y}, dict(tangents)
        if "x" in tangents:
            scaled["b"] = compute_weight(x, x == jnp.inf) * tangents["x"].astype(y.dtype)
        if not is_long:
            return results, run_tangent(engine, self, point, scaled)
        if "initial" in tangents:
            scaled["initial"] = tangents["initial"] * jnp.exp(_get_fraction(operands["initial"]))
        states = self.replace(dict.fromkeys(self.dtypes, self.accumulator))
        derived = run_tangent(engine, states, point, scaled)
        values = results | {"out": before if self.exclusive else y}
        unscaled = {name: d * jnp.exp(-_get_fraction(values[name])) for name, d in derived.items()}
        return results, self.conform(unscaled, y.shape)

    def weights(self, engine: Engine, x: Array, result: Array) -> Array:
        # The result is rounded, which would spoil the weights of large inputs were they not scaled.
        terms = _shifted_exp(self.without_nans(x), result)
        scale = self.total(terms)
        return terms / jnp.where(scale == 0, 1, scale)

    def kernel_state(self, value: Array) -> Leaves:
        """The state (peak, rest) stands for peak + log(1 + rest), so that a small rest is kept."""
        return [value, jnp.zeros_like(value)]

    def kernel_combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        high, low = select(earlier[0] < later[0], (later, earlier), (earlier, later))
        weight = jnp.exp(jnp.where(low[0] == high[0], 0, low[0] - high[0]))
        return [high[0], high[1] + weight * (low[1] + 1)]

    def kernel_value(self, state: Leaves) -> Array:
        return state[0] + jnp.log1p(state[1])
