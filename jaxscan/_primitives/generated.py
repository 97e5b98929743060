"""Runs generated kernels. On an explicit mesh, each shard of the batch axes has its own call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jaxscan._compiler.associative.emit import emit
from jaxscan._compiler.associative.layout import factors_of, lay_out
from jaxscan._compiler.associative.program import Group, Name, Port, Program
from jaxscan._compiler.associative.scalars import STEP
from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.tensor.batch_axes import AxisFactor
from jaxscan._operation import Names
from jaxscan._runtime.backends import LIMITS, Backend
from jaxscan._runtime.launch import Launch, Options, PlanningError
from jaxscan._runtime.units import Unit
from jaxscan._sharding import explicit
from jaxscan._sharding.varying import make_varying, vary_alike
from jaxscan._tuning.dispatch import dispatch
from jaxscan._tuning.schedule import Request


class Pass(NamedTuple):
    """Some programs that go over the same lines. Outputs that have one name are summed."""

    programs: list[Program]
    length: int
    axis: int  # The arrays of steps are scanned along this axis.
    reverse: bool
    schedule: Request | None
    constants: Group
    regroup: Callable[[Group], Group] = dict  # It rearranges the outputs for the next pass.


class Job(NamedTuple):
    """The passes that evaluate an equation. It depends on types alone, so `fuse` can rewrite it."""

    title: str
    operands: dict[Name, int]  # The programs' name for an operand is mapped to its position.
    passes: list[Pass]  # Each may read the outputs of those before it.
    results: list[Name]  # These outputs are the equation's results. One that is missing is zero.
    batch: tuple[int, ...]  # vmap has added these leading axes.
    varying: frozenset[Hashable]

    def run(self, backend: Backend, values: Sequence[Array]) -> Group:
        """Returns every array by name. An output has the batch axes, and then its factors."""
        arrays = {name: values[i] for name, i in self.operands.items()}
        for scan in self.passes:
            calls = [_KernelCall(self, scan, x, arrays | scan.constants) for x in scan.programs]
            backend.load([Unit(call.operator) for call in calls])
            sums: Group = {}
            for call in calls:
                for name, x in call.run(backend).items():
                    sums[name] = sums[name].astype(x.dtype) + x if name in sums else x
            arrays |= scan.regroup(sums)
        return arrays

    def conform(self, x: Array | None, aval: ShapedArray) -> Array:
        """Gives an output its type. What every device shares gets the sum of their cotangents."""
        mesh, spec = aval.sharding.mesh, explicit.spec_of(aval)
        x = jnp.zeros(aval.shape, aval.dtype) if x is None else x.astype(aval.dtype)
        sharded = any(spec) or any(explicit.spec_of(x))
        x = explicit.reshape(x, aval.shape, mesh, spec) if sharded else x.reshape(aval.shape)
        if shared := tuple(self.varying - aval.mat.varying):
            x = lax.psum(make_varying(x, self.varying), shared)
        return make_varying(x, aval.mat.varying)


class _KernelCall:
    def __init__(self, job: Job, scan: Pass, program: Program, arrays: Group) -> None:
        self.title, self.scan, self.program = job.title, scan, program
        self.inputs = inputs = {
            port: make_varying(jnp.asarray(arrays[port.name]), job.varying)
            for port in program.inputs
        }
        batches = {port: x.shape[: len(job.batch)] for port, x in inputs.items()}
        self.factors = {port: factors_of(port, scan.length, x) for port, x in batches.items()}
        self.mesh: Any = explicit.mesh_of(inputs.values())
        fullest_first = sorted(inputs, key=lambda port: -inputs[port].size)
        self.names = explicit.grant_claims(x for port in fullest_first for x in self._claims(port))
        cuts = {axis: explicit.count(self.mesh, names) for axis, names in self.names.items()}
        batches |= dict.fromkeys(program.outputs, job.batch)
        self.layouts, self.axis = lay_out(program, scan.length, batches, cuts, LIMITS)
        self.operator = emit(program, {port: x.parts for port, x in self.layouts.items()})

    def _claims(self, port: Port) -> Iterator[tuple[Hashable, Names]]:
        """An axis can stay sharded if its outermost factor is a batch axis. Others are gathered."""
        x, factors = self.inputs[port], self.factors[port]
        starts = {
            math.prod(n for n, _ in factors[:d]): factor
            for d, factor in enumerate(factors)
            if factor.size > 1
        }
        for d, names in enumerate(explicit.spec_of(x)):
            size, batch_axis = starts.get(math.prod(x.shape[:d]), AxisFactor(1, None))
            cuts = explicit.count(self.mesh, names)
            if batch_axis not in (None, STEP) and cuts > 1 and size % cuts == 0:
                yield batch_axis, names

    def run(self, backend: Backend) -> Group:
        local = functools.partial(self._run_shard, backend)
        if self.mesh is None:
            results = local(self.inputs)
        else:
            inputs, outputs = {}, {}
            for port, factors in self.factors.items():
                spec = [self.names.get(axis, ()) if size > 1 else () for size, axis in factors]
                shape = tuple(size for size, _ in factors)
                inputs[port] = explicit.reshape(self.inputs[port], shape, self.mesh, spec)
            for port in self.program.outputs:
                outputs[port] = [self.names.get(axis, ()) for axis in self.layouts[port].batch_axes]
            results = explicit.on_shards(local, self.mesh, inputs, outputs)
        return {port.name: self.layouts[port].total(x) for port, x in results.items()}

    def _run_shard(self, backend: Backend, arrays: dict[Port, Array]) -> dict[Port, Array]:
        layouts, ports = self.layouts, self.program.outputs
        slots = np.cumsum([1, *(layout.parts for layout in layouts.values())]).tolist()
        specs = {
            slot: ("bytes", (*layout.shape[:-1], layout.shape[-1] * port.factored.dtype.itemsize))
            for slot, (port, layout) in zip(slots, layouts.items(), strict=False)
        }
        windows = [
            (slot + part, port.window[0], self.scan.length)
            for slot, (port, layout) in zip(slots, layouts.items(), strict=False)
            for part in range(layout.parts if any(port.window) else 0)
        ]
        inputs = [layouts[port].to_buffer(x) for port, x in vary_alike(arrays).items()]
        outputs = [jax.ShapeDtypeStruct(layouts[port].shape, port.factored.dtype) for port in ports]
        launch = Launch(
            title=self.title,
            backend=backend,
            operator=self.operator,
            specs=specs,
            axes=(self.axis,),
            outputs=outputs,
            options=Options(reverse=self.scan.reverse),
            windows=[n for window in windows for n in window],
            fused=self.program.fused,
        )
        try:
            buffers = dispatch(launch, self.scan.schedule, inputs)
        except PlanningError as error:
            raise Unsupported(
                f"the kernel cannot take these arrays: {error}",
                "Use smaller elements, or reshape the arrays to fewer axes",
            ) from None
        return {port: layouts[port].from_buffer(x) for port, x in zip(ports, buffers, strict=True)}
