"""Scans with a user's combine function. Importing this package registers their rules.

- entry.py traces the combine, and binds the primitive of core.py.
- recognition.py sends a combine that a built-in kernel already has to that kernel instead.
- rules.py has the primitive's transforms.
- lowering.py runs it, on the kernels that job.py describes or else in plain JAX.
- loops.py runs a combine that is too large for those kernels, as loops.
"""

from jaxscan._primitives.associative import lowering, rules  # noqa: F401
from jaxscan._primitives.associative.entry import run

__all__ = ["run"]
