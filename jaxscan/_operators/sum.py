"""The sum, which is its own derivative."""

from __future__ import annotations

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscan._operation import Arrays, Engine, Leaves, common_shape
from jaxscan._operators.base import Avals, Derivative, Operator, magnitude
from jaxscan._operators.linear import run_linear, run_transposed, unbroadcast
from jaxscan._sharding.shards import Shards
from jaxscan._sharding.steps import is_first, previous


class Sum(Operator):
    name = "sum"
    identity_value = 0

    @staticmethod
    def default_type(given: np.dtype) -> np.dtype:
        return jnp.result_type(int) if given == np.bool_ else given

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        return list(map(operator.add, earlier, later))

    def reduce(self, x: Array) -> Arrays:
        terms = self.without_nans(x)
        return {"final": self.total(magnitude(terms) if self.magnitude else terms)}

    def scan_jvp(self, engine: Engine, operands: Arrays, tangents: Arrays) -> Derivative:
        results = engine(self, operands)
        linear = {"resets": operands.get("resets"), **tangents}
        return results, run_linear(engine, self, linear, common_shape(operands.values()))

    def transpose(self, engine: Engine, known: Arrays, cotangents: Arrays, linear: Avals) -> Arrays:
        """A scan's transpose is the sum the other way, whose segments start where these end."""
        if self.ignore_nan or self.magnitude:
            return super().transpose(engine, known, cotangents, linear)
        if self.reduces:
            total = jax.linear_transpose(
                lambda x: self.total(x.astype(self.accumulator)), linear["x"]
            )
            return {"x": total(cotangents["final"])[0]}
        shape, operands = common_shape([*linear.values(), *known.values()]), {}
        if "resets" in known:
            resets = known["resets"] | jnp.zeros(self.steps_shape(shape), bool)
            operands["resets"] = previous(self.reversed, resets, False)
        results = run_transposed(engine, self, operands, cotangents, linear, shape)
        if "resets" in known and "initial" in linear:
            dropped = (resets & is_first(self, shape)).any(self.axis, keepdims=True)
            results["initial"] = jnp.where(dropped, 0, results["initial"])
        return unbroadcast(results, linear)

    def all_reduce(self, ring: Shards, reduce: Callable[[Operator], Arrays], x: Array) -> Arrays:
        return ring.share(reduce(self))
