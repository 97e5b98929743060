"""Seeded reductions, and their comparison with NumPy in float64."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxscan
from tests.support import oracle, problems, reference_cache

EXTREMA = ("min", "max", "absmax")
OPS = ("sum", "prod", *EXTREMA, "mean", "norm1", "norm2", "logsumexp")


def dtypes_of(op):
    real = op in ("min", "max", "logsumexp")
    return problems.FLOATS + problems.EXACT + (() if real else problems.COMPLEX)


def draw(op, shape, dtype="float32", specials=0.0):
    """`specials` is the share of NaNs and infinities."""
    random, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    if dtype == np.bool_:
        return random.random(shape) < (0.95 if op in ("prod", "min") else 0.1)
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        if op in EXTREMA:  # These have many ties, also at the ends of the range.
            return random.choice(np.array([info.min, info.max, 0, 1, 2, 3, 4, 5], dtype), shape)
        bound = info.max if op in ("sum", "prod") else 20
        return random.integers(max(info.min, -bound), bound, shape, dtype) | dtype.type(1)
    x = random.normal(size=shape)
    if op == "prod":
        x = np.exp(x / np.sqrt(x.size + 1)) * random.choice([-1, 1], shape)
    elif op in EXTREMA:
        x = np.round(x)
    if dtype.kind == "c":
        x = x * random.choice([1, 1j, -1j] if op == "absmax" else np.exp(1j * np.arange(7)), shape)
    odd = random.choice([np.nan, -np.nan] + [np.inf, -np.inf] * (dtype.kind != "c"), shape)
    return np.where(random.random(shape) < specials, odd, x).astype(dtype)


def result_dtype(op, x):
    """What `jnp` makes of the same input."""
    return _result_dtype(op, x.dtype, jax.config.jax_enable_x64)


@functools.cache
def _result_dtype(op, dtype, _x64):
    function = {
        "absmax": lambda x: jnp.abs(x).max(),
        "norm1": lambda x: jnp.linalg.norm(x, 1),
        "norm2": jnp.linalg.norm,
        "logsumexp": jax.nn.logsumexp,
    }.get(op) or getattr(jnp, op)
    return jax.eval_shape(function, jax.ShapeDtypeStruct((2,), dtype)).dtype


def _extremum(lines, op, ignore, ties):
    keys = np.abs(lines) if op == "absmax" else lines
    values = keys
    if keys.dtype.kind in "iub":  # Python's integers neither wrap nor round.
        keys = np.abs(lines.astype(object)) if op == "absmax" else lines.astype(object)
        is_nan = np.zeros(keys.shape, bool)
    else:
        is_nan = np.isnan(keys)
    keys = np.where(is_nan, -np.inf, -keys if op == "min" else keys)
    equals = (keys == keys.max(-1, keepdims=True)) & ~is_nan
    equals = np.where((np.all if ignore else np.any)(is_nan, -1, keepdims=True), is_nan, equals)
    index = (
        equals.argmax(-1) if ties == "first" else keys.shape[-1] - 1 - equals[..., ::-1].argmax(-1)
    )
    return np.take_along_axis(values, index[..., None], -1)[..., 0], index


def _arithmetic(lines, op, ignore):
    if ignore and op != "mean" and lines.dtype.kind in "fc":
        lines = np.where(np.isnan(lines), {"prod": 1, "logsumexp": -np.inf}.get(op, 0), lines)
    return {
        "sum": lambda: lines.sum(-1, lines.dtype),
        "prod": lambda: lines.prod(-1, lines.dtype),
        "mean": lambda: (np.nanmean if ignore else np.mean)(lines, -1),
        "norm1": lambda: np.abs(lines).sum(-1),
        "norm2": lambda: np.sqrt((np.abs(lines) ** 2).sum(-1)),
        "logsumexp": lambda: np.logaddexp.reduce(lines, -1),
    }[op]()


def expected(x, op, axes, nan, ties):
    """Each result, with the error that rounding may account for."""
    dtype, kept = result_dtype(op, x), [d for d in range(x.ndim) if d not in axes]
    steps = math.prod(x.shape[d] for d in axes)
    lines = x.transpose(*kept, *sorted(axes)).reshape(*(x.shape[d] for d in kept), steps)
    exact = not jnp.issubdtype(dtype, jnp.inexact)
    lines = lines.astype(dtype if exact else complex if x.dtype.kind == "c" else float)
    with warnings.catch_warnings(action="ignore"):
        if op in EXTREMA:
            return [(np.asarray(leaf), 0) for leaf in _extremum(lines, op, nan == "ignore", ties)]
        value = np.asarray(_arithmetic(lines, op, nan == "ignore"))
        if exact:
            return [(value, 0)]
        scale = np.abs(value) + 1 if op == "logsumexp" else _arithmetic(np.abs(lines), op, True)
    eps = min(float(jnp.finfo(dtype).eps), 2.0**-23)
    # Each factor may add a rounding, and so may each step of NumPy's own float64 loop.
    roundings = 8 + 2 * np.sqrt(steps) * (op == "prod" or eps < 1e-10)
    return [(value.astype(oracle.wide(dtype)), roundings * eps * scale)]


@functools.partial(jax.jit, static_argnums=range(1, 7))
def _reduce_all(x, module, op, variants, nan, ties, schedule):
    """One program serves every instruction set, so it is compiled only once."""
    options = {"nan": nan, "ties": ties, "schedule": schedule}
    return [module.reduce(x, op, axes, return_indices=flag, **options) for axes, flag in variants]


def check(x, op, all_axes, *, nan="propagate", ties="first", module=jaxscan, schedule=None):
    """Reduces `x` over each set of axes, in one program."""
    variants = tuple((axes, indices) for axes in all_axes for indices in {False, op in EXTREMA})
    with reference_cache.storing_if(module is not jaxscan):
        results = jax.device_get(_reduce_all(x, module, op, variants, nan, ties, schedule))
    for (axes, _), result in zip(variants, results, strict=True):
        leaves = jax.tree.leaves(result)
        assert leaves[0].dtype == result_dtype(op, x)
        for actual, (value, allowed) in zip(leaves, expected(x, op, axes, nan, ties), strict=False):
            problems.assert_within(actual, value, allowed)
    return results
