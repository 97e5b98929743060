"""Compiles a combine function into the C++ of an operator.

The stages, in order:

- combine.py traces the function into a jaxpr.
- scalars.py imports that, infers its batch axes, and evaluates it for one batch element, as a graph
  of scalar expressions.
- program.py makes an operator's load, combine and store from the graph, and adjoint.py makes those
  of the backward pass. linearity.py checks that custom VJPs allow it.
- layout.py decides how the kernel addresses each array.
- emit.py writes the C++.
"""
