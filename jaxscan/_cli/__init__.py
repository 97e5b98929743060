"""The `jaxscan` command."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from jaxscan._cli import check, info, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("jaxscan", description="Fast prefix scans for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help=info.__doc__, description=info.__doc__)
    commands.add_parser("check", help=check.__doc__, description=check.__doc__)
    runner = commands.add_parser("run", help=run.__doc__, description=run.__doc__)
    run.add_arguments(runner)
    options = parser.parse_args(arguments)
    if options.command == "run":
        run.run(runner, options)
    # JAX would reserve most of every GPU, which may be in use.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    info.show()
    return 0 if options.command == "info" or check.run() else 1
