"""Runs a program on a mesh, and compares it with the same on one device."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import exchange, h100
from tests.support.tolerance import assert_close, expect, is_inexact
from tests.support.transforms import like

STYLES = ("auto", "explicit", "shard_map")


def mesh_of(sizes, style="auto", devices=None):
    """Its axes are x and y. A style of "mixed" makes only x explicit."""
    devices = np.array(devices or jax.devices("cpu"))[: math.prod(sizes)].reshape(sizes)
    explicit = {"explicit": "xy", "mixed": "x"}.get(style, "")
    names = "xy"[: len(sizes)]
    types = [AxisType.Explicit if name in explicit else AxisType.Auto for name in names]
    return Mesh(devices, tuple(names), axis_types=tuple(types))


@dataclasses.dataclass
class Program:
    """`function(*args, axis_name=...)`, and where its arguments and results lie."""

    function: object
    args: tuple
    in_specs: tuple
    out_specs: object
    axis_name: object = None
    carry: int = 0  # The most elements that one array may bring from another device.
    _expected: dict = dataclasses.field(default_factory=dict, init=False)

    def whole(self, *args):
        return self.function(*args, axis_name=None)

    def on(self, mesh, style):
        if style != "shard_map":
            return self.whole
        return jax.shard_map(
            lambda *args: self.function(*args, axis_name=self.axis_name),
            mesh=mesh,
            in_specs=self.in_specs,
            out_specs=self.out_specs,
        )

    @functools.cached_property
    def cotangents(self):
        return like(jax.eval_shape(self.whole, *self.args), 2)

    def expected(self, differentiated=True):
        """The results on one device. They are kept, as they serve every style of sharding."""
        if differentiated not in self._expected:
            plain, given, _ = self.compiled(None, None, differentiated)
            self._expected[differentiated] = expect(plain, *given)
        return self._expected[differentiated]

    def compiled(self, mesh, style, differentiated=True):
        """The program maps the arguments and the cotangents to the results and the gradients."""
        cotangents = self.cotangents
        given = (
            self.args,
            [x for x in jax.tree.leaves(cotangents) if x.dtype != jax.dtypes.float0],
        )
        specs = jax.tree.broadcast(self.out_specs, cotangents)
        pairs = zip(jax.tree.leaves(specs), jax.tree.leaves(cotangents), strict=True)
        specs = [spec for spec, x in pairs if x.dtype != jax.dtypes.float0]
        function = self.whole if mesh is None else self.on(mesh, style)

        def run(args, cotangents):
            def inexact(*args):
                results = function(*args)
                return [x for x in jax.tree.leaves(results) if is_inexact(x)], results

            if not differentiated:
                return function(*args), []
            _, pullback, results = jax.vjp(inexact, *args, has_aux=True)
            return results, [x for x in jax.tree.leaves(pullback(cotangents)) if is_inexact(x)]

        if mesh is None:
            return jax.jit(run), given, None
        shardings = jax.tree.map(
            lambda spec: NamedSharding(mesh, spec),
            jax.tree.broadcast((self.in_specs, specs), given),
        )
        types = jax.tree.map(
            lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), given, shardings
        )
        # XLA would pack the sums of several carries into one array.
        options = {"xla_gpu_all_reduce_combine_threshold_bytes": 1}
        return jax.jit(run).lower(*types).compile(options), given, shardings

    def check(self, sizes, style, differentiated=True, tolerance=2e-5, native=True):
        mesh = mesh_of(sizes, style)
        program, given, shardings = self.compiled(mesh, style, differentiated)
        results = program(*jax.device_put(given, shardings))
        assert_close(results, self.expected(differentiated), tolerance)
        self.check_traffic(program)
        assert ('custom_call_target="jaxscan' in program.as_text()) == native
        if style in ("explicit", "shard_map"):
            specs = jax.tree.broadcast(self.out_specs, results[0])
            for x, spec in zip(jax.tree.leaves(results[0]), jax.tree.leaves(specs), strict=True):
                assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim)
        return program

    def check_for_h100(self, sizes, style):
        program, *_ = self.compiled(mesh_of(sizes, style, h100.devices(4)), style)
        assert 'custom_call_target="jaxscan_cuda_scan"' in program.as_text()
        self.check_traffic(program)
        return program

    def check_traffic(self, program):
        sizes = [transfer.elements for group in exchange.collectives(program) for transfer in group]
        assert max(sizes, default=0) <= self.carry

    def batched(self, spec=None, size=2):
        """Returns this program under a vmap of the first argument alone."""
        axes = (0,) + (None,) * (len(self.args) - 1)

        def function(*args, axis_name):
            return jax.vmap(lambda *row: self.function(*row, axis_name=axis_name), axes)(*args)

        def lead(specs):
            return jax.tree.map(lambda inner: P(spec, *inner), specs)

        first = jax.tree.map(lambda x: np.stack([np.roll(x, i) for i in range(size)]), self.args[0])
        return dataclasses.replace(
            self,
            function=function,
            args=(first, *self.args[1:]),
            in_specs=(lead(self.in_specs[0]), *self.in_specs[1:]),
            out_specs=lead(self.out_specs),
            carry=self.carry * size,
        )
