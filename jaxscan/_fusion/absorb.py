"""Rewrites a job, so that its kernels load and store through a region's elementwise equations.

This is a pure function from programs to programs. It sees variables and types, and no arrays.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxscan._compiler.associative.program import Name, Port, Program, within_limit
from jaxscan._compiler.associative.scalars import STEP, FactoredShape
from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.rules import pointwise
from jaxscan._compiler.rules.base import map_scalars
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.graph import I32, Barrier, Graph, Node, Substitution
from jaxscan._compiler.tensor.batch_axes import AxisFactor
from jaxscan._fusion.equations import long_axes
from jaxscan._fusion.plan import FusionPlan
from jaxscan._primitives.generated import Job
from jaxscan._runtime.backends import LIMITS

type Atom = Var | Literal
# For each axis of a variable, this has the domain's axis that it runs along, if any, and its start.
AxisMap = tuple[tuple[int | None, int], ...]


class Read(NamedTuple):
    """A value that a rewritten program reads: this slice of it, reshaped to the domain's axes."""

    atom: Atom
    starts: list[int]
    limits: list[int]
    shape: list[int]


class FusedJob(NamedTuple):
    job: Job  # Its operands are those of the equation, followed by the reads.
    reads: list[Read]
    results: dict[Var, Name]  # These variables get its outputs.


def absorb(plan: FusionPlan, root: int, eqn: JaxprEqn, job: Job) -> FusedJob:
    """`eqn` is the fusion root that has this number, and `job` evaluates it alone."""
    operands = {name: eqn.invars[i] for name, i in job.operands.items()}
    writers = collections.Counter(x.name for p in job.passes[-1].programs for x in p.outputs)
    results = dict(zip(eqn.outvars, job.results, strict=True))
    # XLA sums what several programs write, so no kernel has such a result whole.
    whole = {name: x for x, name in results.items() if writers[name] == 1}
    reads: list[Read] = []
    passes = []
    for scan in job.passes:
        programs = []
        for program in scan.programs:
            rewrite = _Rewrite(plan, root, operands, scan.axis, len(job.batch), len(reads))
            programs.append(rewrite.rewrite(program, whole))
            reads += rewrite.reads
            results = {x: name for x, name in results.items() if x not in rewrite.results}
            results |= rewrite.stores
        passes.append(scan._replace(programs=within_limit(programs)))
    positions = job.operands | {("operand", i): len(eqn.invars) + i for i in range(len(reads))}
    return FusedJob(job._replace(operands=positions, passes=passes), reads, results)


class Domain(NamedTuple):
    """The index space of one of the root's arrays, with the factors of each axis."""

    shape: tuple[int, ...]
    factors: tuple[tuple[AxisFactor, ...], ...]

    def axis_map(self, x: Var) -> AxisMap:
        """Maps the axes of a variable that has this shape, but for axes of extent 1."""
        axes = dict(zip(long_axes(x.aval.shape), long_axes(self.shape), strict=True))
        return tuple((axes.get(d), 0) for d in range(len(x.aval.shape)))

    @property
    def counts(self) -> list[int]:
        """The shape of one batch element."""
        return [math.prod(n for n, axis in of_axis if axis is None) for of_axis in self.factors]

    def scalars(self, words: Sequence[Node], dtype: np.dtype) -> np.ndarray:
        return np.array(pointwise.decode(words, dtype), object).reshape(self.counts)

    def words(self, scalars: Any, dtype: np.dtype) -> list[Node]:
        spread = np.broadcast_to(np.asarray(scalars, object), self.counts)
        return [dtypes.encode(part, dtype) for x in spread.flat for part in parts(x)]


@dataclasses.dataclass
class _Rewrite:
    """The rewriting of one program."""

    plan: FusionPlan
    root: int
    operands: dict[Name, Atom]
    axis: int
    batch: int
    first_read: int

    def __post_init__(self) -> None:
        self.graph = Graph()
        self.reads: list[Read] = []
        self.ports: list[tuple[Any, Port]] = []  # A literal has no hash, so this is no dict.
        self.known: dict[Any, np.ndarray] = {}
        self.results: dict[Var, np.ndarray] = {}  # These results of the root stay in registers.
        self.stores: dict[Var, Name] = {}
        self.fused: dict[Var, str] = {}

    def rewrite(self, program: Program, results: dict[Name, Var]) -> Program:
        program = program.map(Substitution(self.input, self.graph))
        outputs = self.store(program, results)
        fused = tuple(self.fused.values())
        program = dataclasses.replace(program, outputs=outputs, fused=fused).with_inputs()
        ports = [*program.inputs, *program.outputs]
        if len(ports) > LIMITS.max_slots - 2 or all(port.per_line for port in ports):
            raise Unsupported("one kernel cannot take all these arrays", "Fuse less work")
        return program

    def domain(self, factored: FactoredShape, shape: tuple[int, ...]) -> Domain:
        pending, factors = list(factored.factors), []
        for d, extent in enumerate(shape):
            of_axis = [pending.pop(0)] if d == self.axis else []
            while d >= self.batch and d != self.axis and math.prod(n for n, _ in of_axis) < extent:
                of_axis.append(pending.pop(0))
            factors.append(tuple(of_axis))
        return Domain(shape, tuple(factors))

    def input(self, node: Node) -> Node:
        if node.value[0] not in ("load", "next"):
            return self.graph.input(node.value, node.dtype)
        how, port, i = node.value
        x = self.operands.get(port.name)
        if not isinstance(x, Var) or not _has_steps(port):
            return self.graph.input(node.value, node.dtype)
        domain = self.domain(port.factored, x.aval.shape)
        return domain.words(self.value(x, domain.axis_map(x), domain, how), port.factored.dtype)[i]

    def store(self, program: Program, results: dict[Name, Var]) -> dict[Port, list[Node]]:
        plan, outputs, domains = self.plan, dict(program.outputs), {}
        for port in program.outputs:
            x = results.get(port.name)
            is_full = port.factored.batch_axes == program.domain.batch_axes
            if x is not None and _has_steps(port) and is_full:
                domain = self.domain(port.factored, x.aval.shape)
                self.results[x] = domain.scalars(outputs.pop(port), port.factored.dtype)
                domains[plan.epilogues[x]] = port, domain
        for x in plan.outputs(self.root):
            if plan.epilogues[x] in domains:
                port, domain = domains[plan.epilogues[x]]
                name, dtype = ("epilogue", list(plan.epilogues).index(x)), np.dtype(x.aval.dtype)
                port = Port(name, dataclasses.replace(port.factored, dtype=dtype), port.per_line)
                outputs[port] = domain.words(
                    self.value(x, domain.axis_map(x), domain, "load"), dtype
                )
                self.stores[x] = name
        return outputs

    def value(self, x: Atom, axis_map: AxisMap, domain: Domain, how: str) -> Any:
        """Returns its scalars in one batch element, to broadcast against the domain's."""
        if isinstance(x, Literal):
            if np.size(x.val) > 1:
                return self.load(x, axis_map, domain, how)
            return dtypes.constant(self.graph, np.reshape(x.val, ()), x.aval.dtype)
        if x in self.results:
            return self.results[x]
        key = (x, axis_map, domain, how)
        if key not in self.known:
            self.known[key] = self.evaluate(x, axis_map, domain, how)
        return self.known[key]

    def evaluate(self, x: Var, axis_map: AxisMap, domain: Domain, how: str) -> Any:
        plan = self.plan
        eqn = plan.producers.get(x)
        if eqn is not None and x in plan.views:
            (source,) = eqn.invars
            mapped: list[Any] = [(None, 0)] * len(source.aval.shape)
            for (d, start), found in zip(axis_map, plan.views[x], strict=True):
                if found is not None:
                    mapped[found[0]] = (d, start + found[1])
            return self.value(source, tuple(mapped), domain, how)
        if eqn is not None and eqn.primitive.name == "iota" and how == "load":
            d, start = axis_map[eqn.params["dimension"]]
            if d == self.axis and start + domain.shape[d] < 2**31:
                return dtypes.convert(self.graph.input(("position",), I32) + start, x.aval.dtype)
        is_in_epilogue = plan.epilogues.get(x, (None,))[0] == self.root
        if eqn is None or (x in plan.stored and not is_in_epilogue):
            return self.load(x, axis_map, domain, how)

        operands = []
        for y in eqn.invars:
            pairs = zip(axis_map, y.aval.shape, strict=False)
            operands.append(
                self.value(y, tuple(p if n > 1 else (None, 0) for p, n in pairs), domain, how)
            )
        types, dtype = [y.aval.dtype for y in eqn.invars], x.aval.dtype
        made = pointwise.apply(self.graph, eqn.primitive.name, eqn.params, types, dtype, operands)
        self.fused[x] = eqn.primitive.name
        # Rounded here, a value has the same bits in every kernel that works it out.
        if dtype in dtypes.HALVES:
            return map_scalars(lambda scalar: dtypes.convert(scalar, dtype), made)
        if dtype.kind == "f":
            return map_scalars(lambda scalar: scalar.barrier(Barrier.ROUNDED), made)
        return made

    def load(self, x: Atom, axis_map: AxisMap, domain: Domain, how: str) -> np.ndarray:
        spans = {d: start for d, start in axis_map if d is not None}
        shape = tuple(n if d in spans else 1 for d, n in enumerate(domain.shape))
        factors = (
            of_axis if d in spans or d == self.axis else ()
            for d, of_axis in enumerate(domain.factors)
        )
        domain, dtype = Domain(shape, tuple(factors)), np.dtype(x.aval.dtype)
        factored = FactoredShape(dtype, sum(domain.factors, ()))
        per_line = self.axis not in spans
        key = (x, axis_map, factored, shape)
        port = next((port for other, port in self.ports if other == key), None)
        if port is None:
            read, window = self.slice(x, axis_map, shape)
            port = Port(("operand", self.first_read + len(self.reads)), factored, per_line, window)
            self.ports.append((key, port))
            self.reads.append(read)
        word = dtypes.word_type(dtype)
        how = "load" if per_line else how
        return domain.scalars(
            [self.graph.input((how, port, i), word) for i in range(factored.count)], dtype
        )

    def slice(
        self, x: Atom, axis_map: AxisMap, shape: tuple[int, ...]
    ) -> tuple[Read, tuple[int, int]]:
        """XLA takes the slice, but for one of the steps, which the kernel reads as a window."""
        starts = [start for _, start in axis_map]
        ends = [start + (1 if d is None else shape[d]) for d, start in axis_map]
        extents, window = list(shape), (0, 0)
        for i, (d, start) in enumerate(axis_map):
            if d == self.axis and shape[d] >= LIMITS.min_row:
                length = x.aval.shape[i]
                starts[i], ends[i], extents[d] = 0, length, length
                window = (start, length - shape[d])
        return Read(x, starts, ends, extents), window


def _has_steps(port: Port) -> bool:
    """Whether an array has the scanned axis, which a closure lacks."""
    return any(batch_axis == STEP for _, batch_axis in port.factored.factors)
