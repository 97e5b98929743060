"""Digital filters in the transposed direct form II, which is SciPy's.

A filter's state has the shape of its input, but for its delays in place of the samples.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxscan._layers.base import Scan
from jaxscan._sharding import explicit

Line = Callable[[Array, Array], tuple[Array, Array]]  # From a state and a signal to the next ones.

_LANES = 16  # Fewer channels than this would leave some of a vector's lanes idle.
_MIN_BLOCK = 512


def _along(axis: int, rank: int, line: Line, extra: int) -> Line:
    """Maps a function of a state and a signal over the other axes, so that none is moved.

    The state has `extra` axes before those of the signal.
    """
    for d in reversed([d for d in range(rank) if d != axis]):
        place = int(d > axis)
        line = explicit.vmap(line, (place + extra, place), (place + extra, place))
    return line


def _typed_like(start: Array, *arrays: Array) -> Array:
    """A carry must have its final type from the start, its sharding too."""
    return start + jnp.zeros_like(sum(x.sum() for x in arrays), start.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def lfilter(
    scan: Scan, axis: int, dtype: jnp.dtype, b: Array, a: Array, x: Array, zi: Array
) -> tuple[Array, Array]:
    """Returns the final state, which has the type of `zi`, and the output, which has `dtype`."""
    order, is_recursive = zi.shape[axis], len(a) > 1
    b, a = (jnp.pad(c, (0, order + 1 - len(c))) / a[0] for c in (b, a))
    length, block = x.shape[axis], max(_MIN_BLOCK, 8 * order)
    is_split = not is_recursive and x.size < _LANES * length and length >= _LANES * block
    output = zi.dtype if is_split else dtype  # A block's output is not yet the whole sum.

    def step(delays: Array, sample: Array) -> tuple[Array, Array]:
        y = b[0] * sample + delays[0]
        delays = jnp.append(delays[1:], jnp.zeros_like(delays[:1])) + b[1:] * sample
        return delays - a[1:] * y if is_recursive else delays, y.astype(output)

    def line(z: Array, x: Array) -> tuple[Array, Array]:
        return scan(step, _typed_like(z, a, b, x), x)

    if order == 0:
        return zi, (b[0] * x).astype(dtype)
    each = functools.partial(_in_blocks, line, block) if is_split else line
    final, y = _along(axis, x.ndim, each, 0)(zi, x)
    return final, y.astype(dtype)


def _in_blocks(line: Line, block: int, z: Array, x: Array) -> tuple[Array, Array]:
    """Filters blocks of one channel side by side, for a filter with no feedback.

    Such a filter forgets all but the last few samples. So each block starts from rest, that many
    samples early. What the first state adds to the first outputs is the state itself.
    """
    order, count, rest = len(z), -(-len(x) // block), jnp.zeros_like(z)
    blocks = jnp.pad(x, (0, count * block - len(x))).reshape(count, block)
    earlier = jnp.pad(blocks[:-1, -order:], ((1, 0), (0, 0)))
    y = explicit.vmap(lambda x: line(rest, x)[1], (0,), 0)(jnp.concatenate([earlier, blocks], 1))
    y = y[:, order:].ravel()[: len(x)] + jnp.pad(z, (0, len(x) - order))
    return line(rest, x[-order:])[0], y


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def sosfilt(
    scan: Scan, axis: int, dtype: jnp.dtype, reverse: bool, sos: Array, x: Array, zi: Array
) -> tuple[Array, Array]:
    """Is like `lfilter`, for a cascade of second-order sections."""
    sos = sos / sos[:, 3:4]

    def step(delays: Array, sample: Array) -> tuple[Array, Array]:
        following = []
        for section, pair in zip(jnp.unstack(sos), jnp.unstack(delays), strict=True):
            (b0, b1, b2, _, a1, a2), (first, second) = jnp.unstack(section), jnp.unstack(pair)
            y = b0 * sample + first
            following.append(jnp.stack([b1 * sample + second - a1 * y, b2 * sample - a2 * y]))
            sample = y
        return jnp.stack(following), sample.astype(dtype)

    def line(z: Array, x: Array) -> tuple[Array, Array]:
        return scan(step, _typed_like(z, sos, x), x, reverse=reverse)

    return _along(axis, x.ndim, line, 1)(zi, x)


def at_one(polynomials: Any) -> Any:
    """Sums the rows in one order, so that NumPy and XLA agree on which have a root at z = 1."""
    return polynomials[:, 0] + polynomials[:, 1] + polynomials[:, 2]


def _steady_state(sos: Array) -> Array:
    """Returns the state, as [section, delay], that an input of ones leaves unchanged."""
    b, a = jnp.split(sos / sos[:, 3:4], 2, 1)
    gains = at_one(b) / at_one(a)
    inputs = jnp.append(1, jnp.cumprod(gains[:-1]))
    return inputs[:, None] * jnp.stack([gains - b[:, 0], b[:, 2] - a[:, 2] * gains], 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def sosfiltfilt(
    scan: Scan,
    axis: int,
    dtype: jnp.dtype,
    padtype: str | None,
    room: int,
    edge: Array,
    sos: Array,
    x: Array,
) -> Array:
    """Extends each end by `edge` samples, which may depend on the values of `sos`.

    So there is `room` for the most that it can be. The samples beyond the edge repeat the last one
    before them, and each pass starts in the state which that leaves unchanged.
    """
    x = x.astype(sos.dtype)
    others = [d for d in range(x.ndim) if d != axis]
    steady = jnp.expand_dims(_steady_state(sos), [d + 1 for d in others])
    take = functools.partial(lax.slice_in_dim, axis=axis)

    def held(samples: Array) -> Array:
        """`samples` go outwards from the end of the signal, which is the first of them."""
        places = jnp.expand_dims(jnp.arange(room + 1), others)
        return jnp.where(places > edge, lax.dynamic_index_in_dim(samples, edge, axis), samples)

    def extension(inwards: Array) -> Array:
        end = take(inwards, 0, 1)
        forms = {"even": inwards, "odd": 2 * end - inwards}
        return held(forms.get(padtype or "", jnp.broadcast_to(end, inwards.shape)))

    def run(signal: Array, state: Array, reverse: bool = False) -> tuple[Array, Array]:
        return sosfilt(scan, axis, sos.dtype, reverse, sos, signal, state)

    def state_after(outwards: Array) -> Array:
        """Filters an extension inwards. Joining it to the signal instead would copy the signal."""
        start = steady * take(outwards, -1, None)[None]
        return run(take(outwards, 1, None), start, True)[0]

    state, y = run(x, state_after(extension(take(x, 0, room + 1))))
    _, beyond = run(take(extension(jnp.flip(take(x, -room - 1, None), axis)), 1, None), state)
    state = state_after(held(jnp.concatenate([take(y, -1, None), beyond], axis)))
    return run(y, state, True)[1].astype(dtype)
