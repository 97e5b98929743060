"""The back ends that the tests and the GPU command run on, and proof that their kernels ran."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Protocol

import jax
from jaxscan_native import cpu

from jaxscan._runtime import backends as registry
from tools import emulator


class Backend(Protocol):
    """A set of kernels that jaxscan can be made to use."""

    target: str  # The name of its handler in XLA.
    platform: str  # The JAX platform whose programs call it.

    @property
    def name(self) -> str: ...

    def active(self) -> contextlib.AbstractContextManager[object]:
        """Within this context, jaxscan calls these kernels."""

    def calls(self) -> int:
        """How many times one of these kernels has run."""


@dataclasses.dataclass(frozen=True)
class InstructionSet:
    """The CPU kernels for one instruction set."""

    name: str
    target = "jaxscan_cpu_scan"
    platform = "cpu"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        previous = cpu.describe()
        cpu.use_instruction_set(self.name)
        try:
            yield
        finally:
            cpu.use_instruction_set(previous)

    def calls(self) -> int:
        return cpu.calls()


class Emulator:
    """The CUDA kernels and their launch code, on the CPU."""

    name = "emulator"
    target = "jaxscan_emulated_scan"
    platform = "cpu"

    def active(self) -> contextlib.AbstractContextManager[object]:
        # This resets the order of blocks, which must not depend on the tests that ran before.
        emulator.module().configure()
        return registry.substitute("cpu", emulator.backend())

    def calls(self) -> int:
        return emulator.module().calls()


class Gpu:
    """The CUDA kernels on the first GPU."""

    name = "gpu"
    target = "jaxscan_cuda_scan"
    platform = "cuda"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        jax.clear_caches()  # When XLA replays a CUDA graph, no handler runs to be counted.
        # By default a GPU rounds the factors of a reference's matrix products to 11 bits.
        with jax.default_device(jax.devices("cuda")[0]), jax.default_matmul_precision("highest"):
            yield

    def calls(self) -> int:
        return registry.BACKENDS["cuda"].module.calls()


def has_gpu() -> bool:
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def default() -> InstructionSet:
    """The widest instruction set of this machine, which jaxscan chooses by itself."""
    return InstructionSet(cpu.instruction_sets()[-1])


def cuda() -> list[Backend]:
    return [Emulator(), Gpu()] if has_gpu() else [Emulator()]


def platforms() -> list[Backend]:
    return [default(), *cuda()]


def instruction_sets() -> list[Backend]:
    return list(map(InstructionSet, cpu.instruction_sets()))


def available() -> list[Backend]:
    return [*instruction_sets(), *cuda()]


@contextlib.contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    """Makes the back end active, and fails unless one of its kernels ran."""
    with backend.active():
        before = backend.calls()
        yield
        assert backend.calls() > before, f"no {backend.name} kernel ran"


@contextlib.contextmanager
def generating_on(backend: Backend) -> Iterator[None]:
    """Makes the back end active, and fails unless one of its generated kernels ran."""
    with running_on(backend):
        active = registry.lookup(backend.platform)
        assert active is not None
        before = active.module.generated_calls()
        yield
        assert active.module.generated_calls() > before, f"no generated {backend.name} kernel ran"


@contextlib.contextmanager
def on_a_family(platform: str) -> Iterator[None]:
    """Fails unless the platform's active back end runs kernels, and only instances of families."""
    active = registry.lookup(platform)
    assert active is not None
    calls, family_calls = active.module.calls(), active.module.family_calls()
    yield
    ran = active.module.calls() - calls
    assert active.module.family_calls() - family_calls == ran > 0, "no family's kernel ran"
