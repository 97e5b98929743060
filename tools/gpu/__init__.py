"""Proves jaxscan on a GPU in one short visit. docs/cuda.md says how to use it.

bundle.py     packs all that a bare machine lacks
stages.py     runs each stage under its time limit, and writes the report
programs.py   what the stages run, each in a process of its own
selection.py  a pytest plugin that keeps the tests of one back end
"""
