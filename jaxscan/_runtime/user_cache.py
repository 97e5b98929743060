"""The user's cache folder, which holds compiled kernels and tuned schedules."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
from pathlib import Path


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def folder() -> Path:
    """Raises RuntimeError if there is no home."""
    if chosen := os.environ.get("JAXSCAN_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    if os.path.isabs(shared := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(shared, "jaxscan")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "jaxscan"


def write(path: Path, data: bytes) -> Path:
    """Writes a file in one rename, so that a reader sees all of it or none."""
    descriptor, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        return Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
