"""Prepares a bundle for a GPU machine with no network, and runs every check there."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tools.gpu import bundle, stages


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    packing = commands.add_parser("bundle", help="build the archive, for the Python that runs this")
    packing.add_argument("--output", type=Path, default=Path("build/gpu-bundle.tar.gz"))

    running = commands.add_parser("run", help="run the stages, from a checkout or a bundle")
    running.add_argument("--output", type=Path, default=Path("build/gpu-report"), help="a folder")
    running.add_argument(
        "--stages", nargs="+", choices=stages.SHARES, default=stages.SHARES, help="default: all"
    )
    running.add_argument("--minutes", type=float, default=8.5, help="for all stages together")
    running.add_argument("--tests", default="", help="only the tests that match, as in pytest -k")
    running.add_argument("--rows", default="", help="only the rows whose label holds this text")
    running.add_argument(
        "--rehearse",
        action="store_true",
        help="put the emulator in the GPU's place, with small arrays and without NVIDIA's tools",
    )
    options = parser.parse_args()
    if options.command == "bundle":
        bundle.make(options.output.absolute())
        return 0
    if options.minutes <= 0:
        parser.error("--minutes must be positive")
    chosen = stages.plan(options.output.absolute(), options.rehearse, options.tests, options.rows)
    chosen = [stage for stage in chosen if stage.name in options.stages]
    return 0 if stages.run(chosen, options.output, 60 * options.minutes, options.rehearse) else 1


if __name__ == "__main__":
    sys.exit(main())
