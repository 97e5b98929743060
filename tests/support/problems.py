"""Seeded scans, and the comparison of the kernels or the reference with the loop on them."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxscan
from tests.support import oracle, reference_cache
from tests.support.covering import pairwise
from tests.support.tolerance import Expected

EXTREMA = ("cummax", "cummin")
FUNCTIONS = ("cumsum", "cumprod", "cumlogsumexp", *EXTREMA, "linear_recurrence")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
EXACT = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


FLAGS = ("reverse", "exclusive", "initial", "resets")
ALL_FLAGS = dict.fromkeys((*FLAGS, "final"), True)


def flag_sets(names=FLAGS):
    return [
        dict(zip(names, values, strict=True))
        for values in itertools.product((False, True), repeat=len(names))
    ]


def covering_flags(names=FLAGS):
    """A few of `flag_sets`, in which each pair of flags has all four of its settings."""
    rows = pairwise(*[(False, True)] * len(names))
    return [dict(zip(names, values, strict=True)) for values in rows]


def dtypes_of(function):
    if function == "cumlogsumexp":
        return FLOATS
    return FLOATS + EXACT + (() if function in EXTREMA else COMPLEX)


@dataclasses.dataclass(frozen=True)
class Problem:
    function: str
    shape: tuple
    axis: int
    dtype: str = "float32"
    reverse: bool = False
    exclusive: bool = False
    initial: bool = False
    resets: bool = False
    final: bool = False
    indices: bool = False
    nan: str = "propagate"
    ties: str = "last"
    specials: bool = False  # Whether the inputs hold NaNs and infinities.
    thin: tuple = ()  # Axes along which `a`, `initial` and `resets` are broadcast.
    seed: int = 0

    def __str__(self):
        fields = [(f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)]
        parts = [
            name if value is True else value for name, value, usual in fields if value != usual
        ]
        return "-".join(map(str, parts)).replace(" ", "")

    @property
    def needs_x64(self):
        return self.dtype in ("float64", "complex128", "int64", "uint64")

    def precision(self):
        return jax.enable_x64(self.needs_x64)

    def _draw(self, random, shape, is_factor=False):
        dtype = jnp.dtype(self.dtype)
        if dtype == np.bool_:
            return random.random(shape) < (0.9 if is_factor else 0.2)
        if jnp.issubdtype(dtype, jnp.integer):
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
            return values | dtype.type(1) if is_factor else values  # Odd factors never reach 0.
        values = random.normal(size=shape)
        if is_factor:  # Factors are near 1 in magnitude, so early steps still matter at the end.
            values = np.exp(values / (4 * np.sqrt(self.shape[self.axis] + 1)))
        if self.function in EXTREMA:  # A rounded walk has many ties, and records all along.
            values = np.round(values * 2)
            if shape == self.shape:
                values = np.round(np.cumsum(values, self.axis) / 4)
        if self.dtype in COMPLEX:
            values = values * np.exp(2j * np.pi * random.random(shape))
        elif is_factor:
            values = values * random.choice([-1, 1], shape)
        if self.specials and self.dtype in FLOATS:
            odd = random.choice([np.nan, -np.nan, np.inf, -np.inf, -np.inf], shape)
            # An infinite gain is the one input for which regrouping changes the result.
            odd = np.nan if is_factor and self.function == "linear_recurrence" else odd
            values = np.where(random.random(shape) < 1 / (self.shape[self.axis] + 2), odd, values)
        return np.asarray(values).astype(dtype)

    def arguments(self):
        """The inputs, the options that are arrays, and the static options."""
        random = np.random.default_rng(self.seed)
        axis = self.axis % len(self.shape)
        thin = tuple(1 if d in self.thin else n for d, n in enumerate(self.shape))
        inputs = [self._draw(random, self.shape, self.function == "cumprod")]
        if self.function == "linear_recurrence":
            inputs.insert(0, self._draw(random, thin, is_factor=True))
        arrays = {}
        static = {
            "axis": self.axis,
            "reverse": self.reverse,
            "exclusive": self.exclusive,
            "return_final": self.final,
        }
        if self.initial:
            arrays["initial"] = self._draw(
                random, thin[:axis] + thin[axis + 1 :], self.function == "cumprod"
            )
        if self.resets:
            arrays["resets"] = random.random(thin) < 2 / (self.shape[axis] + 4)
        if self.function in EXTREMA:
            static |= {"nan": self.nan, "ties": self.ties, "return_indices": self.indices}
            if self.indices:
                arrays["index_offset"] = np.int32(1000)
            if self.indices and self.initial:
                index = random.integers(0, 1000, arrays["initial"].shape, np.int32)
                arrays["initial"] = (arrays["initial"], index)
        return inputs, arrays, static

    def run(self, module, **more):
        inputs, arrays, static = self.arguments()
        with self.precision():
            return jax.device_get(
                getattr(module, self.function)(*inputs, **arrays, **static, **more)
            )

    def loop(self, dtype, change=lambda x: x):
        inputs, arrays, static = self.arguments()
        if self.initial and "index_offset" not in arrays:
            arrays["initial"] = change(arrays["initial"])
        return oracle.loop(self.function, *map(change, inputs), dtype=dtype, **arrays, **static)

    def loop_of_magnitudes(self):
        """The sizes of the terms in each result, to which its rounding error is proportional."""
        return self.loop(np.float64, lambda x: np.abs(x.astype(oracle.wide(x.dtype))))


def as_function(problem, module):
    """A function of the problem's differentiable arguments, and those arguments."""
    inputs, arrays, static = problem.arguments()
    count = len(inputs)
    if problem.initial:
        inputs.append(arrays.pop("initial"))

    def function(*args):
        initial = args[count] if problem.initial else None
        return getattr(module, problem.function)(*args[:count], initial=initial, **arrays, **static)

    return function, inputs


@functools.cache
def result_dtypes(problem):
    """The type of each leaf of the results. The first is what `jnp` makes of the same input."""
    x = jax.ShapeDtypeStruct((1,), problem.dtype)
    function = {"cumsum": jnp.cumsum, "cumprod": jnp.cumprod}.get(problem.function, jnp.asarray)
    with problem.precision():
        out = final = jax.eval_shape(function, x).dtype
    if problem.function not in EXTREMA and problem.dtype in FLOATS[:2]:
        final = np.dtype("float32")
    index = [np.dtype("int32")] * (problem.indices and problem.function in EXTREMA)
    return [out, *index, final, *index] if problem.final else [out, *index]


@functools.lru_cache(maxsize=256)
def _expected(problem):
    """The loop's leaves, each with the error that rounding may account for."""
    dtype = result_dtypes(problem)[0]
    leaves = jax.tree.leaves(problem.loop(dtype))
    if problem.function in EXTREMA or not jnp.issubdtype(dtype, jnp.inexact):
        return [(leaf, 0) for leaf in leaves]
    # Each factor may add a rounding. Blocked sums add far fewer than one for each term.
    length = problem.shape[problem.axis]
    roundings = 8 + (
        2 * np.sqrt(length) if problem.function in ("cumprod", "linear_recurrence") else 0
    )
    if problem.function == "cumlogsumexp":
        scales = [np.abs(leaf) + 1 for leaf in leaves]
    else:
        scales = jax.tree.leaves(problem.loop_of_magnitudes())
    eps = min(jnp.finfo(dtype).eps.astype(float), np.finfo(np.float32).eps)
    if eps < 1e-10:  # The loop is no more precise than the scan, and rounds at every step.
        roundings += 2 * np.sqrt(length)
    return [(leaf, roundings * eps * scale) for leaf, scale in zip(leaves, scales, strict=True)]


def assert_within(actual, expected, allowed):
    assert actual.shape == expected.shape
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        np.testing.assert_array_equal(actual, expected)
        return
    info, actual = jnp.finfo(actual.dtype), actual.astype(expected.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    if info.bits == 16 and np.any(allowed):  # The result is rounded once more as it is stored.
        allowed = allowed + float(info.eps) / 2 * (np.abs(expected) + float(info.tiny))
    error = np.abs(actual[finite] - expected[finite])
    np.testing.assert_array_less(
        error, np.nextafter(np.broadcast_to(allowed, finite.shape)[finite], np.inf)
    )


def _check_results(problem, results):
    leaves = jax.tree.leaves(results)
    try:
        assert [leaf.dtype for leaf in leaves] == result_dtypes(problem)
        for actual, (expected, allowed) in zip(leaves, _expected(problem), strict=True):
            assert_within(actual, expected, allowed)
    except AssertionError as error:
        error.add_note(f"The problem is {problem}.")
        raise


def check_against_loop(problem, module=jaxscan):
    """Makes one eager call."""
    results = problem.run(module)
    _check_results(problem, results)
    return results


@functools.lru_cache(maxsize=8)
def _program(problems, module):
    """One program serves every instruction set, so it is compiled only once."""
    arguments = [problem.arguments() for problem in problems]

    @jax.jit
    def run(operands):
        return [
            getattr(module, problem.function)(*inputs, **arrays, **static)
            for problem, (inputs, arrays), (*_, static) in zip(
                problems, operands, arguments, strict=True
            )
        ]

    return functools.partial(run, [given[:2] for given in arguments])


def check_all(problems, module=jaxscan):
    """Checks many problems at once, since a program costs far more to compile than a call in it."""
    problems = list(problems)
    assert problems
    for needs_x64 in (False, True):
        if group := tuple(problem for problem in problems if problem.needs_x64 == needs_x64):
            with jax.enable_x64(needs_x64), reference_cache.storing_if(module is not jaxscan):
                results = jax.device_get(_program(group, module)())
            for problem, result in zip(group, results, strict=True):
                _check_results(problem, result)


@functools.cache
def by_loop(problem):
    """The loop's results in the types of the scan's, each element with its scale."""
    values = problem.loop(result_dtypes(problem)[0])
    leaves, tree = jax.tree.flatten(values)
    typed = tree.unflatten(map(np.ndarray.astype, leaves, result_dtypes(problem)))
    if problem.function == "cumlogsumexp":
        return Expected(typed, jax.tree.map(lambda x: np.abs(x) + 1, values))
    is_exact = problem.function in EXTREMA or problem.dtype in EXACT
    return Expected(typed, values if is_exact else problem.loop_of_magnitudes())


def sums_of(x, axis):
    """What `cumsum` should make of an array of floats."""
    x = np.asarray(x)
    return Expected(x.cumsum(axis, float).astype(x.dtype), abs(x).cumsum(axis, float))
