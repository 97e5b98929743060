"""Draws legal schedules for a call."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

from jaxscan._runtime.launch import Launch
from jaxscan._runtime.toolchains import BuildFailure
from jaxscan._tuning.dispatch import Choice, choose
from jaxscan._tuning.schedule import FAMILIES, LANES, STRATEGIES, Family, IllegalSchedule, Schedule

_TILE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 2, 4, 8, 32)
_UNROLLS = (1, 2, 4, 8)


def _alternatives(planned: Any, platform: str, cores: int) -> dict[str, list[Any]]:
    """Lists, for each field, the values that are worth a trial beside those of a plan."""
    powers, on_cpu = [2**n for n in range(7)], platform == "cpu"
    values: dict[str, Any] = {
        "strategy": STRATEGIES,
        "tile": [max(int(planned.tile * factor), 1) for factor in _TILE_FACTORS],
        "lanes": LANES,
        "threads": [*(n for n in powers if n < cores), cores] if on_cpu else [32, 64, 128, 256],
        "vector": [planned.vector // 2 or 1, planned.vector // 4 or 1] if on_cpu else [1],
        "unroll": _UNROLLS,
    }
    if planned.family:
        # A family's run can only be shorter, by whole words, and its other fields are fixed.
        tiles = [planned.tile * n // 7 for n in (5, 3)] + [planned.tile * n // 5 for n in (3, 1)]
        tiles += [planned.tile // 2, planned.tile // 3]
        values = {"strategy": STRATEGIES, "threads": values["threads"], "tile": tiles}
    return {
        name: [x for x in dict.fromkeys(choices) if x != getattr(planned, name)]
        for name, choices in values.items()
    }


def _legal(launch: Launch, schedules: Iterable[Schedule]) -> Iterator[Choice]:
    for schedule in schedules:
        with contextlib.suppress(IllegalSchedule, BuildFailure):
            yield choose(launch, schedule)


def _variations(values: dict[str, list[Any]], count: int, family: Family | None) -> list[Schedule]:
    """Lists the schedules that set `count` of the fields."""
    return [
        Schedule(family=family, **dict(zip(names, chosen, strict=True)))
        for names in itertools.combinations(values, count)
        for chosen in itertools.product(*(values[name] for name in names))
    ]


def _schedules(launch: Launch, default: Choice, cores: int, seed: int) -> Iterator[Schedule]:
    platform, generator = launch.backend.platform, random.Random(seed)
    bases = [default]
    if platform == "cuda":
        bases = list(_legal(launch, (Schedule(family=family) for family in FAMILIES)))
    values = [_alternatives(base.plan.schedule, platform, cores) for base in bases]
    for count in range(max(map(len, values)) + 1):
        schedules = [
            schedule
            for base, choices in zip(bases, values, strict=True)
            # A schedule that sets a field and no family is for the general kernel.
            for schedule in (
                _variations(choices, count, base.plan.schedule.family) if count else [base.schedule]
            )
        ]
        generator.shuffle(schedules)
        yield from schedules


def draw(launch: Launch, default: Choice, cores: int, seed: int) -> Iterator[Choice]:
    """Yields schedules that each run differently.

    The other families come first, and then those that change one more field, and so on.
    """
    seen = {default.plan.schedule}
    for choice in _legal(launch, _schedules(launch, default, cores, seed)):
        if choice.plan.schedule not in seen:
            seen.add(choice.plan.schedule)
            yield choice
