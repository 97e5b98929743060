"""Tuned schedules on disk. docs/tuning.md gives the format.

Each has a file of its own, written in one rename, so processes need no lock.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxscan._runtime import user_cache
from jaxscan._tuning.schedule import VERSION, Schedule, fixed, from_fields, parse

Key = dict[str, Any]  # It has only values that JSON can hold.

_unsaved: dict[str, Schedule] = {}  # These are keyed by file name, and last as long as the process.


def name_of(key: Key) -> str:
    text = json.dumps(key, sort_keys=True, separators=(",", ":"))
    return f"{user_cache.digest(text.encode())}.json"


def _folder() -> Path:
    return user_cache.folder() / "schedules"


def _read(path: Path, key: Key) -> Schedule | None:
    """Raises OSError or ValueError for a file that is there, and cannot be used."""
    try:
        members = parse(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    if members.get("key") != key:
        raise ValueError("it is for another call.")
    return from_fields(members.get("schedule"))


def load(make_key: Callable[[], Key]) -> Schedule | None:
    """The key is made only if something has been tuned."""
    try:
        exists = _folder().is_dir()
    except (OSError, RuntimeError):
        exists = False
    if not (exists or _unsaved):
        return None
    key = make_key()
    name = name_of(key)
    found = _unsaved.get(name)
    if found is None and exists:
        try:
            found = _read(_folder() / name, key)
        except (OSError, ValueError) as error:
            warn(f"uses its default schedule, and not {_folder() / name}: {error}")
    return None if found == Schedule() else found  # That replaces a winner which has since lost.


def save(key: Key, schedule: Schedule) -> Path | None:
    """Returns the file, or None if none could be written. An unreadable one is left as it is."""
    name = name_of(key)
    content = {"version": VERSION, "key": key, "schedule": fixed(schedule)}
    place: Path | str = "the cache folder"
    try:
        place = path = _folder() / name
        _read(path, key)
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        user_cache.write(path, (json.dumps(content, indent=1) + "\n").encode())
    except (OSError, RuntimeError, ValueError) as error:
        _unsaved[name] = schedule
        warn(f"keeps {schedule} for this process alone, and does not write {place}: {error}")
        return None
    _unsaved.pop(name, None)
    return path


def warn(text: str) -> None:
    warnings.warn(f"jaxscan {text}", RuntimeWarning, stacklevel=1)
