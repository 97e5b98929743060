"""Everything that touches the machine: the native modules, compilers, caches and kernel calls.

- backends.py loads the native modules, and finds the back end for a lowering.
- launch.py and loops.py make one call of a kernel, and partitioned.py one that XLA can split.
- units.py has the source files that are compiled at run time.
- toolchains.py and cuda.py compile those, by jobs.py and nvrtc.py, into kernel_cache.py.
- notes.py tells the user what ran, by a warning or through `explain`.
"""
