"""The functions of a loop's kernel, as lists of loop nests."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence

from jaxscan._compiler.kernel.arrays import Lazy, Local, Stored
from jaxscan._compiler.kernel.builder import Builder
from jaxscan._compiler.kernel.ir import WARP, Call, Nest, Statement
from jaxscan._compiler.kernel.program import Program, group_results
from jaxscan._compiler.loop.plan import Tuning
from jaxscan._compiler.loop.within import equations
from jaxscan._compiler.loop.within.merging import merge_nests
from jaxscan._compiler.loop.within.storage import Storage
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.passes.infer_batch_axes import analyse
from jaxscan._compiler.rules import RULES, evaluation
from jaxscan._compiler.rules.base import LoweringContext
from jaxscan._compiler.scalar import dtypes
from jaxscan._compiler.tensor.analysis import Analysis
from jaxscan._compiler.tensor.batch_axes import Axes, Span
from jaxscan._compiler.tensor.ir import Equation, Variable, needed_for
from jaxscan._compiler.tensor.step import Loop, Name, Step

_MAX_ELEMENTS = 2**22  # A nest may have this many, as a product of 128x128 matrices has.
# An array that is larger than this, or cheaper, is computed again by each nest that needs it.
_MAX_REUSED, _MIN_REUSED_COST = 2**13, 2
# But one that costs as much as `exp` is worth reading back from a CPU's second cache.
_MAX_COSTLY_REUSED, _COSTLY = 2**16, 20
_MAX_NODES = 256  # A longer expression is stored, so that no rule has to walk over much.
_BLOCK = 10  # About this many problems are joined, where they share a much larger operand.
_MAX_THREADS = 256


@dataclasses.dataclass(kw_only=True)
class NestProgram(Program):
    functions: dict[str, list[Statement]]
    images: dict[Name, Stored]
    storage: Storage


def programs(loop: Loop, tuning: Tuning, is_sharded: bool) -> tuple[Analysis, Sequence[Program]]:
    """Raises Unsupported."""
    return _programs(loop.step, loop, tuning.platform, is_sharded)


@memoised
def _programs(
    step: Step, loop: Loop, platform: str, is_sharded: bool
) -> tuple[Analysis, Sequence[Program]]:
    # Joined problems could not be on different devices.
    analysis = analyse(step, _nothing if is_sharded else _worth_joining).copy()
    evaluation.check_sizes(
        analysis.variables, analysis.batch_axes, analysis.describe, _MAX_ELEMENTS
    )
    groups = group_results(loop, analysis, is_sharded).items()
    return analysis, [_Kernel(loop, analysis, platform).build(*group) for group in groups]


def _nothing(*_: object) -> None:
    return None


def _worth_joining(analysis: Analysis, asked: int) -> Span | None:
    """Picks a few problems to make one, where each would read a much larger array that all share.

    A recurrent layer's weights are then loaded once for several of its sequences.
    """
    arguments = [analysis.types[name] for name in analysis.arguments]
    for axis, extent in sorted(analysis.extents.items(), key=lambda item: -item[1]):
        having, lacking = (
            max((x.words for x in arguments if (axis in x.batch_axes) == has), default=0)
            for has in (True, False)
        )
        # Two threads should still have work.
        most = min(extent, math.prod(analysis.extents.values()) // 2, 4 * _BLOCK)
        sizes = [n for n in range(2, most + 1) if extent % n == 0]
        if not asked and sizes and lacking >= 4 * having:
            size = min(sizes, key=lambda n: abs(math.log(n / _BLOCK)))
            return analysis.batch_axes.span(axis).below(size)
    return None


class _Kernel:
    def __init__(self, loop: Loop, analysis: Analysis, platform: str) -> None:
        self.loop, self.analysis, self.platform = loop, analysis, platform
        self.builder = Builder(analysis, platform)
        self.eqns, self.outputs = equations.without_repeats(analysis)
        self.names = {x: name for name, x in analysis.arguments.items()}
        self.values: dict[Variable, Lazy] = {}

    def build(self, axes: Axes, results: Sequence[Name]) -> Program:
        builder, ys = self.builder, [name for name in results if name[0] == "y"]
        numbers = self.carries_for(results)
        replayed = [i for i in numbers if i < self.loop.step.replayed]
        stepped = [i for i in numbers if i not in replayed]
        carries = {i: self.first_value(i, i in replayed) for i in numbers}
        finals = {i: self.outputs["final", i] for i in numbers}
        roots = [*finals.values(), *(self.outputs[name] for name in ys)]
        live = needed_for(self.eqns, roots)
        replays = needed_for(self.eqns, (finals[i] for i in replayed))
        eqns = [x for x in self.eqns if not live.isdisjoint(x.outputs)]
        self.uses = collections.Counter([*roots, *(x for eqn in eqns for x in eqn.inputs)])
        self.reused = equations.used_by_several(eqns, roots)
        targets = [*carries.values(), *map(builder.image, ys)]
        fastest = {
            x: y.fastest for x, y in zip(roots, targets, strict=True) if y.fastest is not None
        }
        self.lanes = equations.wanted_lanes(eqns, fastest)

        with builder.inside("replay"):
            for i in replayed:  # The backward step needs the old value, so it cannot stay here.
                old = builder.copy(builder.read(carries[i]))
                self.values[self.analysis.arguments["initial", i]] = builder.read(old)
            self.evaluate([x for x in eqns if not replays.isdisjoint(x.outputs)])
            self.update([(carries[i], self.value(finals[i])) for i in replayed])
        for i in stepped:
            self.values[self.analysis.arguments["initial", i]] = builder.read(carries[i])
        self.evaluate([x for x in eqns if replays.isdisjoint(x.outputs)])
        for name in ys:
            builder.output(name, self.value(self.outputs[name]))
        self.update([(carries[i], self.value(finals[i])) for i in stepped])
        for role, i in results:
            if role != "y":
                with builder.inside("save" if role == "kept" else "finish"):
                    builder.output((role, i), builder.read(carries[i]))
        state = sum(self.analysis.types["initial", i].words for i in stepped)
        return self.program(axes, bool(replayed), state)

    def carries_for(self, results: Sequence[Name]) -> list[int]:
        """Returns the numbers of the carries that some results depend on, over many steps."""
        found, count = {i for role, i in results if role != "y"}, -1
        while count < len(found):
            count = len(found)
            names = [*(x for x in results if x[0] == "y"), *(("final", i) for i in found)]
            live = needed_for(self.eqns, map(self.outputs.__getitem__, names))
            found.update(
                i for x, (role, i) in self.names.items() if role == "initial" and x in live
            )
        return sorted(found)

    def first_value(self, number: int, is_replayed: bool) -> Stored:
        builder = self.builder
        with builder.inside("restore" if is_replayed else "start"):
            value = builder.load(("saved" if is_replayed else "initial", number))
            if summed := self.analysis.types["initial", number].summed:
                is_first = builder.load(self.analysis.is_first(summed)).along([], value.shape)
                value = value.holding(value.scalar.where(is_first.scalar, 0))
            carry = builder.new(value.shape, value.dtype)
            builder.write(carry, value)
        return carry

    def value(self, x: Variable) -> Lazy:
        if x not in self.values:
            name, builder = self.names.get(x), self.builder
            self.values[x] = builder.load(name) if name else builder.constant(x.known, x.dtype)
        return self.values[x]

    def evaluate(self, eqns: Sequence[Equation]) -> None:
        builder = self.builder
        for eqn in eqns:
            operands = list(map(self.value, eqn.inputs))
            with evaluation.explained(eqn), builder.hoisted_if(all(x.is_fixed for x in operands)):
                rule, lanes = RULES[eqn.primitive], self.lanes.get(eqn.output)
                batch_axes = self.analysis.batch_axes
                context = LoweringContext(eqn, batch_axes, builder.graph, rule, builder, lanes)
                made = rule.lower(context, *operands)
            for x, value in zip(
                eqn.outputs, made if isinstance(made, list) else [made], strict=True
            ):
                is_reused = x in self.reused and self.repays_storing(value)
                if is_reused or len(value.nodes) > _MAX_NODES:
                    value = builder.store(value)
                self.values[x] = value.rounded() if self.uses[x] > 1 else value

    def repays_storing(self, value: Lazy) -> bool:
        # What a replay stores may go on the tape, which has a copy for every step of a chunk.
        has_room = self.platform == "cpu" and self.builder.function != "replay"
        limit = _MAX_COSTLY_REUSED if has_room and value.cost >= _COSTLY else _MAX_REUSED
        return value.cost >= _MIN_REUSED_COST and value.distinct_size <= limit

    def update(self, changes: Sequence[tuple[Stored, Lazy]]) -> None:
        """Writes the carries in place, in order. What this would spoil is computed first."""
        builder, safe = self.builder, []
        written: set[Local] = set()
        for carry, value in changes:
            if carry.dtype in dtypes.HALVES:
                value = value.holding(dtypes.convert(value.scalar, carry.dtype))
            if value.scalar == builder.read(carry).scalar:
                continue
            written.update(x.local for x in carry.accesses)
            if any(x.local in written and x not in carry.accesses for x in value.accesses):
                value = builder.read(builder.copy(value))
            safe.append((carry, value))
        for carry, value in safe:
            builder.write(carry, value)

    def program(self, axes: Axes, replays: bool, state: int) -> Program:
        builder, functions = self.builder, self.builder.functions
        _drop_unused_factors(functions)
        images = {x.accesses[0].local: name for name, x in builder.images.items()}
        merge_nests(functions, images)
        stepping = functions["replay"] + functions["step"]
        nests = [x for group in functions.values() for x in group if isinstance(x, Nest)]
        storage = Storage(functions, {x for x, name in images.items() if name[0] in ("x", "y")})
        widest = max((x.outputs for x in stepping if isinstance(x, Nest)), default=1)
        return NestProgram(
            axes={axis: n for n, axis in self.analysis.factors_along(axes)},
            arrays=builder.arrays,
            used={
                function: list(
                    dict.fromkeys(images[x] for y in group for x in y.locals if x in images)
                )
                for function, group in functions.items()
            },
            nodes=list(dict.fromkeys(node for x in nests for node in x.nodes)),
            replays=replays,
            cost=sum(x.cost(self.platform) for x in stepping),
            state=state,
            line_bytes=max(storage.line_bytes, 1),
            threads=min(max(1 << (widest // 2).bit_length() >> 1, WARP), _MAX_THREADS),
            largest_nest=max(
                (math.prod(x.shape) for x in stepping if isinstance(x, Nest)), default=0
            ),
            functions=functions,
            images=builder.images,
            storage=storage,
        )


def _drop_unused_factors(functions: dict[str, list[Statement]]) -> None:
    """Q takes as long to form as R, and a square-root filter needs it only for its derivative."""
    statements = [x for group in functions.values() for x in group]
    for group in functions.values():
        for call in [x for x in group if isinstance(x, Call) and x.function == "orthogonal_factor"]:
            if all(x is call or call.locals[0] not in x.locals for x in statements):
                group[:] = [x for x in group if x is not call]
