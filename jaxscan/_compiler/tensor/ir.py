"""The compiler's IR: a flat list of equations, with calls inlined and unused work dropped."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxscan._compiler.errors import ANY_ARRAY, Subject, Unsupported
from jaxscan._compiler.scalar import keys
from jaxscan._compiler.scalar.dtypes import held_in
from jaxscan._compiler.tensor import origins


@dataclasses.dataclass(eq=False)
class Variable:
    shape: tuple[int, ...]
    dtype: np.dtype
    known: Any = None  # This is its value, if that is a constant of the program.

    @classmethod
    def like(cls, aval: Any, known: Any = None) -> Variable:
        dtype: Any = getattr(aval, "dtype", None)
        if keys.is_key(dtype):
            return cls(aval.shape, keys.KEY, None if known is None else keys.to_numpy(known))
        return cls(getattr(aval, "shape", ()), dtype, known)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def check(self, subject: Subject = ANY_ARRAY) -> None:
        held_in(self.dtype, subject)
        if not all(isinstance(n, int | np.integer) and n > 0 for n in self.shape):
            raise Unsupported(
                f"has shape {self.shape}", "Give it fixed sizes, none of which is 0", subject
            )


@dataclasses.dataclass
class Equation:
    primitive: str
    params: dict[str, Any]
    inputs: list[Variable]
    outputs: list[Variable]
    # The last of these is JAX's equation, and the others are the calls that it was inlined from.
    calls: tuple[JaxprEqn, ...] = ()

    @property
    def origin(self) -> Subject:
        """Names the function that the user called, and the line of the call."""
        return origins.find_origin(self.calls) if self.calls else Subject(f"`{self.primitive}`")

    @property
    def output(self) -> Variable:
        return self.outputs[0]


def needed_for(eqns: Sequence[Equation], results: Iterable[Variable]) -> set[Variable]:
    """Returns the results, and every variable that they are computed from."""
    live = set(results)
    for eqn in reversed(eqns):
        if not live.isdisjoint(eqn.outputs):
            live.update(eqn.inputs)
    return live


def variables_of(eqns: Iterable[Equation], *first: Variable) -> Collection[Variable]:
    """Lists some variables and then those of the equations, each once."""
    return dict.fromkeys([*first, *(x for eqn in eqns for x in eqn.inputs + eqn.outputs)])
