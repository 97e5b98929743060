"""Chooses between the two forms of a sequence layer: a recurrent kernel, or chunks in plain JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from jax import ShapeDtypeStruct

from jaxscan._compiler.errors import Unsupported
from jaxscan._runtime import notes, processes
from jaxscan._runtime.backends import Backend
from jaxscan._tuning import store
from jaxscan._tuning.dispatch import describe_device
from jaxscan._tuning.schedule import Schedule

# A tuning stores a form as one of these.
RECURRENT, CHUNKED = Schedule("serial"), Schedule("chained")


class Form(NamedTuple):
    """This is the note that says how a layer runs."""

    forms: Forms
    backend: Backend | None  # There is none if no kernel could run.
    cause: str | None  # This says why it runs in chunks, if it does.
    warns: bool = False


@dataclasses.dataclass(eq=False)
class Forms:
    """One traced call of a layer."""

    title: str
    types: Mapping[str, ShapeDtypeStruct]
    functions: Mapping[Schedule, Callable[[Any], Any]]  # Each takes the arrays, by name.
    suits_chunks_on_gpu: bool
    _chosen: dict[Hashable, Form] = dataclasses.field(default_factory=dict)

    def key(self, backend: Backend) -> store.Key:
        """Describes the calls that a tuning holds for. It is part of the stored format."""
        arrays = {name: [str(x.dtype), *x.shape] for name, x in self.types.items()}
        return {"operator": self.title, "arrays": arrays, "device": describe_device(backend)}

    def default(self, backend: Backend) -> Schedule:
        return CHUNKED if backend.platform == "cuda" and self.suits_chunks_on_gpu else RECURRENT

    def choose(self, backend: Backend | str | None) -> Form:
        """Each equation of the call asks, and all get one answer."""
        key = backend.target if isinstance(backend, Backend) else backend
        if key not in self._chosen:
            self._chosen[key] = self._choose(backend)
        return self._chosen[key]

    def is_recurrent(self, backend: Backend | str | None) -> bool:
        return self.choose(backend).cause is None

    def _choose(self, backend: Backend | str | None) -> Form:
        if backend is None:
            return Form(self, None, notes.NO_KERNELS)
        if isinstance(backend, str):
            return Form(self, None, backend, warns=True)
        tuned = None
        # The hosts of a job may have other compilers and tunings, and must all make one program.
        if not processes.is_distributed():
            try:
                backend.toolchain.check_compiler()
            except Unsupported as error:
                return Form(self, None, str(error), warns=True)
            tuned = store.load(lambda: self.key(backend))
        if (tuned or self.default(backend)) != CHUNKED:
            return Form(self, backend, None)
        found = "`autotune` has found" if tuned else "it is estimated"
        return Form(self, backend, f"{found} that matrix products on chunks are faster.")
