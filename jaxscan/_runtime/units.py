"""The translation units that are compiled at run time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxscan._compiler.associative.emit import GeneratedOperator
from jaxscan._compiler.loop.emit import GeneratedLoop
from jaxscan._runtime import native
from jaxscan._runtime.user_cache import digest

# A handler finds a kernel by its name and type. All but the built-ins have type "bytes".
Kernel = tuple[str, str]


class Builtin(NamedTuple):
    """An operator that cmake/builtins.cmake registers."""

    name: str
    dtype: str

    @property
    def lane_bytes(self) -> int:
        return np.empty(0, self.dtype).real.itemsize

    @property
    def entry(self) -> str:
        """Its CUDA kernel's symbol, which profilers show. cmake/cuda.cmake gives the same one."""
        return f"jaxscan_{self.name}_{self.dtype}"

    def source(self, platform: str) -> str:
        header, cpp_type = native.cpu.builtin_sources()[self]
        return (
            f"#define JAXSCAN_ENTRY {self.entry}\n"
            f'#include "{header}"\n#include "{platform}/rebuilt.h"\n\n'
            f"namespace jaxscan::{platform} {{\nJAXSCAN_EXPORT({cpp_type})\n}}\n"
        )


class Unit(NamedTuple):
    """An operator or a loop, with the parts of a schedule that only a compiler can set."""

    operator: GeneratedOperator | GeneratedLoop | Builtin
    vector: int | None = None
    unroll: int | None = None
    transposes: bool | None = None  # See csrc/cpu/kernels/tuning.h.
    instance: str = ""  # The CUDA planner's macros for an instance of a family, if it is one.

    @property
    def builtin(self) -> Builtin | None:
        """The operator, if this is its built-in kernel as every back end has it."""
        is_plain = self.unroll is None and self.transposes is None and not self.instance
        return self.operator if is_plain and isinstance(self.operator, Builtin) else None

    @property
    def general(self) -> Unit:
        """The general kernel, whose name an instance goes by."""
        return self._replace(instance="")

    @property
    def kernel(self) -> Kernel:
        """It goes into the program's text, so it depends on nothing of this machine."""
        unit = self.general
        return unit.builtin or (digest(f"{unit.source('cpu')}{unit.vector}".encode()), "bytes")

    @property
    def vector_bytes(self) -> int:
        """The width of the vectors to compile for, where 0 is the widest."""
        return (self.vector or 0) * self.operator.lane_bytes

    def source(self, platform: str) -> str:
        """`platform` is a folder of csrc."""
        settings = {"UNROLL_BY": self.unroll, "TRANSPOSES": self.transposes}
        lines = [f"#define JAXSCAN_{name} {x:d}\n" for name, x in settings.items() if x is not None]
        return "".join(lines) + self.instance + self.operator.source(platform)
