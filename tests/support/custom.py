"""Helpers for the tests of custom combines."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxscan
from benchmarks.combines import MODELS
from tests.support.transforms import assert_same_derivatives

affine = MODELS["complex diagonal"].combine
matrix = MODELS["matrix recurrence"].combine
CHECKED = [name for name in MODELS if name not in ("kalman", "recurrence with flags")]


def top_two(earlier, later):
    return jnp.sort(jnp.concatenate([earlier, later], -1))[..., 2:]


def printing(earlier, later):
    jax.debug.callback(lambda: None)
    return earlier + later


def elements(model, length, *sizes, seed=0):
    return MODELS[model].elements(np.random.default_rng(seed), length, *sizes)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def loop(fn, elems, reverse=False, axis=0, *, initial=None, resets=None):
    """Defines a scan as a loop, which compiles far sooner than `lax.associative_scan`."""
    tree_map = jax.tree.map
    steps = tree_map(lambda x: jnp.moveaxis(jnp.expand_dims(x, axis + 1), axis, 0), elems)
    length = len(jax.tree.leaves(steps)[0])
    starts = jnp.zeros(length, bool) if resets is None else jnp.moveaxis(resets, -1, 0)
    if initial is None:
        starts = starts.at[-1 if reverse else 0].set(True)
        state = tree_map(lambda x: x[0], steps)
    else:
        state = tree_map(lambda x: jnp.expand_dims(x, axis), initial)

    def step(state, given):
        start, element = given

        def restart(fresh, joined):
            return jnp.where(jnp.expand_dims(start, range(start.ndim, fresh.ndim)), fresh, joined)

        state = tree_map(restart, element, fn(state, element))
        return state, state

    _, out = lax.scan(step, state, (starts, steps), reverse=reverse)
    return tree_map(lambda x: jnp.moveaxis(x, 0, axis).squeeze(axis + 1), out)


def agree(program, *args, modes=("vjp",), peer=loop, tolerance=2e-5):
    """Compares `program(scan, *args)` between jaxscan's scan and a peer's."""
    ours, theirs = (functools.partial(program, scan) for scan in (jaxscan.associative_scan, peer))
    assert_same_derivatives(ours, theirs, *args, modes=modes, tolerance=tolerance)


def on_pairs(function, earlier, later):
    """Applies `function` to each pair along the first axis, as a scan of two steps."""
    elems = jax.tree.map(lambda x, y: jnp.stack([x, y], 1), earlier, later)
    out = jaxscan.associative_scan(jax.vmap(jax.vmap(function)), elems, axis=1)
    return jax.tree.map(lambda x: x[:, 1], out)


def erf(x):
    return np.vectorize(math.erf)(x.astype(float))


TRANSCENDENTAL = {
    **{
        name: (getattr(lax, name), getattr(np, name))
        for name in ("exp", "expm1", "log", "log1p", "cbrt")
    },
    **{
        name: (getattr(lax, name), getattr(np, name))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{
        name: (getattr(lax, f"a{name[3:]}"), getattr(np, name))
        for name in ("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh")
    },
    "exp2": (lax.exp2, np.exp2),
    "erf": (lax.erf, erf),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
}
TABLE = np.arange(35, dtype="f").reshape(5, 7) ** 2
