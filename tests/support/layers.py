"""The layers of `jaxscan.nn` as plain loops in float64, and arguments for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import layer_data
from tests.support.loops import normal
from tests.support.tolerance import Expected, assert_close
from tests.support.transforms import like


def _loop(step, state, xs, segment_ids):
    """`step` takes the whole batch."""
    shape = xs[0].shape[:2]
    ids = jnp.zeros(shape, int) if segment_ids is None else segment_ids

    def one_step(carry, x):
        goes_on = (x[0] == carry[1]).reshape(-1, *[1] * (state.ndim - 1))
        following, y = step(jnp.where(goes_on, carry[0], 0), *x[1:])
        return (following, x[0]), y

    (state, _), ys = lax.scan(one_step, (state, ids[:, 0]), [x.swapaxes(0, 1) for x in (ids, *xs)])
    return ys.swapaxes(0, 1), state


def selective_scan(
    u,
    delta,
    A,
    B,
    C,
    D=0.0,
    z=None,
    delta_bias=0.0,
    delta_softplus=False,
    initial_state=0.0,
    segment_ids=None,
):
    def step(h, u, delta, b, c):
        h = jnp.exp(delta[..., None] * A) * h + (delta * u)[..., None] * b
        return h, (h * c).sum(-1)

    delta = jnp.logaddexp(delta + delta_bias, 0) if delta_softplus else delta + delta_bias
    B, C = (x[:, :, None] if x.ndim == 3 else x for x in (B, C))
    B, C = (jnp.repeat(x, len(A) // x.shape[2], 2) for x in (B, C))
    start = jnp.zeros((len(u), *A.shape)) + initial_state
    y, state = _loop(step, start, (u, delta, B, C), segment_ids)
    return (y + D * u) * (1 if z is None else z / (1 + jnp.exp(-z))), state


def gated_delta_rule(q, k, v, g=None, beta=None, scale=None, initial_state=0.0, segment_ids=None):
    def step(s, q, k, v, g, rate):
        s = jnp.exp(g).reshape(*s.shape[:2], -1, 1) * s
        if beta is not None:
            v = rate[..., None] * (v - jnp.einsum("bhkv,bhk->bhv", s, k))
        s = s + jnp.einsum("bhk,bhv->bhkv", k, v)
        return s, jnp.einsum("bhkv,bhk->bhv", s, q)

    (batch, _, heads, values), keys = v.shape, k.shape[-1]
    q, k = (jnp.repeat(x, heads // x.shape[2], 2) for x in (q, k))
    gates = [jnp.zeros(v.shape[:3]) if x is None else x for x in (g, beta)]
    start = jnp.zeros((batch, heads, keys, values)) + initial_state
    y, state = _loop(step, start, (q, k, v, *gates), segment_ids)
    return y * (keys**-0.5 if scale is None else scale), state


LOOPS = {
    "selective_scan": selective_scan,
    "linear_attention": gated_delta_rule,
    "gated_delta_rule": gated_delta_rule,
}


def segment_ids(batch, steps):
    """Some segments have one step, and some ids come again."""
    return np.cumsum(np.random.default_rng(0).random((batch, steps)) < 0.08, 1) % 3


def arguments(name, is_full, steps=75, batch=2):
    """Returns the arrays and the other arguments. With `is_full` they use every option."""
    options = {"segment_ids": segment_ids(batch, steps)} if is_full else {}
    if name == "selective_scan":
        arrays = layer_data.selective_scan(batch, steps, 36, 5, 2 if is_full else None)
        more = {
            "D": normal(36),
            "z": normal(batch, steps, 36),
            "delta_bias": normal(36, seed=1) - 2,
        }
        more["initial_state"] = normal(batch, 36, 5)
        options |= {"delta_softplus": is_full}
    else:
        heads = (2, 4 if is_full else 2)
        arrays = getattr(layer_data, name)(batch, steps, heads, (6, 18), is_full)
        more = {"initial_state": normal(batch, heads[1], 6, 18), "scale": np.float32(0.7)}
    return arrays | more if is_full else arrays, options


def _with_derivatives(function, mode, arrays, directions):
    if mode == "jvp":
        return jax.jvp(function, (arrays,), (directions[0],))
    results, pullback = jax.vjp(function, arrays)
    return results, pullback(directions[1]) if mode == "vjp" else None


def check(module, name, arrays, options, mode="vjp", tolerance=2e-5):
    """Compares the outputs, the state and their derivatives with those of the float64 loop."""

    def ours(arrays):
        return getattr(module, name)(**arrays, **options, output_final_state=True)

    directions = like(arrays, 1), like(jax.eval_shape(ours, arrays), 2)
    actual = jax.jit(functools.partial(_with_derivatives, ours, mode))(arrays, directions)
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        wide = jax.tree.map(lambda x: np.asarray(x).astype("f8"), (arrays, directions))
        loop = functools.partial(_with_derivatives, lambda x: LOOPS[name](**x, **options), mode)
        exact = jax.device_get(jax.jit(loop)(*wide))
    values = jax.tree.map(lambda x, y: x.astype(y.dtype), exact, actual)
    assert_close(actual, Expected.normwise(values), tolerance)
