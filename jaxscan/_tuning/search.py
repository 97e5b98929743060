"""Finds the fastest schedule for one call, by timing its kernel alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxscan._runtime.launch import Launch
from jaxscan._runtime.toolchains import BuildFailure
from jaxscan._tuning import report
from jaxscan._tuning.agreement import mismatch
from jaxscan._tuning.dispatch import Choice
from jaxscan._tuning.schedule import Schedule

_ROUNDINGS = 1024  # Regrouping a product of n factors moves it by about sqrt(n).
_BLOCK_SECONDS = 0.01
_TRIAL_ROUNDS = 3
_FINALISTS = 3
# A winner is faster by the margin in nearly every round of the final. By chance alone, one finalist
# in 270 would be, even with no margin.
_FINAL_ROUNDS, _WINS, _MARGIN = 15, 13, 0.97


class Trial(NamedTuple):
    schedule: Schedule
    ratio: float | None  # This is its time over the default's, or None if it has a fault.
    fault: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `autotune` found for a call.

    Attributes:
        operation: As in `explain`.
        view: Likewise.
        default: The planner's schedule.
        schedule: The winner, or None if the default stays.
        default_seconds: The time of the kernel alone.
        seconds: The same for the winner, or else for the default.
        trials: Each schedule that was tried, with its `ratio` to the default's time or its `fault`.
        finalists: The best of those, timed again at more length.
        skipped: Why there was no search, if there was none.
        path: The file that holds the winner.
    """

    operation: str
    view: tuple[tuple[int, str], ...] = ()
    default: Schedule | None = None
    schedule: Schedule | None = None
    default_seconds: float | None = None
    seconds: float | None = None
    trials: tuple[Trial, ...] = ()
    finalists: tuple[Trial, ...] = ()
    skipped: str | None = None
    path: Path | None = None

    def __repr__(self) -> str:
        if self.seconds is None or self.default_seconds is None:
            return f"{self.operation}: not tuned, because {self.skipped}"
        faults = [trial for trial in self.trials if trial.fault]
        lines = {
            "view": report.describe_view(self.view),
            "default": f"{1e3 * self.default_seconds:.3g} ms, {self.default}",
            "winner": self.schedule and f"{1e3 * self.seconds:.3g} ms, {self.schedule}",
            "rejected": "\n".join(f"{trial.schedule}: {trial.fault}" for trial in faults),
            "saved": self.path and str(self.path),
        }
        gain = f"{self.default_seconds / self.seconds:.2f} times as fast"
        outcome = gain if self.schedule else "the default stays"
        heading = f"{self.operation}: {outcome}, after {len(self.trials)} trials"
        return f"{heading}\n{report.tabulate(lines)}"


class Runner:
    """A function of some arrays, which is compiled for one schedule."""

    def __init__(
        self, schedule: Schedule, function: Callable[[Any], Any], inputs: Sequence[jax.Array]
    ) -> None:
        self.schedule = schedule
        program = jax.jit(lambda *arrays: function(arrays)).lower(*inputs).compile()
        self._run = functools.partial(program, *inputs)
        # A GPU takes about as long to wait for as to run a kernel, so there calls are queued.
        self._waits = next(iter(inputs[0].devices())).platform == "cpu"

    def results(self) -> list[np.ndarray]:
        return list(map(np.asarray, self._run()))

    def calls_in_a_block(self) -> int:
        return int(np.clip(_BLOCK_SECONDS / self.seconds(2), 1, 200))

    def seconds(self, calls: int) -> float:
        jax.block_until_ready(self._run())  # It pays for the pages that the last runner freed.
        start = time.perf_counter()
        for call in range(1, calls + 1):
            results = self._run()
            if self._waits or call == calls:
                jax.block_until_ready(results)
            del results
        return (time.perf_counter() - start) / calls


def _race(runners: Sequence[Runner], rounds: int, calls: int) -> list[list[float]]:
    """Times each runner. They take turns, so that a change in the machine's load meets them all."""
    times: list[list[float]] = [[] for _ in runners]
    for turn in range(rounds):
        for i in np.roll(range(len(runners)), turn):
            times[i].append(runners[i].seconds(calls))
    return times


def _ratios(times: Sequence[float], default: Sequence[float]) -> list[float]:
    return sorted(seconds / usual for seconds, usual in zip(times, default, strict=True))


def _slack(default: Choice, inputs: Sequence[jax.Array]) -> float:
    """A sum of n terms can cancel to nothing, and keep an error of sqrt(n) roundings of one."""
    steps = math.prod(dim.extent for dim in default.plan.dims if dim.along)
    sizes = (np.abs(np.asarray(x)) for x in inputs if jnp.issubdtype(x.dtype, jnp.inexact))
    largest = max((float(x.max(initial=0, where=np.isfinite(x))) for x in sizes), default=0)
    return largest * math.sqrt(steps) / 32


def search(
    launch: Launch, default: Choice, choices: Iterable[Choice], inputs: Sequence[jax.Array]
) -> Tuning:
    with contextlib.suppress(BuildFailure):  # The default then runs as it does for the user.
        default.compile_instances(launch)
    usual = Runner(default.schedule, functools.partial(default.call, launch), inputs)
    expected = usual.results()
    compare = functools.partial(mismatch, roundings=_ROUNDINGS, slack=_slack(default, inputs))
    calls = usual.calls_in_a_block()
    trials, timed = [], {}
    for choice in choices:
        try:
            choice.compile_instances(launch)
        except BuildFailure as error:
            trials.append(Trial(choice.schedule, None, str(error)))
            continue
        runner = Runner(choice.schedule, functools.partial(choice.call, launch), inputs)
        if fault := next(filter(None, map(compare, runner.results(), expected)), None):
            trials.append(Trial(choice.schedule, None, fault))
            continue
        timed[runner] = statistics.median(_ratios(*_race([runner, usual], _TRIAL_ROUNDS, calls)))
        trials.append(Trial(choice.schedule, timed[runner]))

    # The best of many trials was lucky too, so the final is timed afresh.
    finalists = [x for x in sorted(timed, key=timed.__getitem__) if timed[x] < 1][:_FINALISTS]
    tuning = Tuning(launch.title, default.plan.view, default.plan.schedule, trials=tuple(trials))
    return run_final(tuning, usual, finalists, calls)


def run_final(tuning: Tuning, usual: Runner, finalists: Sequence[Runner], calls: int) -> Tuning:
    """Races the finalists against the default, and adds the outcome to a tuning."""
    default_times, *times = _race([usual, *finalists], _FINAL_ROUNDS, calls)
    ratios = {
        runner.schedule: _ratios(seconds, default_times)
        for runner, seconds in zip(finalists, times, strict=True)
    }
    medians = {schedule: statistics.median(rounds) for schedule, rounds in ratios.items()}
    winners = [schedule for schedule, rounds in ratios.items() if rounds[_WINS - 1] < _MARGIN]
    winner = min(winners, key=medians.__getitem__, default=None)
    seconds = statistics.median(default_times)
    return dataclasses.replace(
        tuning,
        schedule=winner,
        default_seconds=seconds,
        seconds=seconds * (medians[winner] if winner else 1),
        finalists=tuple(Trial(*pair) for pair in medians.items()),
    )
