"""The maximum or minimum, perhaps with its index. The winning element gets all the gradient."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._operation import LINE_RESULTS, Arrays, Engine, Leaves, common_shape
from jaxscan._operators.base import Derivative, Operator, Spelling, magnitude
from jaxscan._operators.linear import run_linear, run_with_states
from jaxscan._operators.sum import Sum
from jaxscan._sharding.shards import select
from jaxscan._sharding.steps import is_first, previous


def extreme_values(dtype: np.dtype) -> tuple[Any, Any]:
    """Returns the lowest and highest values of a real type."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype), np.array(jnp.iinfo(dtype).max, dtype)
    return (False, True) if dtype == np.bool_ else (-np.inf, np.inf)


def unsigned(x: Array) -> Array:
    """The lowest integer's magnitude wraps, and is right again as unsigned."""
    return x.astype(f"u{x.dtype.name}") if x.dtype.kind == "i" else x


class Extremum(Operator):
    name = "extremum"
    kinds = ("bool", "integer", "float")
    is_arithmetic = False
    identity_value = 0  # This serves only for the weight of an ignored NaN. See `identity`.

    @property
    def title(self) -> str:
        word = "min" if self.minimum else "absmax" if self.magnitude else "max"
        return super().title.replace(self.name, word)

    def _sort_key(self, value: Array) -> Array:
        return unsigned(value) if self.magnitude else value

    def _later_wins(self, earlier: Leaves, later: Leaves) -> Array:
        """Defines the order of states, with its rules for NaNs and ties."""

        def beats(x: Array, y: Array) -> Array:
            nan, number = (y, x) if self.ignore_nan else (x, y)
            return (x < y if self.minimum else x > y) | (jnp.isnan(nan) & ~jnp.isnan(number))

        def replaces(x: Array, y: Array) -> Array:
            return beats(y, x) if self.ties_first else ~beats(x, y)

        x, y = self._sort_key(earlier[0]), self._sort_key(later[0])
        wins = replaces(x, y)
        if self.reduces and self.index_type is not None:  # Partial results come in any order.
            return jnp.where(earlier[1] < later[1], wins, ~replaces(y, x))
        return wins

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        return select(self._later_wins(earlier, later), later, earlier)

    def identity(self) -> Leaves:
        dtype, index = self.accumulator, self.index_type
        worst = jnp.asarray(extreme_values(dtype)[self.minimum], dtype)
        return [worst] if index is None else [worst, jnp.asarray(-1, index)]

    def states(self, operands: Arrays) -> Leaves:
        state = super().states(operands)
        if self.index_type is not None:
            positions = self.positions(common_shape(operands.values()), self.index_type)
            state.append(positions + operands.get("index_offset", 0))
        return state

    def reduce(self, x: Array) -> Arrays:
        if self.magnitude:
            x = magnitude(x)
        keys = lax.stop_gradient(self._sort_key(x))
        is_nan, axes = jnp.isnan(keys), self.axes
        worst = extreme_values(keys.dtype)[self.minimum]
        choose = jnp.min if self.minimum else jnp.max
        best = choose(jnp.where(is_nan, worst, keys), axes, keepdims=True)
        nan_wins = (jnp.all if self.ignore_nan else jnp.any)(is_nan, axes, keepdims=True)
        equals = jnp.where(nan_wins, is_nan, keys == best)

        positions = self.positions(x.shape, self.dtypes.get("final_index", int))
        highest = jnp.iinfo(positions.dtype).max
        tie, loser = (jnp.min, highest) if self.ties_first else (jnp.max, 0)
        index = tie(jnp.where(equals, positions, loser), axes, keepdims=True)
        chosen = jnp.where(positions == index, x, jnp.zeros((), x.dtype))
        return {"final": self.total(chosen), "final_index": index}

    @classmethod
    def spellings(cls, dtype: np.dtype) -> list[Spelling]:
        return [
            (lambda x, y: [jnp.maximum(*x, *y)], {}),
            (lambda x, y: [jnp.minimum(*x, *y)], {"minimum": True}),
        ]

    def scan_jvp(self, engine: Engine, operands: Arrays, tangents: Arrays) -> Derivative:
        """The tangent is that of the winner: a sum that restarts whenever a step takes over."""
        results, y = run_with_states(engine, self, operands)
        resets = operands.get("resets", False)
        before = previous(self, y, operands.get("initial", 0))
        wins = resets | self._later_wins([before], [operands["x"].astype(y.dtype)])
        if "initial" not in operands:
            wins |= is_first(self, y.shape)
        dx = jnp.where(wins, tangents["x"], 0) if "x" in tangents else None
        dtypes = {name: dtype for name, dtype in self.results if name in ("out", "final")}
        cleared = dict.fromkeys(self.flags.keys() - {"reverse"}, False)
        linear = {"x": dx, "resets": wins, "initial": tangents.get("initial")}
        derived = run_linear(engine, self.to(Sum, results=dtypes, **cleared), linear, y.shape)
        if self.exclusive:
            shifted = previous(self, derived["out"], tangents.get("initial", 0))
            derived["out"] = jnp.where(resets, 0, shifted)
        return results, derived

    def reduce_and_mask(self, engine: Engine, x: Array, dx: Array) -> tuple[Arrays, Array]:
        steps = math.prod(self.steps_shape(x.shape))
        index = jnp.int32 if not isinstance(steps, int) or steps <= 2**31 else jnp.int64
        results = engine(self.replace({"final_index": index} | self.dtypes), {"x": x})
        chosen = results["final_index"]
        return results, jnp.where(self.positions(x.shape, chosen.dtype) == chosen, dx, 0)

    def has_exact_identity(self) -> bool:
        return False  # The identity has an index, and can win a tie or beat an ignored NaN.

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        earlier, later = ([x[name] for name in LINE_RESULTS if name in x] for x in (first, second))
        return select(self._later_wins(earlier, later), second, first)

    def kernel_load(self, step: Arrays) -> Leaves:
        x = step["x"].astype(self.accumulator)
        x = jnp.abs(x) if self.magnitude else x
        if self.index_type is None:
            return [x]
        return [x, step["position"] * step.get("index_stride", 1) + step.get("index_offset", 0)]

    def kernel_combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        if self.index_type is not None:
            return select(self._later_wins(earlier, later), later, earlier)
        x, y = self._sort_key(earlier[0]), self._sort_key(later[0])
        best = (jnp.minimum if self.minimum else jnp.maximum)(x, y)
        if self.ignore_nan:
            best = jnp.where(jnp.isnan(x), y, jnp.where(jnp.isnan(y), x, best))
        return [best.astype(self.accumulator)]
