"""The arithmetic of `jaxscan.nn` and `jaxscan.signal`. Each is a short step for a given `scan`.

A layer has a second, *chunked* form in plain JAX, which works on many steps at once.
"""
