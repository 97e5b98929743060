"""Defines what an operator is. The primitive, the reference, fusion and sharding all use it.

An operator is a subclass, and an instance is one use of it, with its axes, types and options.
A scan of one array needs only `name`, `identity_value` and `combine`, and for floats `scan_jvp`.
A *state* is a list of arrays. By default its first is the scan's value, and an index or a gain may
follow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxscan._compiler.scalar.dtypes import HALVES
from jaxscan._operation import Arrays, Engine, Leaves, Operation
from jaxscan._sharding.shards import Shards, masked_combine, select

Derivative = tuple[Arrays, Arrays]  # These are the results, and their tangents that are not zero.
Avals = dict[str, ShapedArray]
# A user may write an operator as such a combine of states. The options then go with it.
Spelling = tuple[Callable[[Leaves, Leaves], Leaves], dict[str, bool]]

_KINDS = {"bool": "b", "integer": "iu", "float": "f", "complex": "c"}


class Operator(Operation):
    name: str  # The kernel has this name in C++, with "reduce_" before it for a reduction.
    scan_title: str = ""  # Messages name its scan so. By default, it is "cum" and the name.
    operands: tuple[str, ...] = ("x",)  # These have a value at each step. The last is scanned.
    kinds: tuple[str, ...] = ("bool", "integer", "float", "complex")  # It computes in these.
    identity_value: ArrayLike
    is_arithmetic = True  # Otherwise it only selects among its inputs, and so rounds nothing.
    has_kernel = True
    always_exclusive = False  # Its kernel stores the state before each step, whatever the options.
    # This leaf of a kernel's state is a product of gains, which may overflow or underflow.
    gain_leaf: int | None = None
    # A derived operator has this formula, which runs it by way of simpler ones.
    decompose: Callable[[Engine, Arrays], Arrays] | None = None

    @property
    def title(self) -> str:
        """The operation in the words of the public API."""
        return f"reduce, {self.name}" if self.reduces else self.scan_title or f"cum{self.name}"

    @property
    def kernel_name(self) -> str:
        return "indexed_" * (self.index_type is not None) + "reduce_" * self.reduces + self.name

    def to(self, operator: type[Operator], **changes: Any) -> Operator:
        """Returns the same operation with another operator."""
        return operator(**vars(self)).replace(**changes)

    # The next ones give its types.

    @classmethod
    def accepts(cls, dtype: np.dtype) -> bool:
        """NumPy gives bfloat16 no kind, and gives one to an 8-bit float that no kernel takes."""
        kind = "f" if dtype in HALVES else dtype.kind
        is_listed = any(kind in _KINDS[name] for name in cls.kinds)
        return is_listed and (kind != "f" or dtype.itemsize > 1)

    @staticmethod
    def default_type(given: np.dtype) -> np.dtype:
        """Returns the result's type for inputs of this type, if the caller names none."""
        return given

    @classmethod
    def accumulator_type(cls, result: np.dtype) -> np.dtype:
        # Arithmetic on bools counts in floats, which cannot wrap round to False.
        counts = result == np.bool_ and cls.is_arithmetic
        return np.dtype(np.float32) if counts or result in HALVES else result

    @classmethod
    def final_type(cls, result: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if result in HALVES and cls.is_arithmetic else result

    # The next ones define it in plain JAX, in a form that JAX can differentiate.

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        raise NotImplementedError

    def identity(self) -> Leaves:
        return [jnp.asarray(self.identity_value, self.accumulator)]

    def initial(self, operands: Arrays) -> Leaves | None:
        if "initial" not in operands:
            return None
        if self.index_type is not None:
            return [operands["initial"], operands["initial_index"]]
        return [operands["initial"], *self.identity()[1:]]

    def states(self, operands: Arrays) -> Leaves:
        """Returns the state of each step alone."""
        return [operands["x"].astype(self.accumulator)]

    def get_value(self, state: Leaves) -> Array:
        """Returns the scan's result for a state."""
        return state[0]

    def reduce(self, x: Array) -> Arrays:
        raise NotImplementedError

    def without_nans(self, x: Array) -> Array:
        """Replaces the NaNs that are to be ignored by the identity."""
        if not self.ignore_nan:
            return x
        return jnp.where(jnp.isnan(x), jnp.asarray(self.identity_value).astype(x.dtype), x)

    @classmethod
    def spellings(cls, dtype: np.dtype) -> list[Spelling]:
        """Lists the combines that `associative_scan` should recognise as this operator."""
        return [(cls(axes=(-1,), accumulator=dtype).combine, {})]

    # The next ones are its derivatives. Tangents and cotangents that are zero are left out.

    def scan_jvp(self, engine: Engine, operands: Arrays, tangents: Arrays) -> Derivative:
        raise NotImplementedError

    def reduction_jvp(self, engine: Engine, x: Array, dx: Array) -> Derivative:
        """The tangent is the sum of dx, weighted by each element's influence.

        XLA fuses the weights into that sum, or into the broadcast that is its transpose, so each
        is one pass and needs no kernel.
        """
        results, dx = self.reduce_and_mask(engine, x, dx.astype(self.accumulator))
        weights = self.weights(engine, x.astype(self.accumulator), results["final"])
        return results, {"final": self.total(dx if weights is None else weights * dx)}

    def reduce_and_mask(self, engine: Engine, x: Array, dx: Array) -> tuple[Arrays, Array]:
        """Returns the results, and dx with zeros for the elements that have no influence.

        A weight of 0 would not do, as it lets a NaN in the tangent or the cotangent spread.
        """
        results = engine(self, {"x": x})
        return results, jnp.where(jnp.isnan(x), 0, dx) if self.ignore_nan else dx

    def weights(self, engine: Engine, x: Array, result: Array) -> Array | None:
        """Returns the derivative of a reduction by each element, or None if that is 1."""
        return jnp.sign(self.without_nans(x)) if self.magnitude else None

    def transpose(self, engine: Engine, known: Arrays, cotangents: Arrays, linear: Avals) -> Arrays:
        """Returns the cotangents of the `linear` operands."""
        cause = f"{self.title}: it is not linear in {' and '.join(linear)}, so it cannot be"
        if self.reduces:
            cause = "reduce: only a plain sum or mean is linear, and can be"
        raise TypeError(f"{cause} transposed. Use jax.vjp.")

    # The next ones carry it across shards.

    def has_exact_identity(self) -> bool:
        """Whether a scan from the identity gives the same results as a scan from no state."""
        return True

    def complete_shard_total(self, finals: Leaves, operands: Arrays) -> Leaves:
        """Returns the state of all a shard's steps, given the final results of its scan."""
        return finals

    def shard_boundary(self, operands: Arrays) -> Arrays:
        """Returns any operands that a shard needs from its neighbour, beside the carry."""
        return {}

    def all_reduce(self, ring: Shards, reduce: Callable[[Operator], Arrays], x: Array) -> Arrays:
        """Returns the reduction of all the shards. `reduce` gives that of this one, `x`."""
        merge = masked_combine(self.merge)
        return ring.share(ring.only_last(ring.prefixes(merge, reduce(self))))

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        """Joins the results of two shards. A NaN that the arithmetic made is not one to ignore."""
        pair = jnp.stack([first["final"], second["final"]], -1)
        results = self.replace(axes=(-1,), ignore_nan=False).reduce(pair)
        return {"final": results["final"][..., 0]}

    # The rest is the C++ operator again, on scalars, from which `fuse` generates kernels. A `step`
    # has the operands at one step, its "position" along the axis, and whether it is the "last".

    def kernel_state(self, value: Array) -> Leaves:
        return [value]

    def kernel_combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        return self.combine(earlier, later)

    def kernel_value(self, state: Leaves) -> Array:
        return state[0]

    def kernel_load(self, step: Arrays) -> Leaves:
        x = step["x"].astype(self.accumulator)
        x = jnp.abs(x) if self.magnitude else x
        first, *rest = state = self.kernel_state(x)
        if not self.ignore_nan:
            return state
        skipped = [jnp.full_like(first, self.identity_value), *map(jnp.zeros_like, rest)]
        return select(jnp.isnan(x), skipped, state)

    def kernel_store(self, step: Arrays, state: Leaves, identity: Callable[[], Leaves]) -> Arrays:
        """Returns every result. Those for a line are stored only with the final state."""
        finals = {"final": self.kernel_value(state), "final_index": state[-1]}
        if self.exclusive and "resets" in step:
            state = select(step["resets"], identity(), state)
        return finals | {"out": self.kernel_value(state), "index": state[-1]}


def decomposing(engine: Engine) -> Engine:
    """Returns an engine that runs a derived operator by its formula."""
    return lambda operation, operands: operation.decompose(engine, operands)


def float_type(given: np.dtype) -> np.dtype:
    """Returns the type in which to compute an inexact function of values of this type."""
    if jnp.issubdtype(given, jnp.inexact):
        return given
    return np.dtype(np.float64 if given.itemsize == 8 else np.float32)


def magnitude(x: Array) -> Array:
    """Returns |x|, with a derivative of 0 at 0."""
    return jnp.where(x == 0, jnp.zeros((), x.real.dtype), jnp.abs(x))
