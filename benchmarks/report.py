"""Tables of figures, and how they are printed and saved."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


@dataclasses.dataclass
class Table:
    """Rows of named cells. A row's `missed` cell lists the targets that it misses."""

    title: str
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add(self, cells: dict[str, Any], targets: dict[str, bool] | None = None) -> None:
        missed = {"missed": [name for name, met in targets.items() if not met]} if targets else {}
        self.rows.append(cells | missed)

    @contextlib.contextmanager
    def recording_failure(self, work: str) -> Iterator[None]:
        """An exception becomes a row with an `error`, so that the other rows are still timed."""
        try:
            yield
        except Exception as error:
            self.add({"work": work, "error": repr(error)[:300]}, {"ran": False})

    @property
    def misses(self) -> int:
        return sum(len(row.get("missed", ())) for row in self.rows)

    def __str__(self) -> str:
        columns = sorted(
            dict.fromkeys(key for row in self.rows for key in row), key="missed".__eq__
        )
        lines = [["targets" if column == "missed" else column for column in columns]]
        lines += [[_text(row.get(column, "")) for column in columns] for row in self.rows]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = (" | ".join(map(str.ljust, line, widths)) for line in lines)
        return "\n".join([self.title, "", *(f"| {line} |" for line in body)])


def finished(stages: Iterable[Table]) -> Table:
    """Returns the last state of a table that is yielded as it grows, or an empty one."""
    return [Table("No rows"), *stages][-1]


def _text(cell: Any) -> str:
    if isinstance(cell, list):
        return f"MISSED: {', '.join(cell)}" if cell else "met"
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell >= 100 else f"{cell:.3g}"
    return str(cell)


def save_json(path: Path, machine: dict[str, Any], tables: list[Table]) -> None:
    content = {"machine": machine, "tables": {table.title: table.rows for table in tables}}
    path.write_text(json.dumps(content, indent=1) + "\n")


def save_plot(path: Path, speed: Table, caption: str) -> None:
    """A line of dots for each row of a table whose columns ending in " ms" are times."""
    from matplotlib.figure import Figure

    sides = list(dict.fromkeys(key for row in speed.rows for key in row if key.endswith(" ms")))
    figure = Figure(figsize=(10, 1.3 + 0.19 * len(speed.rows)), layout="constrained")
    axes = figure.subplots()
    for side, marker in zip(sides, itertools.cycle("o|s^vDx")):
        points = [(row[side], y) for y, row in enumerate(speed.rows) if side in row]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=side.removesuffix(" ms"))
    axes.set_yticks(range(len(speed.rows)), [row["work"] for row in speed.rows], fontsize=9)
    axes.set(xscale="log", xlabel="milliseconds (lower is better)", ylim=(len(speed.rows), -1))
    axes.grid(alpha=0.3)
    axes.set_axisbelow(True)
    figure.suptitle(caption, fontsize=8)
    figure.legend(loc="outside lower center", ncols=len(sides))
    figure.savefig(path, dpi=110)
