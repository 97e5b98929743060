"""Folds the elementwise work around scans and reductions into their kernels.

A *region* is a jaxpr that one primitive holds. Transforms rewrite it, and only lowering fuses it.

- regions.py has that primitive, and rules.py its derivatives and batching.
- equations.py says which equations a kernel can take, and plan.py gives each to a kernel.
- builtin.py writes a built-in operator as a program, like that of a user's combine.
- absorb.py rewrites such programs to include the equations. It is a pure function of types.
- lowering.py runs the rewritten programs, and leaves the rest to XLA.
"""

from jaxscan._fusion import lowering, rules  # noqa: F401
from jaxscan._fusion.regions import call_region

__all__ = ["call_region"]
