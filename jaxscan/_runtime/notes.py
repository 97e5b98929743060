"""Tells the user what runs: by a warning, or by a note in a program that is being inspected.

JAX caches lowerings and leaves unused work for XLA to drop. So a note is an operation of the
program, which passes the results of its call on, and counts as often as they are used.
"""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxscan._compiler.tensor.decompositions import PLAIN_FORMS

NO_KERNELS = "there are no kernels for this platform."
_TARGET, _DERIVATIVE = "jaxscan_note_", "_derivative"


class FallbackWarning(RuntimeWarning):
    """A scan runs as plain JAX where a native kernel could be expected. The result is right."""


class Fallback(NamedTuple):
    title: str
    cause: str


@dataclasses.dataclass(frozen=True)
class Site:
    """A call of one of JAX's functions that `patch` has replaced."""

    place: str  # It is the file and the line.
    benefit: str | None = None  # If the call was given to jaxscan, this says why.


@dataclasses.dataclass(eq=False)
class Observer:
    """Collects notes. With `capture` the program runs instead, and hands it kernels' inputs."""

    capture: Callable[..., None] | None = None
    notes: list[tuple[Any, Site | None]] = dataclasses.field(default_factory=list)


# JAX keys its caches on this, so each observer sees the whole program traced and lowered.
observing = jax.make_user_context(None)
# While this holds a `Site`, the work is that call's. It never warns, and listeners get its notes.
site = jax.make_user_context(None)
listeners: list[Callable[[Any, Site], None]] = []

_warned: set[str] = set()
_warned_subjects: weakref.WeakSet[Any] = weakref.WeakSet()


def warn_once(message: str, subject: object = None) -> None:
    """Warns, unless this message has been given, or any message about this subject."""
    if observing.value is not None or site.value is not None or subject in _warned_subjects:
        return
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=1)
        _warned.add(message)
    if subject is not None:
        _warned_subjects.add(subject)


def forget_warnings() -> None:
    _warned.clear()
    _warned_subjects.clear()


def warn_of_fallback(cause: str | None, subject: object = None) -> None:
    advice = "`jaxscan.reference` does the same silently."
    warn_once(f"jaxscan is using plain JAX: {cause} {advice}", subject)


def fall_back[T](
    in_plain_jax: Callable[[], T], title: str, cause: str | None, subject: object = None
) -> T:
    """Warns, and only then traces the plain form, which can take long.

    The cause is None where no kernel is expected.
    """
    if cause is not None:
        warn_of_fallback(cause, subject)
    note = Fallback(title, cause or NO_KERNELS)
    return attach(in_plain_jax(), note)


def attach[T](results: T, note: Any) -> T:
    for listener in listeners if site.value else ():
        listener(note, site.value)
    observer = observing.value
    if observer is None or observer.capture is not None:
        return results
    observer.notes.append((note, site.value))
    leaves, tree = jax.tree.flatten(results)
    return jax.tree.unflatten(
        tree, _note_p.bind(*leaves, number=len(observer.notes) - 1, is_derivative=False)
    )


def numbers_in(module: Any) -> list[int]:
    """Returns the numbers of the notes that a lowered program's results depend on, in order.

    A note on tangents or cotangents counts once, and only if the note on the values is unused.
    """
    functions = {op.attributes["sym_name"].value: op for op in module.body if len(op.regions)}

    def backwards(parent: Any, live: set[Any]) -> Iterator[tuple[int, bool]]:
        blocks = [block for region in parent.regions for block in region]
        for op in reversed([op for block in blocks for op in block]):
            attributes = {
                name: op.attributes[name].value
                for name in ("callee", "call_target_name", "has_side_effect")
                if name in op.attributes
            }
            is_unused = len(op.results) > 0 and live.isdisjoint(op.results)
            if is_unused and not attributes.get("has_side_effect"):
                continue
            live.update(op.operands)
            yield from backwards(functions.get(attributes.get("callee"), op), live)
            if (target := attributes.get("call_target_name", "")).startswith(_TARGET):
                number = target.removeprefix(_TARGET)
                yield int(number.removesuffix(_DERIVATIVE)), number.endswith(_DERIVATIVE)

    found = list(backwards(functions["main"], set()))[::-1]
    numbers: list[int] = []
    for number, is_derivative in found:
        if not (is_derivative and (number in numbers or (number, False) in found)):
            numbers.append(number)
    return numbers


def _lower(
    ctx: mlir.LoweringRuleContext, *values: Any, number: int, is_derivative: bool
) -> Sequence[Any]:
    return jax.ffi.ffi_lowering(f"{_TARGET}{number}{_DERIVATIVE * is_derivative}")(ctx, *values)


def _attach_to_derivatives(derivatives: Sequence[Any], number: int) -> list[Any]:
    """Under `grad` the values may be unused, so their tangents and cotangents get the note too."""
    return [
        x if isinstance(x, ad.Zero) else _note_p.bind(x, number=number, is_derivative=True)[0]
        for x in derivatives
    ]


_note_p = Primitive("jaxscan_note")
_note_p.multiple_results = True
_note_p.def_abstract_eval(lambda *avals, **_: avals)
mlir.register_lowering(_note_p, _lower)
# A call that falls back while it is traced has a note that JAX then transforms.
ad.primitive_jvps[_note_p] = lambda xs, dxs, **params: (
    _note_p.bind(*xs, **params),
    _attach_to_derivatives(dxs, params["number"]),
)
ad.primitive_transposes[_note_p] = lambda cotangents, *_, **params: _attach_to_derivatives(
    cotangents, params["number"]
)
PLAIN_FORMS[_note_p.name] = lambda *xs, **_: xs  # A patched loop may hold another patched call.
batching.fancy_primitive_batchers[_note_p] = lambda _, xs, dims, **params: (
    _note_p.bind(*xs, **params),
    dims,
)
