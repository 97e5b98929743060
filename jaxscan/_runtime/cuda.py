"""The toolchain for CUDA. It finds code for each of this process's GPUs, as a program is lowered.

A built-in kernel may have a cubin that nvcc made when jaxscan was built. Any other kernel, every
instance of a family, and any GPU or driver that those cubins do not suit, goes through NVRTC.
Either way the native module gets an image, which it loads in XLA's initialize stage
(csrc/cuda/host/library.h).
"""

from __future__ import annotations

import collections
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.loop.emit import GeneratedLoop
from jaxscan._runtime import nvrtc
from jaxscan._runtime.toolchains import Toolchain, headers
from jaxscan._runtime.units import Builtin, Unit

_WITHOUT_GPU = 90  # This architecture is compiled for when the machine has no GPU.
_FLAGS = ("--std=c++20", "--fmad=false", "--device-as-default-execution-space")


class Target(NamedTuple):
    """What an image is compiled for, and with: `cuda::Target` in csrc/cuda/host/library.h."""

    architecture: int
    is_ptx: bool
    cuda_version: int

    @property
    def name(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}"


class CudaToolchain(Toolchain[Target]):
    platform = "cuda"

    def __init__(self, module: Any, prebuilt: list[Path] | None = None) -> None:
        super().__init__(module)
        self._prebuilt: dict[Builtin, list[Target]] = collections.defaultdict(list)
        # They are added now, so that a deserialised executable finds them without being lowered.
        for path in cubins() if prebuilt is None else prebuilt:
            name, dtype, architecture, version, _ = path.name.split(".")
            builtin = Builtin(name, dtype)
            target = Target(
                int(architecture.removeprefix("sm_")), False, int(version.removeprefix("cuda_"))
            )
            module.add_image_file(builtin, target, builtin.entry, os.fsencode(path))
            self._prebuilt[builtin].append(target)

    def describe(self) -> str:
        gpu = architectures()[0]
        if target := self._find_prebuilt(Unit(Builtin("sum", "float32")), gpu):
            return f"{target.name}, built with CUDA {_version_text(target.cuda_version)}"
        target = self._choose(gpu)
        return f"{target.name}, compiled at first use by {_compiler(target).name}"

    def check_compiler(self) -> None:
        self._choose(architectures()[0])

    def targets(self, unit: Unit) -> list[Target]:
        """A lowering is not told its devices, so this serves them all, as far as it can.

        Only the default GPU decides whether the call falls back. Otherwise a display card that no
        program uses could take the kernels away from the others.
        """
        default, *others = architectures()
        targets = []
        for gpu in (default, *others):
            try:
                if not self._find_prebuilt(unit, gpu):
                    targets.append(self._choose(gpu))
            except Unsupported:
                if gpu == default:
                    raise
        return targets

    def is_required(self, unit: Unit, target: Target) -> bool:
        default = architectures()[0]
        return not self._find_prebuilt(unit, default) and target == self._choose(default)

    def settings(self, target: Target) -> list[str]:
        return [_compiler(target).name, *_FLAGS, target.name]

    def compile(self, source: str, target: Target) -> bytes:
        flags = [*_FLAGS, f"-arch={target.name}", f"--include-path={headers()}"]
        return _compiler(target).compile(source, flags, target.is_ptx)

    def add(self, unit: Unit, target: Target, image: Path) -> None:
        add_image(self.module, unit, target, image.read_bytes())

    def _find_prebuilt(self, unit: Unit, gpu: int) -> Target | None:
        targets = self._prebuilt.get(unit.builtin, []) if unit.builtin else []
        return max((target for target in targets if self.module.runs_on(target, gpu)), default=None)

    def _choose(self, gpu: int) -> Target:
        """Chooses machine code, or PTX for a GPU newer than every NVRTC. Raises Unsupported."""
        compilers = nvrtc.installed()
        for is_ptx in (False, True):
            for compiler in compilers:
                for architecture in reversed(compiler.architectures):
                    target = Target(architecture, is_ptx, compiler.version)
                    if self.module.runs_on(target, gpu):
                        return target

        driver = self.module.driver_version()
        # CUDA 13 needs a driver of its own, and has dropped the GPUs before sm_75.
        extra = "cuda12" if 0 < driver < 13000 or gpu < 75 else "cuda13"
        machine = f"an sm_{gpu} GPU"
        if driver:
            machine += f" under a driver for CUDA {_version_text(driver)}"
        found = " or ".join(compiler.name for compiler in compilers)
        cause = f"{found} cannot compile for it" if found else "none was found"
        raise Unsupported(
            f"this kernel needs NVRTC for {machine}, and {cause}",
            f'Run `pip install --upgrade "jax[{extra}]"`, which brings one that can',
        )


def cubins() -> list[Path]:
    """Lists the built-in kernels that CMake has compiled. There are none without nvcc."""
    return sorted(headers().with_name("cubins").glob("*.cubin"))


def add_image(module: Any, unit: Unit, target: Target, image: bytes) -> None:
    operator, (name, _) = unit.operator, unit.kernel
    if isinstance(operator, GeneratedLoop):
        module.declare_loop(name)
    elif not isinstance(operator, Builtin):
        try:
            module.declare_generated(
                name,
                operator.slots,
                operator.state_scalars,
                operator.is_inlined,
                operator.checks_range,
            )
        except ValueError as error:
            raise Unsupported(str(error), "Stack small leaves into one") from None
    elif not unit.general.builtin:
        module.declare_variant(name, operator)
    entry = operator.entry if isinstance(operator, Builtin) else "jaxscan_kernel"
    module.add_image(unit.kernel, target, entry, image, unit.instance)


def architectures() -> list[int]:
    """Lists the architectures of this process's GPUs, with that of JAX's default device first."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return [_WITHOUT_GPU]
    default = get_default_device()
    devices = sorted(devices, key=lambda device: device != default)
    return list(dict.fromkeys(int(x.compute_capability.replace(".", "")) for x in devices))


def _compiler(target: Target) -> nvrtc.Nvrtc:
    return next(found for found in nvrtc.installed() if found.version == target.cuda_version)


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
