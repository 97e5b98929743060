"""The product. Its derivatives divide by nothing, so they are exact at zeros."""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array

from jaxscan._operation import Arrays, Engine, Leaves, common_shape
from jaxscan._operators import gains
from jaxscan._operators.base import Avals, Derivative, Operator
from jaxscan._operators.recurrence import Recurrence, run_tangent
from jaxscan._operators.sum import Sum
from jaxscan._sharding import explicit
from jaxscan._sharding.shards import select


class Product(Operator):
    """Its state is a gain (gains.py)."""

    name = "product"
    scan_title = "cumprod"
    identity_value = 1
    gain_leaf = 0
    default_type = staticmethod(Sum.default_type)

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        return gains.multiply_gains(earlier, later)

    def identity(self) -> Leaves:
        return gains.make_unit_gain(self.accumulator)

    def initial(self, operands: Arrays) -> Leaves | None:
        return gains.make_gain(operands["initial"]) if "initial" in operands else None

    def states(self, operands: Arrays) -> Leaves:
        return gains.make_gain(*super().states(operands))

    def get_value(self, state: Leaves) -> Array:
        return gains.evaluate_gain(state)

    def reduce(self, x: Array) -> Arrays:
        # JAX cannot differentiate a product across shards.
        x = explicit.gather(self.without_nans(x), self.axes)
        return {"final": jnp.prod(x, self.axes, x.dtype, keepdims=True)}

    def scan_jvp(self, engine: Engine, operands: Arrays, tangents: Arrays) -> Derivative:
        """A product is the recurrence with a = x and b = 0 from a state of 1; at a reset, b = x."""
        shape = common_shape(operands.values())
        results = engine(self.replace({**self.dtypes, "out": self.accumulator}), operands)
        one = jnp.ones((1,) * len(shape), self.accumulator)
        point = {"initial": one, **operands, "a": operands["x"], "h": results["out"]}
        dx, resets = tangents.get("x"), operands.get("resets")
        db = None if resets is None or dx is None else jnp.where(resets, dx, 0)
        results = self.conform(results, shape)
        return results, run_tangent(engine, self, point, {**tangents, "a": dx, "b": db})

    def weights(self, engine: Engine, x: Array, result: Array) -> Array:
        """Along each axis in turn, it multiplies what lies before by what lies after."""
        x, factors = self.without_nans(x), []
        for axis in reversed(self.axes):
            scan = Product(axes=(axis,), accumulator=x.dtype, exclusive=True)
            before = engine(scan.replace({"out": x.dtype, "final": x.dtype}), {"x": x})
            after = engine(scan.replace({"out": x.dtype}, reverse=True), {"x": x})
            factors.append(before["out"] * after["out"])
            x = before["final"]
        return functools.reduce(jnp.multiply, factors)

    def transpose(self, engine: Engine, known: Arrays, cotangents: Arrays, linear: Avals) -> Arrays:
        if list(linear) != ["initial"]:
            return super().transpose(engine, known, cotangents, linear)
        return self.to(Recurrence).transpose(engine, known | {"a": known["x"]}, cotangents, linear)

    def complete_shard_total(self, finals: Leaves, operands: Arrays) -> Leaves:
        """Unless a reset drops the carry, the shard's own product may be out of range."""
        x, shape = operands["x"].astype(self.accumulator), common_shape(operands.values())
        resets = operands.get("resets", jnp.zeros((1,) * len(shape), bool))
        has_reset = resets.any(self.axis, keepdims=True)
        product = gains.reduce_gains(x, self.axis, shape[self.axis], has_reset)
        return (
            select(has_reset, gains.make_gain(*finals), product)
            if "resets" in operands
            else product
        )

    def has_exact_identity(self) -> bool:
        return self.accumulator.kind != "c"  # A complex 1 times an infinity has a NaN part.
