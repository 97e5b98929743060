"""Compiled kernels on disk.

An entry is <key>/<digest of the file>, so a damaged one is seen and built again. It gets that name
in one rename, so processes need no lock.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from jaxscan._runtime.user_cache import digest, folder, write


def fetch(key: str, build: Callable[[], bytes]) -> Path:
    """Finds or builds an entry. If the cache cannot be written, it lasts as long as the process."""
    private = _private_folder()
    if private and (found := _find(private / key)):
        return found
    data = build()
    if private:
        with contextlib.suppress(OSError):
            return _store(private / key, data)
    return _store(_temporary_folder() / key, data)


def _private_folder() -> Path | None:
    """Entries are code that will run, so no other user may be able to write them."""
    try:
        kernels = folder() / "kernels"
        kernels.mkdir(0o700, parents=True, exist_ok=True)
        status = kernels.stat()
    except (OSError, RuntimeError):
        return None
    return kernels if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None


@functools.cache
def _temporary_folder() -> Path:
    made, owner = tempfile.mkdtemp(prefix="jaxscan-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A fork must not remove its parent's folder.
            shutil.rmtree(made, ignore_errors=True)

    return Path(made)


def _find(entry: Path) -> Path | None:
    with contextlib.suppress(OSError):
        for path in entry.iterdir():
            if not path.name.startswith(".") and path.name == digest(path.read_bytes()):
                return path
    return None


def _store(entry: Path, data: bytes) -> Path:
    entry.mkdir(0o700, exist_ok=True)
    return write(entry / digest(data), data)
