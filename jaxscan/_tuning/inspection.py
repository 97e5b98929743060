"""Finds the kernel calls that a function makes, and what they are given when it runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxscan._runtime import notes
from jaxscan._runtime.backends import device_of, platform_of
from jaxscan._tuning import store
from jaxscan._tuning.report import Note

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
_FLOATS = (float, complex, np.inexact)


class InspectedFunction:
    """A function of its arrays and floats. Other leaves, such as an axis, stay as they are."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        leaves, tree = jax.tree.flatten(tuple(args))
        # A function that is jitted already knows which floats are static.
        kinds = _ARRAYS if isinstance(fn, jax.stages.Wrapped) else (*_ARRAYS, *_FLOATS)
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}
        self.operands = list(traced.values())

        def function(*operands: Any) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(traced, operands, strict=True))
            return fn(*jax.tree.unflatten(tree, given.values()))

        # Nothing is donated to this, whatever `fn` asks for.
        self._function = jax.jit(function)

    @property
    def device(self) -> jax.Device:
        return device_of(self.operands)

    @property
    def platform(self) -> str:
        return platform_of(self.operands)

    def calls(self, platform: str) -> list[tuple[Note, notes.Site | None]]:
        observer = notes.Observer()
        with notes.observing(observer), jax.disable_jit(False):
            lowered = self._function.trace(*self.operands).lower(lowering_platforms=(platform,))
        return [observer.notes[i] for i in notes.numbers_in(lowered.compiler_ir())]

    def inputs(self, names: Collection[str]) -> dict[str, list[np.ndarray]]:
        """Runs the function, and returns the inputs of the first call with each of these keys."""
        found: dict[str, list[np.ndarray]] = {}

        def capture(key: store.Key, *inputs: Any) -> None:
            if (name := store.name_of(key)) in names and name not in found:
                found[name] = list(map(np.array, inputs))

        with notes.observing(notes.Observer(capture)), jax.disable_jit(False):
            jax.block_until_ready(self._function(*self.operands))
        try:
            return dict(found)
        finally:
            found.clear()  # JAX's caches keep the observer.
