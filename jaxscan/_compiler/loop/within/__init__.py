"""The emitter for large states, whose lanes go along the arrays of one problem.

An equation becomes at most a few loop nests, so the source does not grow with the arrays.

- equations.py picks the equations to evaluate, and the results that are worth storing.
- program.py makes the kernel's functions, and merging.py joins some of their nests.
- storage.py places their arrays, and emit.py writes them.
"""
