"""Defaults, result types and errors. The reference must take and refuse the same arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxscan
from tests.support.problems import FUNCTIONS, Problem, check_against_loop
from tests.support.tolerance import assert_close

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_twins_share_a_documented_signature(name):
    ours, twin = getattr(jaxscan, name), getattr(jaxscan.reference, name)
    assert inspect.signature(ours) == inspect.signature(twin)
    assert all(
        f"    {parameter}: " in ours.__doc__ for parameter in inspect.signature(ours).parameters
    )


def test_default_axis_and_flattening(module):
    assert_array_equal(module.cumsum(X[1]), [3, 7, 12])
    assert_array_equal(module.cumsum(X, None), np.cumsum(X))
    assert_array_equal(module.cumsum(X, np.int64(-1)), np.cumsum(X, -1))
    assert_array_equal(module.cumsum(X, None, resets=np.arange(6) == 4), [0, 1, 3, 6, 4, 9])
    assert_array_equal(module.linear_recurrence(X[0], X, None), [0, 1, 4, 3, 7, 19])
    for axis in ((), (None,), (0,), (-1,)):
        assert module.cumsum(3.0, *axis).tolist() == [3]


def test_resets_along_the_axis(module):
    assert_array_equal(
        module.cumsum(X.T, 0, resets=np.array([False, False, True])), [[0, 3], [1, 7], [2, 5]]
    )


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("initial", [False, True])
def test_empty_arrays(module, function, axis, initial):
    options = {"initial": initial, "resets": initial, "indices": function in ("cummax", "cummin")}
    check_against_loop(Problem(function, (0, 3), axis, final=True, **options), module)


def test_empty_batches_and_gradients(module):
    assert jax.vmap(module.cumsum)(jnp.ones((0, 3))).shape == (0, 3)
    assert (
        jax.grad(lambda s: module.cumprod(jnp.ones(0), initial=s, return_final=True)[1])(2.0) == 1
    )


@pytest.mark.parametrize("x64", [False, True])
def test_result_types_follow_jnp(module, x64):
    def dtype_of(function, *args, **options):
        return jax.eval_shape(lambda: function(*args, **options)).dtype

    with jax.enable_x64(x64):
        values = [
            True,
            1,
            1.0,
            *(np.ones(2, t) for t in (bool, "u1", "i4", "i8", "f2", "f8", jnp.bfloat16)),
        ]
        for x in values:
            assert dtype_of(module.cumsum, x) == dtype_of(jnp.cumsum, x)
            assert dtype_of(module.cumprod, x, dtype=float) == dtype_of(jnp.cumprod, x, dtype=float)
            assert dtype_of(module.cummax, x) == jnp.asarray(x).dtype
            assert dtype_of(module.cumlogsumexp, x) == dtype_of(jnp.logaddexp, x, x)
            for a in (*values, 1j):
                assert dtype_of(module.linear_recurrence, a, x) == dtype_of(jnp.multiply, a, x)


def test_dtype_converts_before_accumulating(module):
    assert_array_equal(module.cumsum(np.full(3, 100, np.int8), dtype=np.int32), [100, 200, 300])
    assert_array_equal(module.cumsum(np.full(3, 1.5, np.float32), dtype=np.int8), [1, 2, 3])
    assert_array_equal(
        module.cumsum(np.array([0, -1, 1], np.int32), dtype=bool), [False, True, True]
    )
    assert_array_equal(
        module.cumprod(np.array([2, 0, 1], np.int32), dtype=bool), [True, False, False]
    )
    with pytest.warns(UserWarning, match="needs x64"):
        assert module.cumsum(X, 0, dtype=np.float64).dtype == np.float32


def test_halves_keep_float32_state(module):
    b = jnp.zeros(200, jnp.bfloat16)
    out, final = module.linear_recurrence(0.999, b, initial=1.001, return_final=True)
    assert (out.dtype, final.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_allclose(final, 1.001 * 0.999**200, rtol=1e-5)
    assert module.cummax(b, initial=np.float32(1), return_final=True)[1].dtype == jnp.bfloat16


def test_initial_never_changes_the_type(module):
    assert module.cumsum(np.ones(2, np.int8), initial=np.float32(127)).tolist() == [-128, -127]
    assert module.cummax(np.ones(1, np.uint32), initial=2**32 - 1).tolist() == [2**32 - 1]
    assert module.cummax(np.ones(1, np.int32), initial=-np.inf).tolist() == [1]
    assert module.cumsum(np.ones(1, np.float32), initial=2**40).tolist() == [2**40]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float32", "float64"])
def test_wide_indices(module, x64, dtype):
    x = np.array([0, 1, 0]).astype(dtype)
    identity = module.cummin(x, exclusive=True)[0].item()
    values, indices = module.cummin(x, exclusive=True, return_indices=True, index_offset=2**40)
    assert_close(
        (values, indices), (np.array([identity, 0, 0], dtype), np.array([-1, 2**40, 2**40])), 0
    )
    assert module.cummin(x, return_indices=True)[1].dtype == np.int32
    assert module.cummin(x, return_indices=True, index_dtype=np.int64)[1].dtype == np.int64


def test_chunks_continue_a_scan(module):
    x = np.random.default_rng(0).integers(0, 9, (3, 40)).astype(np.float32)
    state, chunks = -np.inf, []
    for start in range(0, 40, 10):
        out, state = module.cummax(
            x[:, start : start + 10],
            1,
            initial=state,
            return_final=True,
            return_indices=True,
            index_offset=jnp.int32(start),
        )
        chunks.append(out)
    assert_close(
        jax.tree.map(lambda *xs: jnp.hstack(xs), *chunks),
        module.cummax(x, 1, return_indices=True),
        0,
    )


def test_a_bare_initial_has_index_minus_one(module):
    assert_array_equal(module.cummax(X[1], initial=4.5, return_indices=True)[1], [-1, -1, 2])


@pytest.mark.parametrize(
    ("function", "args", "options", "error", "message"),
    [
        ("cumsum", (X,), {}, ValueError, "needs an axis"),
        ("cumsum", (X, 2), {}, ValueError, "axis 2 is out of range"),
        ("cumsum", (X, (0, 1)), {}, TypeError, "axis must be an integer"),
        ("cumsum", ([1, 2],), {}, TypeError, "x must be an array"),
        ("cumsum", (np.array(["a"]),), {}, TypeError, "x must be numeric"),
        ("cumsum", (X, 0), {"reverse": "yes"}, TypeError, "reverse must be True or False"),
        ("cumsum", (X, 0), {"initial": np.ones(2)}, ValueError, r"initial has shape \(2,\)"),
        ("cumsum", (X, 0), {"initial": np.ones((1, 3))}, ValueError, "initial has shape"),
        ("cumsum", (X, 0), {"initial": 1j}, TypeError, "initial is complex"),
        ("cumsum", (X + 1j, 0), {"dtype": np.float32}, TypeError, "x is complex"),
        ("cumsum", (X, 0), {"dtype": np.int8, "initial": 300}, ValueError, "does not fit in int8"),
        ("cumsum", (X, 0), {"dtype": jnp.float8_e4m3fn}, TypeError, "cannot compute in float8"),
        ("cumsum", (X, 0), {"resets": np.ones(2, int)}, TypeError, "resets must be boolean"),
        ("cumsum", (X, 0), {"resets": np.ones(3, bool)}, ValueError, "resets has shape"),
        ("cumsum", (X, 0), {"resets": True}, ValueError, "resets has shape"),
        ("cumsum", (X[:1], 1), {"resets": X > 0}, ValueError, "resets has shape"),
        ("cumlogsumexp", (X, 0), {"dtype": np.int32}, TypeError, "cannot compute in int32"),
        ("cummax", (X + 1j, 0), {}, TypeError, "cannot compute in complex64"),
        ("cummax", (X, 0), {"nan": "omit"}, ValueError, "nan must be"),
        ("cummin", (X, 0), {"ties": None}, ValueError, "ties must be"),
        ("cummax", (X, 0), {"initial": (1.0, 2)}, TypeError, "only with return_indices"),
        ("cummax", (X, 0), {"index_offset": 0.5}, TypeError, "integer type"),
        ("cummax", (X, 0), {"index_offset": np.arange(3)}, ValueError, "must be a scalar"),
        (
            "cummax",
            (X, 0),
            {"return_indices": True, "index_dtype": np.int16},
            TypeError,
            "int32 or int64",
        ),
        (
            "cummax",
            (X, 0),
            {"return_indices": True, "index_dtype": np.int64},
            ValueError,
            "needs x64",
        ),
        (
            "cummax",
            (X, 0),
            {"return_indices": True, "index_offset": 2**31 - 1},
            ValueError,
            "cannot index",
        ),
        (
            "cummax",
            (X, 0),
            {"return_indices": True, "initial": (0, np.array(2**31))},
            ValueError,
            "does not fit",
        ),
        ("linear_recurrence", (X, X.T, 0), {}, ValueError, "do not broadcast"),
    ],
)
def test_errors(module, function, args, options, error, message):
    with pytest.raises(error, match=f"^{function}: .*{message}"):
        getattr(module, function)(*args, **options)


def test_an_axis_too_long_for_its_indices():
    x = jax.ShapeDtypeStruct((3_000_000_000,), jnp.float32)

    def indices():
        return jax.eval_shape(lambda x: jaxscan.cummax(x, return_indices=True)[1], x)

    with pytest.raises(ValueError, match="int32 cannot index an axis of 3,000,000,000 elements"):
        indices()
    with jax.enable_x64(True):
        assert indices().dtype == np.int64


@pytest.mark.parametrize("name", jaxscan.reference.__all__)
def test_python_names_the_public_function_in_its_own_errors(module, name):
    member = getattr(module, name)
    holder, names = (member, member.__all__) if inspect.ismodule(member) else (module, [name])
    for each in names:
        with pytest.raises(TypeError, match=rf"^{each}\(\) got an unexpected keyword"):
            getattr(holder, each)(no_such_argument=1)
