"""Makes generated kernels compile in about half the time, by turning the optimisers off."""

from tests.support.internals import toolchains
from tools import emulator


def compile_quickly(patch):
    """The flags are part of the cache's key, so no such kernel is taken for an optimised one.

    NVRTC is left alone. After one compile with `--Ofast-compile`, its later ones in that process
    can come out unoptimised too.
    """
    # At -O0 a large kernel would overflow the small stacks of the emulator's threads.
    for kind, level in ((toolchains.HostToolchain, "-O0"), (emulator.EmulatorToolchain, "-Og")):
        patch.setattr(kind, "flags", lambda *args, real=kind.flags, x=level: [*real(*args), x])
