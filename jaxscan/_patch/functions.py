"""What stands in the place of each of JAX's functions while it is patched."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxscan._jax_compat import INTERPRETERS, USERS_OF_SCANS
from jaxscan._patch import calls
from jaxscan._runtime import notes

# The functions of these modules use JAX's scans as parts, and get what they were written for.
_INTERNAL = (
    *USERS_OF_SCANS,
    *("jaxscan._api.loop", "jaxscan._layers", "jaxscan._primitives", "jaxscan._reference"),
    "jaxscan._patch",
)
_JIT_METHODS = ("lower", "trace", "eval_shape", "clear_cache")
_KINDS: dict[tuple[ModuleType, str], type[calls.Call]] = {
    (lax, "scan"): calls.Scan,
    (lax, "associative_scan"): calls.AssociativeScan,
    **{(lax, f"cum{x}"): calls.Cumulative for x in ("sum", "prod", "max", "min", "logsumexp")},
    **{(jnp, f"cum{x}"): calls.Cumulative for x in ("sum", "prod")},
}


def install() -> list[Callable[[], None]]:
    """Replaces each function, and returns what restores it."""
    return [_install(*place, kind) for place, kind in _KINDS.items()]


def _install(module: ModuleType, name: str, kind: type[calls.Call]) -> Callable[[], None]:
    stock, is_installed = getattr(module, name), True

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        is_watched = notes.listeners or notes.observing.value
        # Small calls are the most frequent, and must not pay for a look at the stack.
        if not is_installed or (not is_watched and kind.why_too_small(*args, **kwargs)):
            return stock(*args, **kwargs)
        caller = sys._getframe(1)
        if _module_of(caller).startswith(_INTERNAL):
            return stock(*args, **kwargs)
        place, interpreter = _inspect_stack(caller)
        return _run(kind(name, place, stock, args, kwargs), interpreter)

    def restore() -> None:
        """If another library has wrapped it, or imported it by name, it stays and does nothing."""
        nonlocal is_installed
        is_installed = False
        if getattr(module, name) is patched:
            setattr(module, name, stock)

    patched.__module__ = module.__name__  # pickle looks for it there.
    vars(patched).update({x: getattr(stock, x) for x in _JIT_METHODS if hasattr(stock, x)})
    setattr(module, name, patched)
    return restore


def _run(call: calls.Call, interpreter: str | None) -> Any:
    try:
        if interpreter:
            raise calls.Declined(f"it is called under {interpreter}.")
        with notes.site(notes.Site(call.place, call.assess())):
            return call.run()
    except Exception as error:
        if call.is_in_stock:
            raise
        cause = calls.cause_of(error)
    results = call.run_stock()
    with notes.site(notes.Site(call.place)):
        return notes.attach(results, notes.Fallback(call.name, cause))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _inspect_stack(frame: FrameType | None) -> tuple[str, str | None]:
    """Returns the innermost place outside JAX and jaxscan, and any interpreter that is at work."""
    place = interpreter = None
    while frame is not None:
        module = _module_of(frame)
        if module.startswith(INTERPRETERS):
            interpreter = module.split(".")[2]
        elif place is None and module.split(".")[0] not in ("jax", "jaxscan", "contextlib"):
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return place or "an unknown place", interpreter
