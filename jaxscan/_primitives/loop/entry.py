"""The engine of `jaxscan.scan`, which goes from a call of `lax.scan` to the primitive.

That call is traced as it is, and its equation replaced. So the two functions take, return and
refuse the same things, in every version of JAX.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxscan import _jax_compat
from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.loop.choice import check
from jaxscan._compiler.tensor.interpreter import evaluate
from jaxscan._compiler.tensor.step import Loop
from jaxscan._primitives.base import check_pure, fall_back, zeros
from jaxscan._primitives.loop import operands
from jaxscan._primitives.loop.fission import Stage, run_stages, split_loop
from jaxscan._tuning.schedule import Schedule


def scan_named(name: str, is_wanted: Callable[[Any], bool] | None = None) -> Callable[..., Any]:
    """Returns `scan` as another function of jaxscan uses it. `Loop` describes the arguments."""

    def scan(*arguments: Any, **options: Any) -> Any:
        call = functools.partial(_jax_compat.lax_scan, *arguments, **options)
        return run(call, None, name=name, is_wanted=is_wanted)

    return scan


def run(
    scan: Callable[[], Any], schedule: Schedule | None, name: str = "scan", **fields: Any
) -> Any:
    """`scan` calls `lax.scan`. The other arguments are fields of the `Loop`."""
    if _jax_compat.setting("jax_disable_jit"):
        return scan()  # It then runs the steps in Python, for debugging.
    traced = TracedScan(scan)
    try:
        replacement = traced.replacement(schedule, name=name, **fields)
    except Unsupported as error:
        return fall_back(traced.evaluate, name, error)
    return traced.evaluate(replacement)


class Replacement(NamedTuple):
    """What runs in the place of the equation of `lax.scan`."""

    whole: Loop
    places: list[int]  # These operands of the equation are operands of that loop.
    stages: list[Stage]  # These compute its results.

    @property
    def loop(self) -> Loop:
        """The first stage that needs a kernel."""
        return next(stage.loop for stage in self.stages if not stage.is_mapped)

    def apply(self, avals: Sequence[ShapedArray], *values: Any) -> list[Array]:
        """`avals` has the types of the equation's results."""
        given = zip(self.whole.operands, (values[i] for i in self.places), strict=True)
        results = map(run_stages(self.stages, dict(given)).__getitem__, self.whole.results)
        return [next(results) if x.size else zeros(x) for x in avals]


class TracedScan:
    """A call of `lax.scan`, whose step has been traced once and for all."""

    def __init__(self, scan: Callable[[], Any]) -> None:
        self.closed, self.shapes = jax.make_jaxpr(scan, return_shape=True)()
        self.constants = _jax_compat.get_constants(self.closed)
        # Under `ensure_compile_time_eval` the loop may have run already, and left no equation.
        self.eqn = next((x for x in self.closed.eqns if x.primitive.name == "scan"), None)

    def evaluate(self, replacement: Replacement | None = None) -> Any:
        def expand(eqn: JaxprEqn) -> Callable[..., list[Array]] | None:
            if replacement is None or eqn.primitive.name != "scan":
                return None
            return functools.partial(replacement.apply, [x.aval for x in eqn.outvars])

        results = evaluate(self.closed, (), expand)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), list(map(jnp.asarray, results)))

    def replacement(self, schedule: Schedule | None, **fields: Any) -> Replacement | None:
        """Raises Unsupported. A step that has no kernel stays in `lax.scan`, with its derivatives.

        Returns None if there is no work, or if the shapes are symbolic and this is an export.
        """
        if (eqn := self.eqn) is None:
            return None
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        avals = [*body.in_avals, *body.out_avals]
        check_pure(body, "step", "loop")
        if not all(isinstance(x, ShapedArray) for x in avals):
            raise Unsupported("the step takes or returns what is not an array", "Use arrays")
        sizes = [length, *(n for x in avals for n in x.shape)]
        is_known = all(isinstance(n, int | np.integer) for n in sizes)
        if not (is_known and length and any(x.size for x in body.out_avals)):
            return None

        values = [x.val if isinstance(x, Literal) else self.constants.get(x) for x in eqn.invars]
        step, places = operands.embed(body, *_jax_compat.scan_arity(eqn), values)
        loop = Loop(
            step=step,
            length=length,
            reverse=eqn.params["reverse"],
            chunk=length,
            x_axes=(0,) * (len(step.arguments) - step.parameters - step.carries),
            y_axes=(0,) * (len(step.outputs) - step.carries),
            finals=tuple(range(step.carries)),
            schedule=schedule,
            unroll=eqn.params["unroll"],
            **fields,
        )
        stages = split_loop(loop)
        for stage in (x for x in stages if not x.is_mapped):
            check(stage.loop)
        return Replacement(loop, places, stages)
