"""Runs a part again in a process where every side's large arrays get huge pages.

jaxscan asks for them for its own results. Much of its gain over stock JAX is the page faults that
this saves, and one variable of glibc's saves them for stock JAX too.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Table

_TUNABLES = "glibc.malloc.hugetlb=1"


def repeat(part: str, options: list[str]) -> Table:
    """`options` are those of the command. glibc reads its variable only when a process starts."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "benchmarks", "--parts", part, *options, "--output", folder],
            env=os.environ | {"GLIBC_TUNABLES": _TUNABLES},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        saved = Path(folder, "results.json")
        tables = json.loads(saved.read_text())["tables"] if saved.exists() else {part: []}
    ((title, rows),) = tables.items()
    return Table(f"{title}; with GLIBC_TUNABLES={_TUNABLES}", rows)
