"""Says where an equation came from in the words of the user's program, for messages."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.extend.core import JaxprEqn

from jaxscan._compiler.errors import Subject

_LIBRARIES = (f"{Path(jax.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_PUBLIC_MODULES = (
    *("lax", "lax.linalg", "nn", "numpy", "numpy.fft", "numpy.linalg", "random"),
    *("scipy.linalg", "scipy.special"),
)


def find_origin(calls: Sequence[JaxprEqn]) -> Subject:
    """Returns the function that the user called. Each of `calls` is inside the one before it."""
    eqn = next((eqn for eqn in calls if _get_library_function(eqn)), calls[-1])
    name = (_get_library_function(eqn) or eqn.primitive.name).strip("_")
    # An equation that a decomposition made may have no frame of the user's, unlike its caller.
    for traceback in filter(None, (x.source_info.traceback for x in (eqn, *reversed(calls)))):
        for frame in traceback.frames:  # The innermost comes first.
            if not frame.file_name.startswith(_LIBRARIES):
                return Subject(f"`{name}`", f"{Path(frame.file_name).name}:{frame.line_num}")
            if _is_public(frame.function_name):
                name = frame.function_name
    return Subject(f"`{name}`")


def _get_library_function(eqn: JaxprEqn) -> str | None:
    """Returns the name of the function that an equation calls, if that is one of JAX's."""
    if eqn.primitive.name not in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return None
    body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    name, _, location = body.debug_info.func_src_info.partition(" at ")
    return name if location.startswith(_LIBRARIES) else None


def _is_public(function: str) -> bool:
    """Decorators and helpers have frames too, and the user has never heard of them."""
    return any(
        hasattr(importlib.import_module(f"jax.{name}"), function) for name in _PUBLIC_MODULES
    )
