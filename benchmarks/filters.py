"""The filters of `jaxscan.signal`, beside SciPy's and the fastest form in JAX alone."""

from __future__ import annotations

import functools
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import Array
from tqdm import tqdm

import jaxscan
from benchmarks import loops
from benchmarks.report import Table
from benchmarks.rows import Function
from benchmarks.timing import medians
from jaxscan.reference import signal as reference

_SAMPLES = 2**18
_GAINS = {1: 1, 16: 4}  # This is the target over SciPy, for each number of channels.
_SECTIONS = scipy.signal.butter(8, 0.2, output="sos")
_TAPS = scipy.signal.firwin(33, 0.2)


def _shifted_sums(b: Array, a: Array, x: Array) -> Array:
    """An FIR filter needs no loop. XLA runs this ten times faster than it does a convolution."""
    padded, length = jnp.pad(x, ((0, 0), (len(b) - 1, 0))), x.shape[1]
    terms = (tap * padded[:, k : k + length] for k, tap in enumerate(b[::-1] / a[0]))
    return functools.reduce(operator.add, terms)


# Each has the function's name, its fastest form in JAX alone, and the coefficients.
_FILTERS: dict[str, tuple[str, Function, tuple[np.ndarray, ...]]] = {
    "lfilter, order 4": ("lfilter", reference.lfilter, scipy.signal.butter(4, 0.2)),
    "lfilter, 33 taps of FIR": ("lfilter", _shifted_sums, (_TAPS, np.ones(1))),
    "sosfilt, order 8": ("sosfilt", reference.sosfilt, (_SECTIONS,)),
    "sosfiltfilt, order 8": ("sosfiltfilt", reference.sosfiltfilt, (_SECTIONS,)),
}


def speed(blocks: int) -> Table:
    table = Table(f"Filters along the last axis, of {_SAMPLES:,} samples")
    cases = list(itertools.product(_FILTERS, _GAINS, ("float32", "float64")))
    for label, channels, dtype in tqdm(cases, "filters", leave=False):
        name, stock, coefficients = _FILTERS[label]
        x = np.random.default_rng(0).normal(size=(channels, _SAMPLES))
        arrays = [array.astype(dtype) for array in (*coefficients, x)]
        with jax.enable_x64(dtype == "float64"):
            forms = {"jaxscan": getattr(jaxscan.signal, name), "stock": stock}
            sides = {
                side: loops.compiled(x, jax.device_put(arrays))[1] for side, x in forms.items()
            }
            sides["SciPy"] = functools.partial(getattr(scipy.signal, name), *arrays)
            for side in forms:
                loops.check(f"{label}: {side}", sides[side](), sides["SciPy"]())
            times = medians(sides, blocks)
        gain = times["SciPy"] / times["jaxscan"]
        cells = {"work": label, "channels": channels, "type": dtype}
        cells |= {f"{side} ms": x for side, x in times.items()}
        table.add(cells | {"gain over SciPy": gain}, {"gain": gain >= _GAINS[channels]})
    return table
