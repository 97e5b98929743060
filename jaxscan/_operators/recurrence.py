"""The linear recurrence h[t] = a[t] h[t-1] + b[t], and the two linear maps that differentiate it.

Both maps take the point of linearisation as `a`, `resets`, `h` (the recurrence's `out`) and
`h_initial`.

- The tangent maps (`da`, `b`, `initial`) to (`out`, `final`).
- The adjoint, its transpose, runs the other way. It maps the cotangents of those results, given as
  `b` and `initial`, to those of the operands, as `da`, `out` and `final`.

The adjoint has a kernel. Each also has a formula on the plain recurrence, which gives its higher
derivatives.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxscan._operation import Arrays, Engine, Leaves, common_shape
from jaxscan._operators import gains
from jaxscan._operators.base import Avals, Derivative, Operator
from jaxscan._operators.linear import Operands, present, run_linear, run_transposed, unbroadcast
from jaxscan._sharding.shards import Shards
from jaxscan._sharding.steps import entering, is_first, previous
from jaxscan._tuning.schedule import hint


class Recurrence(Operator):
    """Its state is `b` and then the gain `a` (gains.py): the map h -> a h + b."""

    name = "recurrence"
    scan_title = "linear_recurrence"
    operands = ("a", "b")
    identity_value = 0
    gain_leaf = 1

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        offset = gains.apply_gain(later[1:], earlier[0]) + later[0]
        return [offset, *gains.multiply_gains(earlier[1:], later[1:])]

    def identity(self) -> Leaves:
        return [jnp.zeros((), self.accumulator), *gains.make_unit_gain(self.accumulator)]

    def states(self, operands: Arrays) -> Leaves:
        """Masking the gains that are ignored keeps their NaNs out of the gradients too."""
        b, shape = operands["b"].astype(self.accumulator), common_shape(operands.values())
        ignored = operands.get("resets", False) | (
            "initial" not in operands and is_first(self, shape)
        )
        return [b, *gains.make_gain(jnp.where(ignored, 1, operands["a"].astype(self.accumulator)))]

    def scan_jvp(self, engine: Engine, operands: Arrays, tangents: Arrays) -> Derivative:
        if (formula := self.decompose) is not None:
            varied = {name: operands[name] for name in tangents}
            return jax.jvp(lambda x: formula(engine, operands | x), (varied,), (tangents,))
        results = engine(self.replace({"out": self.accumulator, **self.dtypes}), operands)
        return results, run_tangent(engine, self, operands | {"h": results["out"]}, tangents)

    def transpose(self, engine: Engine, known: Arrays, cotangents: Arrays, linear: Avals) -> Arrays:
        shape = common_shape([*linear.values(), *known.values()])
        if linear.keys() <= {"da", "b", "initial"}:
            has_da = "da" in linear or "da" in cotangents
            point = ("a", "resets", "h", "h_initial") if has_da else ("a", "resets")
            operands = {name: known.get(name) for name in point} | {"da": cotangents.get("da")}
            other = Adjoint if type(self) is not Adjoint else Tangent if has_da else Recurrence
            results = run_transposed(engine, self.to(other), operands, cotangents, linear, shape)
            return unbroadcast(results, linear)
        if (formula := self.decompose) is None:
            return super().transpose(engine, known, cotangents, linear)

        def in_h(unknown: Arrays) -> Arrays:
            """The tangent and the adjoint are linear in `h` too, which no kernel covers."""
            results = formula(engine, known | unknown)
            return {name: results[name] for name in cotangents}

        return jax.linear_transpose(in_h, linear)(cotangents)[0]

    def has_exact_identity(self) -> bool:
        return False  # The identity is 0, and 0 times a NaN gain is not 0.

    def complete_shard_total(self, finals: Leaves, operands: Arrays) -> Leaves:
        """The gain counts only if a state enters the shard and no reset drops that state."""
        a, shape = operands["a"].astype(self.accumulator), common_shape(operands.values())
        unused = jnp.zeros((1,) * len(shape), bool)
        if "initial" not in operands:
            unused |= Shards.of(self).position == 0
        if "resets" in operands:
            unused |= operands["resets"].any(self.axis, keepdims=True)
        return [*finals, *gains.reduce_gains(a, self.axis, shape[self.axis], unused)]

    def kernel_state(self, value: Array) -> Leaves:
        return [value, jnp.ones_like(value)]

    def kernel_load(self, step: Arrays) -> Leaves:
        a, b = (step[name].astype(self.accumulator) for name in self.operands)
        return [b, a]


class Tangent(Recurrence):
    name = "recurrence_tangent"
    scan_title = "linear_recurrence, derivative"
    has_kernel = False

    def decompose(self, engine: Engine, operands: Arrays) -> Arrays:
        """dh[t] = a[t] dh[t-1] + (da[t] h[t-1] + db[t])."""
        forcing = _times_previous_state(self, operands, operands["da"].astype(self.accumulator))
        if "b" in operands:
            forcing += operands["b"].astype(self.accumulator)
        return _run_plain(engine, self, operands, operands["a"], forcing)


class Adjoint(Recurrence):
    """The formulas are above RecurrenceAdjoint, in csrc/core/operators/recurrence.h."""

    name = "recurrence_adjoint"
    scan_title = "linear_recurrence, backward"
    always_exclusive = True

    def decompose(self, engine: Engine, operands: Arrays) -> Arrays:
        shape, resets = common_shape(operands.values()), operands.get("resets", False)
        unused = resets | ("final" not in self.dtypes and is_first(self.reversed, shape))
        a = jnp.where(unused, 0, operands["a"].astype(self.accumulator))
        g = jnp.broadcast_to(operands["b"].astype(self.accumulator), shape)

        states = self.replace(dict.fromkeys(("out", "final"), self.accumulator), exclusive=False)
        b = jnp.where(resets, 0, g if self.exclusive else a * g)
        u = _run_plain(engine, states, operands, a, b)
        db = previous(self, u["out"], operands.get("initial", 0))
        results = {"out": db if self.exclusive else db + g, "final": u["final"]}
        if "da" in self.dtypes:
            results["da"] = _times_previous_state(self.reversed, operands, results["out"])
        return self.conform(results, shape)

    def has_exact_identity(self) -> bool:
        return True  # Its kernel starts from a cotangent of 0 anyway.

    def shard_boundary(self, operands: Arrays) -> Arrays:
        """It reads the recurrence's state one step before the shard."""
        if "h" not in operands:
            return {}
        forward, h = self.reversed, operands["h"].astype(self.accumulator)
        if self.exclusive:
            before = forward.take(h, 0, 1)
        else:
            before = jnp.asarray(entering(forward, h, operands.get("h_initial", 0)))
        if "h_initial" in operands:
            return {"h_initial": before}
        first = is_first(forward, common_shape(operands.values()))
        return {"h_initial": before, "resets": operands.get("resets", False) | first}

    def kernel_load(self, step: Arrays) -> Leaves:
        g, a = super().kernel_load(step)
        return [jnp.where(step.get("resets", False), 0, g if self.exclusive else a * g), a]

    def kernel_store(self, step: Arrays, state: Leaves, identity: Callable[[], Leaves]) -> Arrays:
        """A step also has "next_h", which is `h` at the next step of this scan."""
        u, exclusive, dtype = state[0], self.exclusive, self.accumulator
        results = {"final": u, "out": u if exclusive else u + step["b"].astype(dtype)}
        if "h" in step:
            h = step["h" if exclusive else "next_h"].astype(dtype)
            absent = step.get("resets", False)
            if "h_initial" in step:
                h = jnp.where(step["last"], step["h_initial"].astype(dtype), h)
            else:
                absent |= step["last"]
            results["da"] = jnp.where(absent, 0, results["out"] * h)
        return results


def run_tangent(engine: Engine, scan: Operator, point: Arrays, tangents: Operands) -> Arrays:
    """Returns the tangent of the recurrence whose operands, and result `h`, are in `point`."""
    da, db, dinitial = map(tangents.get, ("a", "b", "initial"))
    linear = {"a": point["a"], "resets": point.get("resets"), "b": db, "initial": dinitial}
    if da is None:
        return run_linear(engine, scan.to(Recurrence), linear, point["h"].shape)
    linear |= {"h": point["h"], "h_initial": point.get("initial"), "da": da}
    return engine(scan.to(Tangent, schedule=hint(scan.schedule)), present(linear))


def _run_plain(engine: Engine, scan: Operator, operands: Arrays, a: Array, b: Array) -> Arrays:
    shared: Arrays = {name: operands[name] for name in ("resets", "initial") if name in operands}
    return engine(scan.to(Recurrence), {"a": a, "b": b, **shared})


def _times_previous_state(forward: Operator, operands: Arrays, factor: Array) -> Array:
    """Returns factor[t] h[t-1], and exactly 0 where there is no state."""
    shape = common_shape(operands.values())
    h = operands["h"].astype(forward.accumulator)
    absent = operands.get("resets", False)
    if "h_initial" not in operands:
        absent = absent | is_first(forward, shape)
    if not forward.exclusive:
        h = previous(forward, jnp.broadcast_to(h, shape), operands.get("h_initial", 0))
    return jnp.where(absent, 0, factor) * jnp.where(absent, 0, h)
