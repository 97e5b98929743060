"""Values of `reduce`, over operations, axes, types and sizes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxscan
from jaxscan import reduce
from tests.support.covering import pairwise, sweep
from tests.support.programs import kernels, temporary_bytes
from tests.support.reductions import EXTREMA, OPS, check, draw, dtypes_of

SUBSETS = [axes for n in range(5) for axes in itertools.combinations(range(4), n)]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def check_subsets(op, nan, module, stride):
    """Takes every `stride`-th subset on each shape, from a start that varies with all three."""
    ties = "first" if nan == "propagate" else "last"
    shapes = ((3, 5, 7, 9), 0), ((5, 1, 3, 4), 0.3), ((2, 0, 3, 1), 0)
    for start, (shape, specials) in enumerate(shapes, OPS.index(op) + 4 * (nan == "ignore")):
        chosen = SUBSETS[start % stride :: stride]
        possible = [axes for axes in chosen if op not in EXTREMA or all(shape[d] for d in axes)]
        check(draw(op, shape, specials=specials), op, possible, nan=nan, ties=ties, module=module)


@pytest.mark.parametrize("stride", sweep([3, 1], default=[3]))
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("nan", ["propagate", "ignore"])
def test_every_subset_of_axes(backend, op, nan, stride):
    check_subsets(op, nan, jaxscan, stride)


@pytest.mark.parametrize("stride", sweep([6, 1], default=[6]))
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("nan", ["propagate", "ignore"])
def test_reference_on_every_subset_of_axes(op, nan, stride):
    check_subsets(op, nan, jaxscan.reference, stride)


def check_types(op, module, dtypes, all_axes):
    for dtype in dtypes:
        with jax.enable_x64(dtype in ("float64", "complex128", "int64", "uint64")):
            x = draw(op, (5, 3, 19), dtype, specials=0.02)
            check(x, op, all_axes, nan="ignore", module=module)


@pytest.mark.parametrize("op", OPS)
def test_types(backend, op):
    check_types(op, jaxscan, dtypes_of(op), [(0, 2), (1,)])


@pytest.mark.parametrize("op", OPS)
def test_reference_types(op):
    kinds = ("bool", "int8", "uint64", "bfloat16", "float64", "complex64")
    check_types(op, jaxscan.reference, [t for t in dtypes_of(op) if t in kinds], [(0, 2)])


# Around the vector, tile, piece and tree-level sizes of every back end.
LAYOUTS = [
    *(((3, n), (1,)) for n in (1, 2, 7, 8, 9, 17, 255, 2049, 4097, 8449)),
    *(((n, inner), (0,)) for n in (9, 4099) for inner in (2, 3, 8, 17, 65)),
    *(((10_001, n), (1,)) for n in (2, 3, 5, 16, 33)),
    ((600_011,), (0,)),
    ((600, 2100), (0,)),
    ((43, 2048), (0,)),
    ((2, 70_001), (0,)),
    ((300, 7, 49), (0, 2)),
    ((70, 3, 260), (0, 2)),
    ((2, 9001, 2), (0, 2)),
    ((9001, 2, 2), (0, 2)),
    ((40, 5, 30, 36), (0, 2)),
    ((5, 40, 3, 30, 2), (1, 3)),
    ((2,) * 13, tuple(range(0, 13, 2))),
]


@pytest.mark.parametrize(("shape", "axes"), LAYOUTS, ids=str)
def test_layouts(backend, shape, axes):
    # Wrapping integers are exact, so a dropped or repeated element shows.
    check(draw("sum", shape, "int32"), "sum", [axes])
    check(
        np.random.default_rng(0).integers(0, 999, shape).astype(jnp.bfloat16),
        "max",
        [axes],
        ties="last",
    )
    with jax.enable_x64(True):
        check(draw("mean", shape, "complex128", 0.1), "mean", [axes], nan="ignore")


@settings(max_examples=40)
@given(st.data())
def test_random_problems(backend, data):
    op = data.draw(st.sampled_from(OPS))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 17]), max_size=5))
    axes = tuple(d for d in range(len(shape)) if data.draw(st.booleans()))
    dtype = data.draw(st.sampled_from(dtypes_of(op)))
    nan, ties = (
        data.draw(st.sampled_from(c)) for c in (["propagate", "ignore"], ["first", "last"])
    )
    with jax.enable_x64(True):
        x = draw(op, shape, dtype, data.draw(st.sampled_from([0, 0.01, 0.7])))
        check(np.asarray(x), op, [axes], nan=nan, ties=ties)


@pytest.mark.parametrize(
    ("shape", "axis"), [((2**24,), 0), ((2**23, 2), 0), ((2**19, 32), 0)], ids=str
)
@pytest.mark.slow_when_emulated(but=["524288"])
@pytest.mark.usual_tiles
def test_long_accumulation(backend, shape, axis):
    exact = shape[axis] * np.float64(np.float32(0.1))
    assert_allclose(reduce(jnp.full(shape, 0.1, jnp.float32), "sum", axis), exact, rtol=2e-6)


def test_narrow_accumulator(backend):
    assert reduce(jnp.full(4096, 0.1, jnp.bfloat16), "sum") == 410
    assert reduce(jnp.full(4096, 60000, jnp.float16), "mean") == 60000


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 124), (np.float64, 1020)])
def test_norm_neither_overflows_nor_underflows(backend, x64, module, dtype, limit):
    reduce(X, "sum")  # `backend` needs a kernel to run, even where `module` is the reference.
    scales = 2.0 ** np.arange(-limit, limit + 1)
    x = (np.array([[3], [-4], [0]]) * scales).astype(dtype)
    assert_allclose(module.reduce(x, "norm2", 0), 5 * scales, rtol=2 * np.finfo(dtype).eps)


def test_only_nans(backend):
    x = np.full(40, np.nan, np.float32)
    results = [reduce(x, op, nan="ignore") for op in OPS]
    assert_array_equal(results, [0, 1, np.nan, np.nan, np.nan, np.nan, 0, 0, -np.inf])
    assert reduce(x, "max", nan="ignore", ties="last", return_indices=True)[1] == 39


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int32", "uint32"])
@pytest.mark.parametrize("ties", ["first", "last"])
def test_indices_of_the_worst_values(backend, x64, dtype, ties):
    # These lines hold only the worst value or NaN, so no step beats a search's starting point.
    rng = np.random.default_rng(0)
    if jnp.issubdtype(dtype, jnp.integer):
        pools = [[np.iinfo(dtype).min], [np.iinfo(dtype).max]]
    else:
        pools = [[-np.inf], [np.inf], [np.nan], [np.nan, -np.inf], [np.nan, np.inf], [0.0, -0.0]]
    for length, op, nan in pairwise((11, 23, 64), ("min", "max"), ("propagate", "ignore")):
        x = np.stack([rng.choice(pool, (3, length)) for pool in pools]).astype(jnp.dtype(dtype))
        check(x, op, [(1,), (2,), (1, 2)], nan=nan, ties=ties)


def test_axes_that_are_apart_are_read_in_place():
    x = jnp.ones((64, 32, 64, 32))
    for op, indices in (("sum", False), ("max", True), ("norm2", False)):

        def function(x, op=op, indices=indices):
            return reduce(x, op, (0, 2), return_indices=indices)

        assert len(kernels(function, x)) == 1
        assert temporary_bytes(function, x) < 0.02 * x.nbytes


def test_shapes(module):
    assert module.reduce(X, "sum", [-1], keepdims=True).shape == (2, 1)
    assert [x.shape for x in module.reduce(X, "min", keepdims=True, return_indices=True)] == [
        (1, 1)
    ] * 2
    assert_array_equal(module.reduce(X, "sum", ()), X)
    assert module.reduce(-3, "absmax") == 3
    assert module.reduce(X, "max", (1, 0), return_indices=True)[1] == 5


def test_dtype(module):
    x = np.array([100, 100, 57], np.int8)
    assert module.reduce(x, "sum") == 257
    assert module.reduce(x, "sum", dtype=np.int8) == 1
    assert module.reduce(np.float32([1.5, 1.5]), "sum", dtype=np.int32) == 2
    assert module.reduce(x, "sum", dtype=bool).item() is True
    assert module.reduce(x.astype(jnp.bfloat16), "sum", dtype=np.float32) == 257
    with jax.enable_x64(True):
        assert module.reduce(np.float32([2**24, 1]), "sum", dtype=np.float64) == 2**24 + 1
        value, index = module.reduce(X, "max", return_indices=True, index_dtype=np.int64)
        assert (value.dtype, index.dtype, value, index) == (np.float32, np.int64, 5, 5)


def test_nans_are_ignored_before_they_become_integers(module):
    def ignoring(values, op, dtype=np.int32, **options):
        return module.reduce(np.float32(values), op, dtype=dtype, nan="ignore", **options)

    assert ignoring([np.nan, 2.5], "prod") == 2
    assert ignoring([np.nan, -2.5], "max") == -2
    assert ignoring([np.nan, 2.5], "min", return_indices=True) == (2, 1)
    assert not ignoring([np.nan, 0], "sum", bool)
    assert module.cummax(np.float32([np.nan, -2.5]), dtype=np.int32, nan="ignore")[-1] == -2


def test_magnitudes_do_not_wrap_or_overflow_in_a_wider_result(module, x64):
    x = np.int8([-128, 5])
    assert module.reduce(x, "absmax", alpha=0.5) == 64
    assert [module.reduce(x, "absmax", dtype=t) for t in (np.uint8, np.uint32, np.int32)] == [
        128
    ] * 3
    assert_allclose(
        module.reduce(np.complex64([3e38 + 3e38j]), "norm2", dtype=float), 18**0.5 * 1e38, 1e-6
    )


def test_blending(module):
    y = np.float32([10, 20])
    assert_array_equal(module.reduce(X, "sum", 1, alpha=2, beta=-1, y=y), [-4, 4])
    assert_array_equal(
        module.reduce(X, "max", 1, alpha=-y, return_indices=True), [[-20, -100], [2, 2]]
    )
    assert module.reduce(X.astype(np.int32), "sum", alpha=0.5) == 7.5
    for zero in (0, 0.0, np.float32(0), jnp.zeros(())):
        assert_array_equal(module.reduce(X, "sum", 1, beta=zero, y=y * np.nan), [3, 12])
        closed_over = jax.jit(lambda y, zero=zero: module.reduce(X, "sum", 1, beta=zero, y=y))
        assert_array_equal(closed_over(y * np.nan), [3, 12])
    traced = jax.jit(lambda beta: module.reduce(X, "sum", 1, beta=beta, y=y))
    assert_array_equal(traced(1.0), [13, 32])
    # The sum, 257, is no bfloat16. It is rounded only after the blend.
    half = module.reduce(jnp.array([256, 1], jnp.bfloat16), "sum", beta=-1, y=256)
    assert (half.dtype, half) == (jnp.bfloat16, 1)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X, "median"), {}, ValueError, "op must be 'sum' or"),
        (([1, 2], "sum"), {}, TypeError, "x must be an array"),
        ((X, "sum", 2), {}, ValueError, "axis 2 is out of range"),
        ((X, "sum", (0, -2)), {}, ValueError, "twice"),
        ((X, "sum", 0.5), {}, TypeError, "axis must be"),
        ((X[:0], "max", 0), {}, ValueError, "no max of no elements"),
        ((X, "sum"), {"return_indices": True}, ValueError, "only min, max and absmax"),
        ((X, "max"), {"return_indices": True, "index_dtype": np.int8}, TypeError, "int32 or int64"),
        ((X, "sum"), {"nan": "omit"}, ValueError, "nan must be"),
        ((X, "max"), {"ties": "any"}, ValueError, "ties must be"),
        ((X, "sum"), {"keepdims": "yes"}, TypeError, "keepdims must be"),
        ((X, "mean"), {"dtype": np.int32}, TypeError, "cannot take a mean in int32"),
        ((X.astype(jnp.int4), "sum"), {}, TypeError, "cannot compute in int4"),
        ((X + 1j, "max"), {}, TypeError, "cannot compute in complex64"),
        ((X + 1j, "sum"), {"dtype": np.float32}, TypeError, "x is complex"),
        ((X, "sum"), {"beta": 1}, ValueError, "y, which is missing"),
        ((X, "sum", 0), {"beta": 1, "y": X}, ValueError, r"y has shape \(2, 3\)"),
        ((X, "sum"), {"alpha": 0.5, "dtype": np.int32}, TypeError, "cannot hold"),
    ],
)
def test_bad_arguments(module, args, options, error, message):
    with pytest.raises(error, match=f"reduce: .*{message}"):
        module.reduce(*args, **options)


def test_indices_that_would_not_fit(module):
    x = jax.ShapeDtypeStruct((2**16, 2, 2**16), np.float32)
    with pytest.raises(ValueError, match="cannot index an axis of 4,294,967,296"):
        jax.eval_shape(lambda x: module.reduce(x, "max", (0, 2), return_indices=True), x)


def test_the_norm_of_a_constant(module):
    """XLA rearranges arithmetic on what it knows as it compiles."""
    x = np.float32([[0, 3e-30, 3e30, 3], [0, 4e-30, 4e30, 4]])

    def norms(x):
        return module.reduce(x, "norm2", 0)

    value, gradient = jax.jit(lambda: (norms(x), jax.grad(lambda x: norms(x).sum())(x)))()
    np.testing.assert_allclose(value, [0, 5e-30, 5e30, 5], rtol=1e-6)
    np.testing.assert_allclose(gradient, [[0, 0.6, 0.6, 0.6], [0, 0.8, 0.8, 0.8]], rtol=1e-6)
