"""One primitive for a loop and all its derivatives.

Each transform rewrites the step and binds the primitive again. A tangent is a loop on the step's
JVP. Its transpose is a *backward* loop, whose step replays the forward carries from checkpoints.
"""

from __future__ import annotations

from collections.abc import Collection

from jax import Array

from jaxscan._compiler.tensor.step import Loop, Name
from jaxscan._primitives.base import Primitive
from jaxscan._primitives.loop.selection import select

Arrays = dict[Name, Array]

loop_p = Primitive("jaxscan_loop")


def bind(loop: Loop, operands: Arrays, wanted: Collection[Name]) -> Arrays:
    """Runs as much of a loop as these results need. Other operands may be absent."""
    if not wanted:
        return {}
    part = select(loop, wanted)
    results = loop_p.bind(*(operands[name] for name in part.operands), loop=part.loop)
    return dict(zip(part.results, results, strict=True))
