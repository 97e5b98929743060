"""Places each local: in the line, which lasts from step to step, or on the tape."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from jaxscan._compiler.kernel.arrays import Local
from jaxscan._compiler.kernel.ir import Statement, aligned

ALIGNMENT = 64
SPARE_BYTES = 128  # A vector may be read from the last word of an array.


class Storage:
    """The offsets are in bytes. Locals that are never needed at the same time share memory."""

    def __init__(
        self, functions: Mapping[str, Sequence[Statement]], staged: Collection[Local]
    ) -> None:
        spans: dict[Local, dict[str, list[int]]] = {}
        for function, statements in functions.items():
            for time, statement in enumerate(statements):
                for x in statement.locals:
                    if x not in staged:
                        spans.setdefault(x, {}).setdefault(function, [time, time])[1] = time
        self.tape, self.tape_bytes = _in_a_row(
            [x for x in spans if spans[x].keys() == {"replay", "step"}]
        )
        lasting = [x for x in spans if len(spans[x]) > 1 and x not in self.tape]
        self.line, start = _in_a_row(lasting)
        self.line_bytes = start
        for function in functions:
            lives = {x: span[function] for x, span in spans.items() if list(span) == [function]}
            live: list[Local] = []
            for x, (birth, _) in lives.items():
                live = sorted((y for y in live if lives[y][1] >= birth), key=self.line.__getitem__)
                self.line[x] = self._first_gap(start, live, _size(x))
                self.line_bytes = max(self.line_bytes, self.line[x] + _size(x))
                live.append(x)

    def _first_gap(self, offset: int, live: Sequence[Local], size: int) -> int:
        for x in live:
            if offset + size <= self.line[x]:
                break
            offset = self.line[x] + _size(x)
        return offset


def _size(x: Local) -> int:
    return aligned(x.bytes, ALIGNMENT)


def _in_a_row(group: Sequence[Local]) -> tuple[dict[Local, int], int]:
    offsets, end = {}, 0
    for x in group:
        offsets[x], end = end, end + _size(x)
    return offsets, end
