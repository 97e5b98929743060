"""What a scan means: a plain NumPy loop, in float64 or in the result's own integer type."""

import jax.numpy as jnp
import numpy as np


def wide(dtype):
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64
    return dtype


def _identity(function, dtype):
    if function in ("cummax", "cummin"):
        if jnp.issubdtype(dtype, jnp.integer):
            return np.iinfo(dtype).max if function == "cummin" else np.iinfo(dtype).min
        if dtype == np.bool_:
            return function == "cummin"
    return {"cumprod": 1, "cumlogsumexp": -np.inf, "cummax": -np.inf, "cummin": np.inf}.get(
        function, 0
    )


def _takes_over(function, nan, ties, state, x):
    better = x < state if function == "cummin" else x > state
    x_nan, state_nan = x != x, state != state
    better |= (x_nan & ~state_nan) if nan == "propagate" else (state_nan & ~x_nan)
    return better | ((ties == "last") & ((x == state) | (x_nan & state_nan)))


@np.errstate(all="ignore")
def loop(
    function,
    *inputs,
    axis,
    dtype,
    reverse=False,
    exclusive=False,
    initial=None,
    resets=None,
    return_final=False,
    nan="propagate",
    ties="last",
    return_indices=False,
    index_offset=0,
):
    dtype = wide(dtype)
    inputs = np.broadcast_arrays(*(np.asarray(x).astype(dtype) for x in inputs))
    shape = inputs[0].shape
    resets = np.zeros(shape, bool) if resets is None else np.asarray(resets)
    if resets.ndim != len(shape):
        resets = np.expand_dims(resets, [d for d in range(len(shape)) if d != axis % len(shape)])
    *inputs, resets = (np.moveaxis(np.broadcast_to(x, shape), axis, 0) for x in (*inputs, resets))
    x, line = inputs[-1], resets.shape[1:]

    identity = np.full(line, _identity(function, dtype), dtype)
    initial, index = initial if isinstance(initial, tuple) else (initial, -1)
    state = (
        identity if initial is None else np.broadcast_to(np.asarray(initial).astype(dtype), line)
    )
    index = np.broadcast_to(np.asarray(index, np.int64), line)
    states, indices = np.empty(x.shape, dtype), np.empty(x.shape, np.int64)
    order = slice(None, None, -1 if reverse else 1)
    starts = resets.copy()
    starts[order][:1] |= initial is None
    has_start = starts.any(tuple(range(1, starts.ndim)))
    combine = {"cumsum": np.add, "cumprod": np.multiply, "cumlogsumexp": np.logaddexp}.get(function)
    first_state, first_index = state, index
    for t in range(len(x))[order]:
        if function in ("cummax", "cummin"):
            taken = starts[t] | _takes_over(function, nan, ties, state, x[t])
            state, index = np.where(taken, x[t], state), np.where(taken, t + index_offset, index)
            indices[t] = index
        else:
            state = combine(state, x[t]) if combine else inputs[0][t] * state + x[t]
            if has_start[t]:
                state = np.where(starts[t], x[t], state)
        states[t] = state

    def before_each_step(after, first, at_starts):
        shifted = np.concatenate([first[None], after[order]])[:-1][order]
        return np.where(starts, at_starts, shifted)

    out, state = states, np.asarray(state)
    if exclusive:
        out = before_each_step(states, first_state, identity)
        indices = before_each_step(indices, first_index, -1)

    out, final = np.moveaxis(out, 0, axis), state
    if return_indices:
        out, final = (out, np.moveaxis(indices, 0, axis)), (final, index)
    return (out, final) if return_final else out
