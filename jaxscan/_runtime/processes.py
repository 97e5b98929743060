"""Keeps the processes of a `jax.distributed` job on one program.

They must lower the same text. XLA:GPU shares out its autotuning by the program's fingerprint, and a
process with another fingerprint is waited for in vain. So the text holds nothing of the host: a
kernel is named after its source, the CPU's scratch is not an array of the program, and stored
tunings are not used. What is left is whether a host can compile a kernel at all.
"""

from __future__ import annotations

import functools

import jax

from jaxscan import _jax_compat


def is_distributed() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


@functools.cache
def check_agreement(kernels: str, failure: str | None) -> None:
    """Raises RuntimeError if these kernels have compiled in some processes and failed in others.

    Each process posts its outcome and then reads the others', so the later of any two sees both.
    None waits, because a program need not be lowered by every process.
    """
    client, folder = _jax_compat.key_value_store(), f"jaxscan/{kernels}/"
    outcome = "compiled" if failure is None else "failed"
    report = f"process {jax.process_index()}" + ("" if failure is None else f", because {failure}")
    client.key_value_set(folder + outcome, report, allow_overwrite=True)
    posted = {key.rpartition("/")[2]: text for key, text in client.key_value_dir_get(folder)}
    if len(posted) > 1:
        raise RuntimeError(
            "jaxscan: the processes of this job would run different programs, and could hang. A "
            f"kernel compiles in {posted['compiled']}, but not in {posted['failed']}"
        )
