"""Follows what depends on what in a loop, and makes the smaller loop that some results need."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from jaxscan._compiler.memo import memoised
from jaxscan._compiler.tensor.step import Loop, Name, Step


class Selection(NamedTuple):
    loop: Loop
    # These are the names that its operands and results have in the larger loop.
    operands: list[Name]
    results: list[Name]


def output_of(result: Name) -> Name:
    """Names the output of the step that a result of the loop is made of."""
    return ("final", result[1]) if result[0] == "kept" else result


@memoised
def dependencies(step: Step) -> dict[Name, frozenset[Name]]:
    """Maps each output to the arguments that one step computes it from."""
    found = {}
    for output in step.outputs:
        _, used = partial_eval.dce_jaxpr(step.jaxpr, [x == output for x in step.outputs])
        found[output] = frozenset(x for x, flag in zip(step.arguments, used, strict=True) if flag)
    return found


def affected_by(step: Step, arguments: Iterable[Name]) -> frozenset[Name]:
    """Returns these arguments, and every carry and output that they reach over many steps."""
    return _reachable(arguments, [(y, x) for x, needs in dependencies(step).items() for y in needs])


def needed_for(step: Step, outputs: Iterable[Name]) -> frozenset[Name]:
    """Returns these outputs, and every carry and argument that they need over many steps."""
    return _reachable(outputs, [(x, y) for x, needs in dependencies(step).items() for y in needs])


def _reachable(start: Iterable[Name], edges: Collection[tuple[Name, Name]]) -> frozenset[Name]:
    """Follows edges, and goes from either name of a carry to the other."""
    found, size = set(start), -1
    while size < len(found):
        size = len(found)
        found.update([target for source, target in edges if source in found])
        carries = [i for role, i in found if role in ("initial", "final")]
        found.update((role, i) for role in ("initial", "final") for i in carries)
    return frozenset(found)


@memoised
def restricted(step: Step, names: frozenset[Name]) -> Step:
    """Returns the step with only these arguments and outputs."""
    if names.issuperset(step.arguments + step.outputs):
        return step
    given, made = ([x in names for x in group] for group in (step.arguments, step.outputs))
    jaxpr, _ = partial_eval.dce_jaxpr(step.jaxpr, made, instantiate=given)
    parameters, carries, _ = step.split(given)
    closed = Jaxpr(jaxpr, step.jaxpr.consts)
    return Step(closed, sum(parameters), sum(carries), sum(carries[: step.replayed]))


def select(loop: Loop, wanted: Collection[Name]) -> Selection:
    """`wanted` may name the final value or the checkpoints of any carry that is not replayed."""
    step, needed = loop.step, needed_for(loop.step, map(output_of, wanted))
    carries = [i for i in range(step.carries) if ("initial", i) in needed]
    xs = [i for i in range(len(loop.x_axes)) if ("x", i) in needed]
    saved = [i for i in loop.saved if i in carries]
    finals, ys, kept = (
        sorted(i for r, i in wanted if r == role) for role in ("final", "y", "kept")
    )
    smaller = loop.replace(
        step=restricted(step, needed),
        x_axes=tuple(loop.x_axes[i] for i in xs),
        cotangents=tuple(xs.index(i) for i in loop.cotangents if i in xs),
        y_axes=tuple(loop.y_axes[i] for i in ys),
        saved=tuple(map(carries.index, saved)),
        finals=tuple(map(carries.index, finals)),
        kept=tuple(map(carries.index, kept)),
    )
    operands = [x for x in step.arguments if x in needed] + [("saved", i) for i in saved]
    groups = {"final": finals, "y": ys, "kept": kept}
    return Selection(smaller, operands, [(role, i) for role in groups for i in groups[role]])
