"""Instructions that pass values between the lanes of a warp."""

from __future__ import annotations

import numpy as np

from tools.sass.cubin import ExecutionError
from tools.sass.integers import Modifiers
from tools.sass.threads import WARP, Threads, instruction, is_predicate


def _in_each_warp(t: Threads, holds: np.ndarray) -> np.ndarray:
    """Gives each thread a word with a bit for each lane of its warp for which something holds."""
    bits = holds.astype(np.int64) << t.index % WARP
    return np.bincount(t.index // WARP, bits).astype(np.uint32)[t.index // WARP]


@instruction("SHFL", "IDX UP")
def _shuffle(t: Threads, m: Modifiers, p: str, d: str, a: str, b: str, bounds: str) -> None:
    if (t.unsigned(bounds)[t.active] != (0 if "UP" in m else WARP - 1)).any():
        raise ExecutionError("only shuffles across a whole warp are known")
    lane, given = (t.index % WARP).astype(int), t.unsigned(b).astype(int) % WARP
    source = lane - given if "UP" in m else given
    threads = t.index - lane + np.where(source >= 0, source, lane)
    if not t.active[threads[t.active]].all():
        raise ExecutionError("a shuffle reads a lane that is not running it")
    t.memory.counts.shuffles += len(np.unique(t.index[t.active] // WARP))
    t.set(d, t.word(a)[threads])
    t.set_predicate(p, source >= 0)


@instruction("VOTE VOTEU", "ANY ALL")
def _vote(t: Threads, m: Modifiers, *operands: str) -> None:
    *ballot, p, given = operands
    votes = _in_each_warp(t, t.predicate(given) & t.active)
    if ballot and not is_predicate(ballot[0]):
        t.set(ballot[0], votes)
    t.set_predicate(p, votes != 0 if "ANY" in m else votes == _in_each_warp(t, t.active))
