"""Loops with any step function. Importing this package registers their rules.

- entry.py traces the step, and binds the primitive of core.py. operands.py first simplifies it,
  and fission.py may split it into several loops.
- selection.py drops what some results do not need, and derivatives.py differentiates a loop.
- rules.py has the primitive's transforms.
- lowering.py runs it, on the kernels of kernels.py or else in plain JAX.
"""

from jaxscan._primitives.loop import lowering, rules  # noqa: F401
from jaxscan._primitives.loop.entry import run, scan_named

__all__ = ["run", "scan_named"]
