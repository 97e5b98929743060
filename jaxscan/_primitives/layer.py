"""The engine of `jaxscan.nn`. It traces both forms of a layer, and leaves the choice to lowering.

JAX transforms a `cond` between the two. Its index is a primitive that lowers to a constant, and so
XLA keeps only one branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import no_effects

from jaxscan._layers.base import Arrays, Layer, scan_with_checkpoints
from jaxscan._primitives.base import Primitive
from jaxscan._primitives.guarded import call_guarded
from jaxscan._primitives.loop import scan_named
from jaxscan._runtime import notes
from jaxscan._runtime.backends import Backend, lookup_eager
from jaxscan._tuning.forms import CHUNKED, RECURRENT, Forms

_is_recurrent_p = Primitive("jaxscan_is_recurrent")


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(layer: Layer, returns_state: bool, arrays: Arrays) -> tuple[Array, Array | None]:
    def recurrent(arrays: Arrays, is_wanted: Any = None) -> tuple[Array, Array]:
        return layer.recurrent(scan_named(layer.name, is_wanted), arrays)

    chunked = functools.partial(_run_guarded_chunks, layer)
    arrays = jax.tree.map(jnp.asarray, arrays)  # `jax.disable_jit` leaves Python's numbers.
    shapes = {name: x.shape for name, x in arrays.items()}
    if not all(isinstance(n, int) for shape in shapes.values() for n in shape):
        outputs, final = chunked(arrays)  # The shapes are symbolic, so this is an export.
    elif shapes[layer.output_like][1] <= 1:
        outputs, final = recurrent(arrays)  # That takes no loop.
    else:
        types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
        functions: dict[Any, Callable[[Arrays], Any]] = {RECURRENT: recurrent, CHUNKED: chunked}
        forms = Forms(layer.name, types, functions, layer.suits_chunks(shapes))
        (is_recurrent,) = _is_recurrent_p.bind(forms=forms)
        chosen = functools.partial(recurrent, is_wanted=forms.is_recurrent)
        otherwise = functools.partial(chunked, is_unused=forms.is_recurrent)
        outputs, final = lax.cond(is_recurrent, chosen, otherwise, arrays)
    return outputs, final if returns_state else None


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_chunked(layer: Layer, returns_state: bool, arrays: Arrays) -> tuple[Array, Array | None]:
    """This is the engine of the reference."""
    outputs, final = _run_guarded_chunks(layer, jax.tree.map(jnp.asarray, arrays))
    return outputs, final if returns_state else None


def _run_guarded_chunks(
    layer: Layer, arrays: Arrays, is_unused: Callable[[Any], bool] = lambda _: False
) -> tuple[Array, Array]:
    """If a result or a derivative is not finite, it is computed again one step at a time."""
    step_by_step = functools.partial(layer.recurrent, scan_with_checkpoints)
    return call_guarded(layer.chunked, step_by_step, arrays, is_unused)


def _lowered(backend: Backend | str | None, *, forms: Forms) -> list[Array]:
    form = forms.choose(backend)
    if form.warns:
        notes.warn_of_fallback(form.cause)
    return notes.attach([jnp.asarray(form.cause is None)], form)


_is_recurrent_p.def_evaluation(
    abstract=lambda forms: ([ShapedArray((), bool)], no_effects),
    eager=lambda forms: _lowered(lookup_eager([]), forms=forms),
    lowered=_lowered,
    plain=lambda forms: [jnp.asarray(True)],
)
