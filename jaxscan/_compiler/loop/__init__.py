"""Compiles the step of a loop into a kernel, once passes/ has found its independent *problems*.

- One of two emitters makes a program for one problem. In across/ the lanes of a vector or a warp
  take different problems, and in within/ they go along the arrays of one.
- plan.py cuts the problems and the steps into pieces, by the layout.py of the arrays.
- emit.py writes the C++, for csrc/core/loop/chunk.h to run.
- choice.py runs these stages, and chooses among the emitters and XLA.
"""
