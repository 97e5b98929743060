"""The reasons for which a function gets no kernel."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

MAX_OPERATIONS = 20_000  # This covers all the operators of a pass. A thousand take 1 s to compile.
USE_SMALLER_ARRAYS = "Use smaller arrays, or split them into independent blocks"


class Subject(NamedTuple):
    """The operation or array that an error is about, as the user's program names it."""

    name: str
    source_line: str | None = None  # For example, "model.py:12".

    def __str__(self) -> str:
        return f"{self.name} ({self.source_line})" if self.source_line else self.name


ANY_ARRAY = Subject("an array")


@dataclasses.dataclass(eq=False)
class Unsupported(Exception):
    """Says why there is no kernel, and what the user can do. It becomes a FallbackWarning.

    With a `subject`, `cause` completes a sentence that starts with that.
    """

    cause: str
    remedy: str = ""
    subject: Subject | None = None
    limit: int | str | None = None
    hint: str = ""  # A second remedy, from a caller that knows more of the context.

    def __str__(self) -> str:
        cause = f"{self.subject} {self.cause}" if self.subject else self.cause
        if self.limit is not None:
            cause += f", and the limit is {self.limit:{',' * isinstance(self.limit, int)}}"
        return " ".join(f"{text}." for text in (cause, self.remedy, self.hint) if text)


class TooLarge(Unsupported):
    """Every primitive has a rule, but the code would be too long."""


class SlowerThanXla(Unsupported):
    """The loop runs faster without a kernel."""


def make_operation_count_error(count: str, limit: int = MAX_OPERATIONS) -> TooLarge:
    remedy = "Compute beforehand what needs no state, shorten inner loops, or use smaller elements"
    return TooLarge(f"one step takes {count} scalar operations", remedy, limit=limit)


def make_array_size_error(count: int, subject: Subject, limit: int) -> TooLarge:
    return TooLarge(f"has {count:,} scalars that interact", USE_SMALLER_ARRAYS, subject, limit)
