"""A schedule that a release took stays legal, however the planners change.

The fixture has a mask for each call, as `legal` gave it. Bits may be added, and never removed.
"""

import itertools
import json

import pytest

from jaxscan import Schedule
from tests.support.internals import encode, registry
from tests.support.processes import ROOT
from tools import backends

OPERATORS = {  # With the slots that are present.
    ("sum", "float32"): (1, 3),
    ("recurrence", "complex128"): (1, 2, 4),
    ("recurrence_adjoint", "float32"): (1, 2, 4, 6, 8),
}
SHAPES = [
    (1, 100_000, 1), (5000, 7, 1), (300, 130, 1), (2, 9000, 3), (7, 2, 70), (2, 700, 33),
    (1, 5000, 64), (2, 300, 500), (8, 4096, 4096),
]  # fmt: skip
SCHEDULES = [
    Schedule(tile=tile, lanes=lanes, threads=threads, vector=vector)
    for tile, lanes, threads, vector in itertools.product(
        (None, 1, 8, 33, 128, 300, 1024, 4096),
        (None, "steps", "lines"),
        (None, 32, 64, 256),
        (None, 1, 4),
    )
]
BACKENDS = {"cpu": backends.InstructionSet("baseline"), "cuda": backends.Emulator()}


def legal(platform):
    """For each call, a number whose bit i says whether it takes SCHEDULES[i]."""
    masks = {}
    with BACKENDS[platform].active():
        module = registry.lookup("cpu").module
        for ((operator, dtype), slots), shape in itertools.product(OPERATORS.items(), SHAPES):
            call = operator, dtype, dict.fromkeys(slots, (dtype, shape)), [-2]
            masks[f"{operator} {dtype} {shape}"] = sum(
                (not module.plan(*call, encode(module, schedule), [], 2, {})["error"]) << i
                for i, schedule in enumerate(SCHEDULES)
            )
    return masks


@pytest.mark.parametrize("platform", BACKENDS)
def test_schedules_of_release_0_1(platform):
    released = json.loads((ROOT / "tests/fixtures/legal-schedules-0.1.json").read_text())[platform]
    masks = legal(platform)
    assert masks.keys() == released.keys()
    for call, mask in masks.items():
        lost = int(released[call], 16) & ~mask
        assert not [schedule for i, schedule in enumerate(SCHEDULES) if lost >> i & 1], call
