"""A kernel call that XLA's partitioner can split among devices, once the program is lowered.

The partitioner cuts the leading *batch* axes of every operand and result alike, whatever their
extents, and gathers the rest. So the axes that may be cut are moved to the front, with layouts that
leave memory as it is, and the handler gets the attribute `dims` to see them in their places again.

An operand that broadcasts along a batch axis, and the scratch, have a copy there for each device.
Copies lie outermost in memory, and a kernel reads its first.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jaxscan import _jax_compat
from jaxscan._runtime.backends import Backend

Shape = tuple[int, ...]


def call(
    backend: Backend,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    attributes: dict[str, Any],
    batch: Sequence[int],
    scratch_bytes: Callable[[Callable[[Shape], Shape]], int],
) -> list[Array]:
    """Calls a scan or a reduction, whose arrays have one rank and broadcast together.

    `scratch_bytes` is given a function from an array's shape to that of its shard.
    """
    given = [x.shape for x in inputs] + [x.shape for x in outputs]
    full = np.max(given, 0).tolist()
    order = [*batch, *(d for d in range(len(full)) if d not in batch)]
    # Where the operands' shardings differ, the partitioner follows the first.
    ranked = sorted(range(len(inputs)), key=lambda i: -math.prod(inputs[i].shape))
    places = [*ranked, *range(len(inputs), len(inputs) + len(outputs))]
    arrays = [
        Reordered(shape, order, {d: min(backend.devices, full[d]) for d in batch if shape[d] == 1})
        for shape in (given[i] for i in places)
    ]
    attributes = attributes | {
        "slots": attributes["slots"][places],
        "dims": np.array([array.dims for array in arrays], np.int32).ravel(),
    }
    return call_on_arrays(
        backend,
        attributes,
        arrays,
        [inputs[i] for i in ranked],
        [x.dtype for x in outputs],
        [full[d] for d in batch],
        lambda cuts: scratch_bytes(functools.partial(shard, {batch[d]: cuts[d] for d in cuts})),
        [full[d] for d in order[len(batch) :]],
    )


def call_on_arrays(
    backend: Backend,
    attributes: dict[str, Any],
    arrays: Sequence[Reordered],
    inputs: Sequence[Array],
    dtypes: Sequence[np.dtype],
    batch: Sequence[int],
    scratch_bytes: Callable[[dict[int, int]], int],
    whole: Sequence[int] = (),
) -> list[Array]:
    """`arrays` describes the inputs and then the results, whose types are `dtypes`.

    `batch` has the extents of the batch axes, and `whole` those of any further axes that the arrays
    have in common. `scratch_bytes` is given the number of pieces along each batch axis.
    """
    copies = [min(backend.devices, n) for n in batch]

    def words_for(cuts: dict[int, int]) -> int:
        return -(-scratch_bytes(cuts) // math.prod(shard(cuts, tuple(copies))))

    scratch = (*copies, max(map(words_for, all_cuts(range(len(batch)), backend.devices))))
    extents, made = [array.extents for array in arrays], arrays[len(inputs) :]
    *results, _ = _call_p.bind(
        *backend.fence([array.of(x) for x, array in zip(inputs, arrays, strict=False)]),
        call=_PartitionedCall(
            backend.target,
            attributes,
            results=[*zip(extents[len(inputs) :], dtypes, strict=True), (scratch, np.dtype("u1"))],
            layouts=[*(array.layout for array in arrays), range(len(scratch))[::-1]],
            rule=_rule(extents, len(inputs), [*batch, *whole], scratch),
            batch=len(batch),
        ),
    )
    return [
        x.transpose(np.argsort(a.order)) for x, a in zip(backend.fence(results), made, strict=True)
    ]


def all_cuts(axes: Sequence[int], devices: int) -> list[dict[int, int]]:
    """Lists every way to cut some axes into a number of pieces that divides `devices`."""
    if not axes:
        return [{}]
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    return [{axes[0]: n, **rest} for n in divisors for rest in all_cuts(axes[1:], devices // n)]


def shard(cuts: dict[int, int], shape: Shape) -> Shape:
    """Returns the shape of one piece of an array, given the number of pieces along each axis."""
    return tuple(-(-n // cuts.get(d, 1)) for d, n in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Reordered:
    """An array whose axes XLA sees in another order than memory has."""

    shape: Shape  # The kernel takes it with this shape,
    order: Sequence[int]  # and XLA sees the axes in this order.
    copies: dict[int, int]

    @property
    def extents(self) -> Shape:
        return tuple(self.copies.get(d, self.shape[d]) for d in self.order)

    @property
    def dims(self) -> list[int]:
        return [-1 if d in self.copies else self.order.index(d) for d in range(len(self.shape))]

    @property
    def layout(self) -> list[int]:
        """The axes from minor to major. Those of extent 1 stay put, or XLA would copy the array."""
        major = [d for d in self.order if self.shape[d] != 1 or d in self.copies]
        wanted = iter(sorted(major, key=lambda d: (d not in self.copies, d)))
        return [self.order.index(next(wanted) if d in major else d) for d in self.order][::-1]

    def of(self, x: Array) -> Array:
        return jnp.broadcast_to(x.transpose(self.order), self.extents)


def _rule(arrays: Sequence[Shape], inputs: int, full: Sequence[int], scratch: Shape) -> str:
    """Tells Shardy which axes of the arrays are sharded alike: those that have the full extent."""
    sizes = list(full)

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def describe(extents: Shape, shared: Collection[int]) -> str:
        factors = []
        for d, n in enumerate(extents):
            if d not in shared or n != full[d]:
                sizes.append(n)
                d = len(sizes) - 1
            factors.append(name(d))
        return f"[{', '.join(factors)}]"

    texts = [describe(extents, range(len(full))) for extents in arrays] + [describe(scratch, ())]
    mapping = f"({', '.join(texts[:inputs])})->({', '.join(texts[inputs:])})"
    listed = ", ".join(f"{name(factor)}={n}" for factor, n in enumerate(sizes))
    whole = ", ".join(map(name, range(len(scratch) - 1, len(full))))
    return f"#sdy.op_sharding_rule<{mapping} {{{listed}}} need_replication={{{whole}}}, custom>"


@dataclasses.dataclass(frozen=True, eq=False)
class _PartitionedCall:
    target: str
    attributes: dict[str, Any]
    results: list[tuple[Shape, np.dtype]]
    layouts: list[Sequence[int]]
    rule: str
    batch: int


# `ffi_call` cannot set the attributes that the partitioner reads. This is bound only in lowerings.
_call_p = Primitive("jaxscan_partitioned_call")
_call_p.multiple_results = True


@_call_p.def_abstract_eval
def _abstract_eval(*avals: ShapedArray, call: _PartitionedCall) -> list[ShapedArray]:
    whole = avals[0].sharding.update(spec=PartitionSpec())
    varying = frozenset().union(*(x.mat.varying for x in avals))
    first = next((x for x in avals if x.mat.varying == varying), avals[0])
    return [
        first.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in call.results
    ]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: _PartitionedCall) -> Any:
    batch: dict[str, Any] = {"num_batch_dims": ir.StringAttr.get(str(call.batch))}
    extra: dict[str, Any] = {"mhlo.frontend_attributes": ir.DictAttr.get(batch)}
    if _jax_compat.uses_shardy():
        extra["sdy.sharding_rule"] = ir.Attribute.parse(call.rule)
    return jax.ffi.ffi_lowering(
        call.target,
        operand_layouts=call.layouts[: len(operands)],
        result_layouts=call.layouts[len(operands) :],
        extra_attributes=extra,
    )(ctx, *operands, **call.attributes)


mlir.register_lowering(_call_p, _lower)
