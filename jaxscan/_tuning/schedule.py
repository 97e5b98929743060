"""The public `Schedule`, and its JSON format."""

from __future__ import annotations

import dataclasses
import json
import operator
from typing import Any, Literal, NamedTuple, get_args

import jax

VERSION = 2
Strategy = Literal["serial", "chained", "two_pass"]
Lanes = Literal["steps", "lines"]
Family = Literal["general", "rows", "row_reductions", "panels", "long_lines"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
LANES: tuple[Lanes, ...] = get_args(Lanes)
FAMILIES: tuple[Family, ...] = get_args(Family)
# A longer loop body only takes longer to compile.
_LIMITS = {"tile": 2**31 - 1, "threads": 2**31 - 1, "vector": 2**31 - 1, "unroll": 32}


class IllegalSchedule(ValueError):
    """A call cannot run as its schedule says."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Schedule:
    """How a scan or reduction is cut among workers. It changes speed, and results only by rounding.

    A field that is None is the planner's choice. `explain` shows what that is.

    Attributes:
        strategy: With "serial" one worker takes a whole line. With "chained" workers take its tiles
            and hand prefixes on, in one pass. "two_pass" finds the tiles' totals first.
        tile: The steps in a tile.
        lanes: Whether the lanes of a vector or a warp take neighbouring "steps" or "lines".
        threads: The workers on the CPU, or the threads of a block on CUDA.
        vector: The elements in a register on the CPU, or in one access to memory on CUDA.
        unroll: The steps in the body of the inner loop. The kernel is then compiled at run time.
        family: The kind of CUDA kernel: "rows", "row_reductions", "panels", "long_lines", or the
            "general" one. If this is None and another field is set, it is the general one.
    """

    strategy: Strategy | None = None
    tile: int | None = None
    lanes: Lanes | None = None
    threads: int | None = None
    vector: int | None = None
    unroll: int | None = None
    family: Family | None = None

    def __post_init__(self) -> None:
        for name, choices in (("strategy", STRATEGIES), ("lanes", LANES), ("family", FAMILIES)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value in choices):
                listed = ", ".join(map(repr, choices))
                raise ValueError(f"Schedule: {name} must be {listed} or None, not {value!r}.")
        for name, limit in _LIMITS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _count(name, value, limit))

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{name}={x!r}' for name, x in fixed(self).items())})"

    def to_json(self) -> str:
        """Returns the fields that are set, and the version of the format."""
        return json.dumps({"version": VERSION, **fixed(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Schedule:
        """Reads what `to_json` wrote, in this release or an earlier one. Raises ValueError."""
        try:
            return from_fields(parse(text))
        except ValueError as error:
            raise ValueError(f"Schedule.from_json: {error}") from None


class Request(NamedTuple):
    """A schedule that a call was given. Where it is illegal, a binding one raises an error."""

    schedule: Schedule
    is_binding: bool = True


def hint(request: Request | None) -> Request | None:
    """Passes a call's schedule on to a kernel that only serves it, such as its backward pass.

    Where the schedule is illegal for that kernel, the planner chooses instead.
    """
    return request and request._replace(is_binding=False)


def _count(name: str, value: Any, limit: int) -> int:
    try:
        count = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"Schedule: {name} must be an integer or None, not {value!r}.") from None
    if not 1 <= count <= limit:
        raise ValueError(f"Schedule: {name} must be from 1 to {limit:,}, or None, not {count:,}.")
    return count


def fixed(schedule: Schedule) -> dict[str, Any]:
    return {name: x for name, x in dataclasses.asdict(schedule).items() if x is not None}


def parse(text: str | bytes) -> dict[str, Any]:
    """Returns the members of a versioned JSON object, but for its version. Raises ValueError."""
    try:
        members = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}).") from None
    version = members.pop("version", None) if isinstance(members, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it is not an object with a format version.")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {VERSION}. Upgrade "
            "jaxscan."
        )
    return members


def from_fields(fields: Any) -> Schedule:
    """Raises ValueError."""
    try:
        return Schedule(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"it holds no schedule ({error}).") from None
