"""Runs a Python program, unedited, with JAX's scans on jaxscan wherever that is faster."""

from __future__ import annotations

import argparse
import atexit
import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from jaxscan._patch import patch
from jaxscan._runtime import notes
from jaxscan._tuning import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--report] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--report", action="store_true", help="at the end, list each scan, what ran, and why"
    )
    parser.add_argument("-m", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    """Hands this process over to a new Python, in which startup/sitecustomize.py calls `start`."""
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        parser.error("name a script, or a module after -m")
    if not options.m and not os.path.exists(words[0]):
        parser.error(f"there is no file {words[0]!r}. For a module, use -m")
    path, startup = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
    environment = os.environ | {
        "JAXSCAN_RUN": json.dumps([options.report, path]),
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, path])),
    }
    os.execve(sys.executable, [sys.executable, "-m" if options.m else "--", *words], environment)


def start(reports: bool) -> None:
    if reports:
        lines: dict[str, None] = {}  # They are kept in order, once each.
        notes.listeners.append(lambda note, site: lines.setdefault(_describe(note, site)))
        atexit.register(_print, lines)  # The program's threads have ended by then.
    patch()


def _describe(note: Any, site: notes.Site) -> str:
    (entry,) = report.of_notes([(note, site)])
    if entry.kind == "fallback":
        return f"{site.place}: {entry.operation} ran as plain JAX, because {entry.reason}"
    return f"{site.place}: {entry.operation} ran as a {entry.kind} kernel, because {entry.benefit}."


def _print(lines: Collection[str]) -> None:
    heading = "jaxscan: the program's scans" if lines else "jaxscan: the program ran no scan."
    print(heading, *lines, sep="\n  ", file=sys.stderr)
