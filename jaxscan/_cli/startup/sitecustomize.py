"""`jaxscan run` puts this folder first in PYTHONPATH, so that Python runs this file as it starts.

JAX must not be imported yet, because the program may set JAX's environment variables first. So this
only arranges for the patch to follow that import. Then it undoes the change to the path, so that
the program and its child processes see the environment that the user gave.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """Finds JAX and jaxscan as usual, and acts once either has been loaded."""

    def __init__(self, reports: bool) -> None:
        self.reports = reports

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in ("jax", "jaxscan"):
            return None
        others = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            if name == "jaxscan":
                importlib.import_module("jaxscan._cli.run").start(self.reports)
            elif "jaxscan" not in sys.modules:  # Otherwise jaxscan is what has imported JAX.
                importlib.import_module("jaxscan")

        spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _start() -> None:
    reports, path = json.loads(os.environ.pop("JAXSCAN_RUN"))
    del os.environ["PYTHONPATH"]
    os.environ.update({} if path is None else {"PYTHONPATH": path})
    sys.path.remove(os.path.dirname(__file__))
    sys.meta_path.insert(0, _Finder(reports))

    # This file has hidden the installation's own, if it has one.
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


_start()
