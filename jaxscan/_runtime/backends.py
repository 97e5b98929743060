"""Loads the native modules and registers their handlers with XLA."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jaxlib.version
from jax import Array, lax
from jax.interpreters import mlir

from jaxscan._compiler.associative.layout import Limits
from jaxscan._runtime import native, processes
from jaxscan._runtime.cuda import CudaToolchain
from jaxscan._runtime.device_counts import count_all_devices, count_automatic_devices
from jaxscan._runtime.toolchains import BuildFailure, HostToolchain, Toolchain
from jaxscan._runtime.units import Kernel, Unit


class NativeModule(Protocol):
    """The functions that csrc/ffi/bindings.h binds for every back end."""

    jaxlib_version: str
    max_rank: int  # A view may have this many dimensions, after they are merged.
    # These are the values of a schedule's fields, in the order of C++'s enums.
    strategies: list[Any]
    lanes: list[Any]
    families: list[Any]
    allocates_scratch: bool  # Otherwise XLA does, as a result of the call.

    def calls(self) -> int:
        """Counts the times that the handler has run a kernel."""

    def generated_calls(self) -> int:
        """Counts those of them in which the kernel was a generated one."""

    def family_calls(self) -> int:
        """Counts those in which it was an instance of a family, which only CUDA has."""

    def handler(self) -> Any: ...

    def slots(self, operator: str, dtype: str, /) -> list[tuple[str, list[str]]]: ...

    def plan(
        self,
        operator: str,
        dtype: str,
        arrays: dict[int, tuple[str, Any]],
        axes: Sequence[int],
        schedule: Sequence[int],
        windows: Sequence[int],
        cores: int,
        options: dict[str, bool],
        /,
    ) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class Backend:
    target: str
    module: NativeModule
    toolchain: Toolchain[Any]
    devices: int = 1  # XLA may split a call this many ways.
    is_distributed: bool = False  # This is true if the program may span several processes.

    @property
    def platform(self) -> str:
        """Which kernels it has: "cpu" or "cuda"."""
        return self.toolchain.platform

    def load(self, units: Sequence[Unit]) -> list[Kernel]:
        """Compiles whichever kernels this machine has no code for. Raises BuildFailure."""
        kernels, failure = [unit.kernel for unit in units], None
        try:
            self.toolchain.load(units)
        except BuildFailure as error:
            failure = error
        if self.is_distributed:
            names = "+".join(f"{self.target}.{name}.{dtype}" for name, dtype in kernels)
            processes.check_agreement(names, failure and str(failure))
        if failure is not None:
            raise failure
        return kernels

    def fence(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Stops XLA:GPU from fusing slices of the operands and updates by the results into a call.

        It makes no check for overlap, so in `x.at[1:].set(cumsum(x[:-1]))` the kernel would write
        to the buffer that it is reading. It also runs a fused call's initialize stage with the
        buffers of the outer program, which may have too few.
        """
        is_gpu = self.platform == "cuda"
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)  # Eagerly, it would copy.
        return lax.optimization_barrier(arrays) if is_gpu and is_traced else arrays


def register(
    target: str, module: NativeModule, platform: str, toolchain: type[Toolchain[Any]]
) -> Backend:
    # XLA rejects a handler from newer headers than its own, and then fails to start at all.
    if _release(module.jaxlib_version) > _release(jaxlib.version.__version__):
        raise ImportError(
            f"jaxscan was built against jaxlib {module.jaxlib_version}, but jaxlib "
            f"{jaxlib.version.__version__} is installed. Upgrade JAX or reinstall jaxscan."
        )
    jax.ffi.register_ffi_target(target, module.handler(), platform=platform)
    jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return Backend(target, module, toolchain(module))


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


# The keys are the platforms' names in lowering. XLA accepts a handler for "cuda" too, in
# lower case, and then never delivers it.
BACKENDS = {
    "cpu": register("jaxscan_cpu_scan", native.cpu, "cpu", HostToolchain),
    "cuda": register("jaxscan_cuda_scan", native.cuda, "CUDA", CudaToolchain),
}

LIMITS = Limits(min_row=native.cpu.max_lanes, max_slots=native.cuda.max_slots)

# XLA compiles offloaded code for the host, but inside the accelerator's plugin. That has its own
# registry of handlers, which ours for the CPU cannot be put in, and it aborts on an unknown one.
OFFLOADED = (
    'XLA cannot call its kernels under compute_on("device_host"). To use them on the host, put the '
    'arrays on jax.devices("cpu")[0], and call jaxscan there.'
)

# JAX keys its caches on this, so what was lowered under one value is not used under another.
_substitute = jax.make_user_context(None)


def substitute(platform: str, backend: Backend) -> contextlib.AbstractContextManager[Any]:
    """Within it, this thread lowers scans for `platform` to another back end, like the emulator."""
    return _substitute((platform, backend))


def device_of(arrays: Sequence[Any]) -> Any:
    """Returns one of this process's devices that an eager operation on these runs on."""
    placed = [x for x in arrays if isinstance(x, jax.Array) and x.committed]
    return next(iter((placed[0] if placed else jax.device_put(0)).sharding.addressable_devices))


def platform_of(arrays: Sequence[Any]) -> str:
    """Returns that device's platform, by the name that lowering has for it."""
    device = device_of(arrays)
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def lookup(platform: str | None) -> Backend | None:
    """Returns the platform's back end, if it has one."""
    substituted, backend = _substitute.value or (None, None)
    return backend if platform == substituted else BACKENDS.get(platform or "")


def lookup_eager(arrays: Sequence[Any]) -> Backend | None:
    """Returns the back end for an eager operation on `arrays`."""
    return lookup(platform_of(arrays))


def lookup_lowered(platform: str | None, ctx: mlir.LoweringRuleContext) -> Backend | str | None:
    """Returns the back end for a lowering, why it cannot be used, or None if none is expected."""
    backend = lookup(platform)
    if backend is None or ctx.module_context.lowering_parameters.for_export:
        return None
    if platform not in ctx.module_context.platforms:
        return OFFLOADED
    return dataclasses.replace(
        backend,
        devices=count_automatic_devices(ctx),
        is_distributed=count_all_devices(ctx) > 1 and processes.is_distributed(),
    )
