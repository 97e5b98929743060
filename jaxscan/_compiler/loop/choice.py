"""Compiles a loop with the emitter that suits it, or finds that XLA does better.

The choice rests on counts of operations in the program, so it is the same on every machine.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxscan._compiler.errors import SlowerThanXla, TooLarge, Unsupported
from jaxscan._compiler.kernel.program import Program
from jaxscan._compiler.loop.across import emit as across_emit
from jaxscan._compiler.loop.across import lone
from jaxscan._compiler.loop.across import program as across
from jaxscan._compiler.loop.across.scalars import estimate_operations, scalarise
from jaxscan._compiler.loop.emit import GeneratedLoop, LoopEmitter
from jaxscan._compiler.loop.plan import TUNINGS, Plan, Tuning, make_plan
from jaxscan._compiler.loop.within import emit as within_emit
from jaxscan._compiler.loop.within import program as within
from jaxscan._compiler.memo import memoised
from jaxscan._compiler.rules import evaluation
from jaxscan._compiler.tensor.analysis import Analysis
from jaxscan._compiler.tensor.ir import Equation
from jaxscan._compiler.tensor.step import Loop, Step

_ALWAYS_UNROLLED = 200  # A step of fewer scalar operations needs no look at the other emitter.
_QUICKLY_UNROLLED = 1000  # A longer step takes more time to unroll than to turn into nests.
# Measured beside an operation of a nest, one takes this long in unrolled scalars, and in vectors.
_SCALAR_PACE, _UNROLLED_PACE = 0.8, 1.25
# A platform is taken to run this many threads at once, whatever the machine has.
_THREADS = {"cpu": 2, "cuda": 2**16}
# One thread or block takes a whole problem, whereas XLA spreads each operation over the machine. So
# XLA is faster where a nest has the first many elements, unless there are the second many groups.
_LARGE_NESTS = {"cpu": (2**23, 8), "cuda": (2**20, 128)}
# A step that is too large for a kernel loses nothing by that, if it has this many multiplications.
_LARGE_PRODUCTS = 2**20
# XLA may skip nearly all of a step whose branches have this many of one problem's operations, and
# this share of them. That outweighs its overhead on a CPU.
_LARGE_BRANCHES, _CONDITIONAL_SHARE = 20_000, 0.9


class Compiled(NamedTuple):
    analysis: Analysis
    program: Program
    plan: Plan
    source: GeneratedLoop


class _Candidate(NamedTuple):
    analysis: Analysis
    kernels: list[tuple[Program, Plan]]
    time: float  # It is counted in operations, for one step.


def check(loop: Loop) -> None:
    """Raises Unsupported unless one of the emitters can take the loop's step."""
    with contextlib.suppress(Unsupported):
        if estimate_operations(loop.step)[0] < _QUICKLY_UNROLLED:
            scalarise(loop.step)
            return
    with _prefer_xla_for_large_products(loop):
        try:
            within.programs(loop, TUNINGS["cpu"], False)
        except Unsupported:
            with contextlib.suppress(Unsupported):
                scalarise(loop.step)
                return
            raise


@memoised
def compile_loop(step: Step, loop: Loop, tuning: Tuning, is_sharded: bool) -> list[Compiled]:
    """Returns the loop's kernels. Raises Unsupported."""
    with _prefer_xla_for_large_products(loop):
        analysis, kernels, _ = _best(loop, tuning, is_sharded)
    elements, groups = _LARGE_NESTS[tuning.platform]
    is_free = loop.schedule is None and tuning.is_within is None
    if is_free and tuning.platform == "cpu" and _is_mostly_conditional(analysis):
        raise SlowerThanXla("a kernel computes every branch of `cond`, and XLA only the one taken")
    for program, plan in kernels:
        if is_free and program.largest_nest >= elements and plan.groups < groups:
            raise SlowerThanXla(
                f"XLA runs large operations on few problems faster, and here one has "
                f"{program.largest_nest:,} terms"
            )
    return [
        Compiled(analysis, x, plan, _emitter(x)(loop, x, plan, tuning.platform).generate())
        for x, plan in kernels
    ]


def _is_mostly_conditional(analysis: Analysis) -> bool:
    def is_in_branch(eqn: Equation) -> bool:
        conds = (x for x in eqn.calls if x.primitive.name == "cond")
        return any(not x.params.get("branches_platforms") for x in conds)

    conditional, total = (
        evaluation.estimate_operations(eqns, analysis.batch_axes)
        for eqns in (filter(is_in_branch, analysis.eqns), analysis.eqns)
    )
    return conditional >= max(_LARGE_BRANCHES, _CONDITIONAL_SHARE * total)


def _emitter(program: Program) -> type[LoopEmitter]:
    if program.is_within:
        return within_emit.Emitter
    return lone.Emitter if program.replays_in_lanes else across_emit.Emitter


def _best(loop: Loop, tuning: Tuning, is_sharded: bool) -> _Candidate:
    def planned(analysis: Analysis, programs: Sequence[Program]) -> _Candidate:
        kernels = [(x, make_plan(loop, x, tuning, not is_sharded)) for x in programs]
        times = (
            _time(tuning, plan.cost * _pace(x, plan), plan.groups, x.threads or plan.width)
            for x, plan in kernels
        )
        return _Candidate(analysis, kernels, sum(times))

    @functools.cache
    def unrolled() -> _Candidate:
        return planned(*across.programs(loop, tuning, is_sharded))

    def nested() -> _Candidate:
        return planned(*within.programs(loop, tuning, is_sharded))

    if tuning.is_within is not None:
        return nested() if tuning.is_within else unrolled()
    operations, problems = estimate_operations(loop.step)
    if operations < _ALWAYS_UNROLLED:
        with contextlib.suppress(Unsupported):
            # But on a problem alone, a few costly functions such as `exp` can repay vectors.
            quick = unrolled()
            if problems > 1 or quick.time < _ALWAYS_UNROLLED:
                return quick
    try:
        best = nested()
    except Unsupported as error:
        with contextlib.suppress(Unsupported):
            return unrolled()
        raise error from None
    # To unroll a long step takes time, so that waits until it is known to have a chance.
    if (
        _time(tuning, operations * _SCALAR_PACE, -(-problems // tuning.width), tuning.width)
        < best.time
    ):
        with contextlib.suppress(Unsupported):
            best = min(best, unrolled(), key=lambda x: x.time)
    return best


def _pace(program: Program, plan: Plan) -> float:
    if program.is_within:
        return 1
    return _SCALAR_PACE if plan.width == 1 else _UNROLLED_PACE


def _time(tuning: Tuning, cost: float, groups: int, threads: int) -> float:
    """Each group takes one thread of a CPU, and `threads` of a GPU."""
    needed = groups * (threads if tuning.platform == "cuda" else 1)
    return cost * max(needed / _THREADS[tuning.platform], 1)


@contextlib.contextmanager
def _prefer_xla_for_large_products(loop: Loop) -> Iterator[None]:
    """A step that is too large for a kernel needs no warning if its products are large."""
    try:
        yield
    except TooLarge as error:
        if count_products(loop.step.jaxpr) < _LARGE_PRODUCTS:
            raise
        hint = "XLA runs large matrix products faster"
        raise SlowerThanXla(error.cause, "", error.subject, error.limit, hint) from None


def count_products(jaxpr: Jaxpr) -> int:
    """Counts the multiplications in matrix products."""
    count = 0
    for eqn in jaxpr.eqns:
        count += sum(map(count_products, jaxprs_in_params(eqn.params)))
        if eqn.primitive.name == "dot_general":
            summed = eqn.params["dimension_numbers"][0][0]
            terms = math.prod(eqn.invars[0].aval.shape[d] for d in summed)
            count += terms * eqn.outvars[0].aval.size
    return count
