"""Compiles a combine, or the step of a loop, into C++. It runs no process and opens no file.

Each package imports only those before it:

- scalar/ has scalar expressions, with their types, constant folding and costs.
- tensor/ has equations on whole arrays, imported from a jaxpr, and their batch axes.
- kernel/ has loop nests over arrays in a kernel's own memory.
- rules/ has one rule for each primitive, which maps its equations to scalars or to loop nests.
- passes/ analyses and rewrites a step's equations.
- codegen/ prints scalar expressions.
- associative/ compiles a combine, and loop/ a step.
"""
