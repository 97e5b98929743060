"""What the sequence layers share. Their arrays have the batch first, and then the steps."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxscan._jax_compat import lax_scan
from jaxscan._sharding import explicit

Scan = Callable[..., Any]  # This is `lax.scan`, or a function that takes its place.
Arrays = Mapping[str, Array]
# This maps a sequence's state, and its inputs at a step or for a chunk, to a state and an output.
Update = Callable[[Array, Arrays], tuple[Array, Array]]

_CHECKPOINT_INTERVALS = (8, 8)  # The lengths of the nested loops in `scan_with_checkpoints`.


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its two forms map its arrays, by name, to the outputs and the final state."""

    name: str
    output_like: str  # The output has the shape and type of this array.
    recurrent: Callable[[Scan, Arrays], tuple[Array, Array]]
    # Its results are right if they are all finite. A NaN or an infinity may cross segments.
    chunked: Callable[[Arrays], tuple[Array, Array]]
    # From the arrays' shapes, this estimates whether the chunked form is faster on a GPU.
    suits_chunks: Callable[[Mapping[str, tuple[int, ...]]], bool] = lambda _: False


def state_type(arrays: Arrays) -> Any:
    floats = (x for x in arrays.values() if jnp.issubdtype(x.dtype, jnp.floating))
    return jnp.result_type(jnp.float32, *floats)


def sequences(arrays: Arrays, names: str) -> dict[str, Array]:
    """Returns those of the named arrays that are given, and "resets" if there are segments."""
    found = {name: arrays[name] for name in names.split() if name in arrays}
    if (ids := arrays.get("segment_ids")) is not None:
        found["resets"] = ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], 1)
    return found


def run(scan: Scan, update: Update, initial: Array | None, xs: Arrays) -> tuple[Array, Array]:
    """Scans each sequence of the batch, and returns the outputs and the final states.

    The first state is zeros by default, which `update` must take as a scalar.
    """

    def one_sequence(initial: Array | None, xs: Arrays) -> tuple[Array, Array]:
        length = next(iter(xs.values())).shape[0]
        # Unless this is the only step, just the type of its result is used. A sum has a step's
        # shape even where there are no steps.
        first = {
            name: x[0] if length == 1 else jnp.zeros_like(x[:0].sum(0, x.dtype))
            for name, x in xs.items()
        }
        state, output = update(jnp.zeros(()) if initial is None else initial, first)
        if length == 1:  # Decoding takes one step at a time, and needs no loop.
            return output[None], state
        # A carry must have its final type from the start, its sharding too.
        start = jnp.zeros_like(state) if initial is None else jnp.zeros_like(state) + initial
        return scan(update, start, xs)[::-1]

    return explicit.vmap(one_sequence, (None if initial is None else 0, 0), 0)(initial, xs)


def run_in_chunks(
    update: Update, size: int, initial: Array | None, xs: Arrays
) -> tuple[Array, Array]:
    """Is like `run`, and keeps one state for each chunk. A step of zeros must change no state."""
    length = next(iter(xs.values())).shape[1]
    size = max(min(size, length), 1) if isinstance(length, int) else size
    count = -(-length // size)

    def chunks(x: Array) -> Array:
        padding = [(0, count * size - length if d == 1 else 0) for d in range(x.ndim)]
        return jnp.pad(x, padding).reshape(x.shape[0], count, size, *x.shape[2:])

    outputs, final = run(lax_scan, jax.checkpoint(update), initial, jax.tree.map(chunks, xs))
    return lax.collapse(outputs, 1, 3)[:, :length], final


def scan_with_checkpoints(update: Update, initial: Array, xs: Arrays) -> tuple[Array, Array]:
    """Is `lax.scan`, but its gradient stores no more states than that of the chunked form."""
    length, size = next(iter(xs.values())).shape[0], math.prod(_CHECKPOINT_INTERVALS)
    count = -(-length // size)

    def split_steps(x: Array) -> Array:
        padded = jnp.pad(x, [(0, count * size - length), *[(0, 0)] * (x.ndim - 1)])
        return padded.reshape(count, *_CHECKPOINT_INTERVALS, *x.shape[1:])

    def update_unless_padding(state: Array, x: tuple[Array, Arrays]) -> tuple[Array, Array]:
        is_real, inputs = x
        following, output = update(jnp.where(is_real, state, 0), inputs)
        return jnp.where(is_real, following, state), output

    loop: Callable[..., Any] = update_unless_padding
    for _ in range(len(_CHECKPOINT_INTERVALS) + 1):
        loop = functools.partial(lax_scan, jax.checkpoint(loop, prevent_cse=False))
    final, outputs = loop(initial, jax.tree.map(split_steps, (jnp.ones(length, bool), xs)))
    return final, lax.collapse(outputs, 0, len(_CHECKPOINT_INTERVALS) + 1)[:length]


def restarted(state: Array, x: Arrays) -> Array:
    return jnp.where(x["resets"], 0, state) if "resets" in x else state


def split(x: Array, axis: int, groups: int) -> Array:
    """Splits an axis into one for the groups, and one for the members of a group."""
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
