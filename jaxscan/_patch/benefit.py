"""Estimates whether a kernel beats XLA, from the program alone.

The limits err on the side of XLA. They come from `python -m benchmarks --parts patch-limits`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxscan._compiler.loop.choice import compile_loop, count_products
from jaxscan._compiler.loop.plan import TUNINGS
from jaxscan._compiler.rules import RULES
from jaxscan._compiler.rules.base import Category
from jaxscan._compiler.rules.evaluation import count_operations
from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._compiler.tensor.import_jaxpr import flatten
from jaxscan._compiler.tensor.ir import Equation, Variable
from jaxscan._compiler.tensor.step import Loop
from jaxscan._primitives.loop.entry import Replacement, TracedScan
from jaxscan._primitives.loop.selection import select

_MAX_PRODUCTS = 2**18  # With more multiplications in a step, XLA can use its matrix kernels well.
_MAX_FACTOR = 2**14  # A larger matrix and its cotangent do not stay in a core's cache.
_MIN_INTENSITY = 8  # A step must do this many operations for each element that it reads or writes.
_MAX_EQUATIONS = 800  # The gradient of a longer step might have no kernel.
_MIN_ARRAY = 512  # XLA compiles a loop over smaller arrays into one function, as jaxscan does.
_MAX_INDEXED = 256  # A kernel may copy the whole of an array that a step indexes, and XLA does not.
_EXTREMA = ("max", "min", "reduce_max", "reduce_min", "cummax", "cummin")
# XLA takes at least these nanoseconds for an element, and for a call of LAPACK.
_ELEMENT_TIME, _FACTORISATION_TIME = 0.1, 300
# A kernel takes a second or two to compile. A jitted function is taken to run thousands of times.
_MIN_JITTED_TIME, _MIN_EAGER_TIME = 1e5, 2e7


class Declined(Exception):
    """The call is better left to JAX. The message completes "because"."""


def replacement_of(traced: TracedScan) -> Replacement:
    """Raises Declined or Unsupported. It rules out large models first, which is quick."""
    if traced.eqn is None:
        raise Declined("it is evaluated as the program is traced.")
    body = traced.eqn.params["jaxpr"]
    _check_products(count_products(body))
    if (count := count_operations(body)) > _MAX_EQUATIONS:
        raise Declined(f"a step of {count:,} operations would take too long to compile.")
    replacement = traced.replacement(None)
    if replacement is None:
        raise Declined("it has no work, or shapes that are not known.")
    return replacement


def of_loop(loop: Loop, platform: str, copies: int, is_transposed: bool, is_jitted: bool) -> str:
    """Says why a kernel beats `lax.scan`. Raises Declined or Unsupported.

    `vmap` has made some `copies` of the loop. If it has put their axis before that of the steps,
    XLA must first transpose the xs.
    """
    loop = select(loop, loop.results).loop
    eqns = _work(loop, copies)
    if any(x.primitive == "select_n" and x.calls[-1].primitive.name == "cond" for x in eqns):
        raise Declined("a kernel would compute every branch of its `cond`.")
    if platform == "cpu":  # On a GPU, XLA launches kernels at every step, however small.
        has_factorisation = any(RULES[x.primitive].category is Category.FACTORISATION for x in eqns)
        largest = copies * max((_size(x.output) for x in eqns), default=0)
        if largest < _MIN_ARRAY and not has_factorisation:
            raise Declined("XLA compiles a loop over such small arrays well.")
        step = loop.step
        streams = [*step.split(step.jaxpr.in_avals)[2], *step.jaxpr.out_avals[step.carries :]]
        work = sum(
            _elements(x) * min(RULES[x.primitive].operation_cost, _MIN_INTENSITY) for x in eqns
        )
        is_light = work < _MIN_INTENSITY * sum(x.size for x in streams)
        if is_light and not (is_transposed or has_factorisation):
            raise Declined("XLA runs so light a step at the speed of memory.")
        _check_time(loop, eqns, copies, is_jitted)
    compile_loop(loop.step, loop, TUNINGS[platform], False)  # It finds where XLA is faster.
    return f"its {loop.length:,} steps of {len(eqns):,} operations become one kernel"


def of_combine(loop: Loop, copies: int, is_jitted: bool) -> str:
    """Is like `of_loop`, for `lax.associative_scan`. The loop has the combine as its step."""
    eqns = _work(loop, copies)
    if any(x.primitive in _EXTREMA and is_inexact(x.output) for x in eqns):
        raise Declined("the derivative of its maximum or minimum depends on how steps are grouped.")
    _check_time(loop, eqns, 2 * copies, is_jitted)
    return f"one kernel takes the place of a tree of {loop.length.bit_length() * 2 - 2} levels"


def _check_products(terms: int) -> None:
    if terms > _MAX_PRODUCTS:
        raise Declined(f"XLA may run its matrix products faster, with {terms:,} terms a step.")


def _size(x: Variable) -> int:
    return math.prod(x.shape)


def _elements(eqn: Equation) -> int:
    return max(map(_size, eqn.inputs + eqn.outputs))


def _work(loop: Loop, copies: int) -> list[Equation]:
    """Lists the step's equations that compute something. Raises Declined."""
    jaxpr = loop.step.jaxpr
    _check_products(copies * count_products(jaxpr))
    eqns, _ = flatten(jaxpr, [Variable.like(x) for x in jaxpr.in_avals])
    factors = [y for x in eqns if x.primitive == "dot_general" for y in x.inputs]
    if (size := max(map(_size, factors), default=0)) > _MAX_FACTOR:
        raise Declined(f"XLA may run a product with a matrix of {size:,} elements faster.")
    for eqn in (x for x in eqns if RULES[x.primitive].category is Category.INDEXING):
        whole, *others = eqn.inputs
        part = max(map(_size, others if _size(eqn.output) == _size(whole) else eqn.outputs))
        if _size(whole) > max(_MAX_INDEXED, 8 * part):
            raise Declined("its step indexes a large array, which XLA does in place.")
    return [x for x in eqns if not RULES[x.primitive].only_moves_values]


def _check_time(loop: Loop, eqns: Sequence[Equation], copies: int, is_jitted: bool) -> None:
    elements = sum(map(_elements, eqns))
    factorisations = sum(
        math.prod(x.inputs[0].shape[:-2])
        for x in eqns
        if RULES[x.primitive].category is Category.FACTORISATION
    )
    time = loop.length * copies * (elements * _ELEMENT_TIME + factorisations * _FACTORISATION_TIME)
    if time < (_MIN_JITTED_TIME if is_jitted else _MIN_EAGER_TIME):
        where = "" if is_jitted else ", outside `jit`"
        raise Declined(f"it is too short to repay the time to compile a kernel{where}.")
