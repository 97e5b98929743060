"""Imports the compiled modules. They are in another package, so a checkout cannot hide them."""

import importlib

try:
    cpu, cuda = (importlib.import_module(f"jaxscan_native.{name}") for name in ("cpu", "cuda"))
except ModuleNotFoundError:
    raise ImportError(
        "jaxscan's kernels are not built. Run `pip install .` in its checkout."
    ) from None
