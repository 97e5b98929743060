"""Compare every kernel, layout and strategy with the reference, on this machine's devices."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxscan
from jaxscan._cli import info
from jaxscan._cli.cases import CASES, Case
from jaxscan._runtime.backends import lookup
from jaxscan._tuning.agreement import mismatch
from jaxscan._tuning.dispatch import default_request
from jaxscan._tuning.schedule import STRATEGIES, Request, Schedule

# A race shows as a run that differs from the others.
_REPEATED_RUNS = 3
_ROUNDINGS = 32


def run() -> bool:
    """Prints a line for each case, and returns whether all is well."""
    found = info.devices()
    targets, failures = [], 0
    for platform, devices in found.items():
        # CPU devices are all the same processor.
        for device in devices[: 1 if platform == "cpu" else None] if lookup(platform) else ():
            if cause := info.missing_kernels(platform, device):
                print(f"FAILED on {device}: {cause}")
                failures += 1
            else:
                targets.append((platform, device))

    print()
    for number, case in enumerate(CASES, 1):
        print(f"{number:2}/{len(CASES)} {case}: ", end="", flush=True)
        absent = {x: info.missing_compiler(name, x) for name, x in targets if case.is_custom}
        with jax.enable_x64(case.needs_x64):
            operands = case.operands()
            # An accelerator would take longer to compile the reference than a CPU takes to run it.
            with jax.default_device(found["cpu"][0] if "cpu" in found else None):
                expected = case.evaluate(jaxscan.reference, operands)()
            faults = [
                f"{device}, {fault}"
                for platform, device in targets
                if not absent.get(device)
                for fault in find_faults(case, operands, expected, platform, device)
            ]
        skipped = dict.fromkeys(
            f"skipped on {name}: {absent[x]}" for name, x in targets if absent.get(x)
        )
        print("FAILED\n      " + "\n      ".join(faults) if faults else " ".join(skipped) or "ok")
        failures += bool(faults)
    names = ", ".join(str(device) for _, device in targets) or "no device"
    print(f"\n{failures} checks FAILED." if failures else f"\nAll results are right on {names}.")
    return not failures


def find_faults(
    case: Case, operands: Any, expected: list[np.ndarray], platform: str, device: Any
) -> Iterator[str]:
    backend = lookup(platform)
    assert backend is not None
    schedules: dict[str, Schedule] = {name: Schedule(name) for name in STRATEGIES}
    if case.function == "scan":  # A loop has one strategy, which is run several times.
        schedules = {"loop": Schedule()}
    count_calls = dict.fromkeys(schedules, backend.module.calls)
    if case.family and backend.platform == "cuda" and not info.missing_compiler(platform, device):
        schedules[case.family] = Schedule(family=case.family)
        count_calls[case.family] = backend.module.family_calls
    # The results of these schedules must have the same bits. two_pass shares those of chained.
    bits: dict[str, set[bytes]] = collections.defaultdict(set)
    for name, schedule in schedules.items():
        calls = count_calls[name]()
        runs = 1 if name in ("serial", "two_pass") else _REPEATED_RUNS
        with default_request(Request(schedule, is_binding=False)), jax.default_device(device):
            try:
                evaluate = case.evaluate(jaxscan, operands)
                results = [evaluate() for _ in range(runs)]
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                yield f"{name}: {error}"
                continue
        if count_calls[name]() == calls:
            yield f"{name}: no kernel ran"
        faults = map(mismatch, results[0], expected, itertools.repeat(_ROUNDINGS))
        if fault := next(filter(None, faults), None):
            yield f"{name}: {fault}"
        for leaves in results:
            bits[name.replace("two_pass", "chained")].add(b"".join(x.tobytes() for x in leaves))
    if any(len(found) > 1 for found in bits.values()):
        yield "runs that must give the same bits do not"
