"""The emitter for small states, whose lanes take different problems.

It unrolls a problem's arrays into scalars, as for combines, so that the state can be in registers.
program.py makes the kernel's functions, and tape.py divides those of a backward pass. order.py
orders their statements, and emit.py writes them, or lone.py for the backward pass of one problem.
"""
