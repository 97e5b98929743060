"""Errors from the functions that take a combine, and `check_associative`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from benchmarks.combines import MODELS
from tests.support.custom import affine, elements, normal

X = np.ones((5, 3), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"fn": "add"}, TypeError, "fn must be callable"),
        ({"elems": ()}, ValueError, "no arrays"),
        ({"elems": (X, "text")}, TypeError, r"elems\[1\] must be an array"),
        ({"elems": (X, X[:4])}, ValueError, r"elems\[1\] has shape \(4, 3\)"),
        ({"elems": (X, 1.0)}, ValueError, r"out of range for elems\[1\]"),
        ({"axis": -3}, ValueError, "axis -3 is out of range"),
        ({"axis": None}, TypeError, "axis must be an integer"),
        ({"reverse": "yes"}, TypeError, "reverse must be True or False"),
        ({"fn": lambda x, y: x[0]}, TypeError, "returned 1 arrays, but elems has 2"),
        ({"fn": lambda x, y: (x[0], y[1] > 0)}, TypeError, r"elems\[1\].*returned bool"),
        ({"fn": lambda x, y: (x[0][:, :1], y[1])}, TypeError, r"elems\[0\].*of shape \(\d, 1\)"),
        ({"exclusive": True}, ValueError, "needs identity"),
        (
            {"exclusive": True, "initial": (1, 0), "resets": X[:, 0] > 0},
            ValueError,
            "needs identity",
        ),
        ({"elems": (X[:0], X[:0]), "return_final": True}, ValueError, "needs initial or identity"),
        ({"initial": 0}, TypeError, "initial must have the structure of elems"),
        ({"initial": (1, X)}, ValueError, r"initial\[1\] has shape \(5, 3\)"),
        ({"identity": (1j, 0)}, TypeError, r"identity\[0\] is complex"),
        ({"resets": X[:, 0]}, TypeError, "resets must be boolean"),
        ({"resets": X > 0}, ValueError, r"resets has shape \(5, 3\)"),
        ({"elems": (X[:1], X), "axis": 1, "resets": X > 0}, ValueError, r"must have shape \(3,\)"),
    ],
)
def test_wrong_arguments(module, changes, error, message):
    with pytest.raises(error, match=f"associative_scan: .*{message}"):
        module.associative_scan(**{"fn": affine, "elems": (X, X)} | changes)


def test_reducing_nothing_needs_initial():
    with pytest.raises(ValueError, match="needs initial"):
        jaxscan.associative_reduce(jnp.add, X[:0])


@pytest.mark.parametrize("model", MODELS)
def test_associative_combines_pass(model):
    assert jaxscan.check_associative(jax.jit(MODELS[model].combine), elements(model, 8)) is None


@pytest.mark.parametrize(
    ("combine", "elems"),
    [
        (jnp.add, np.float32([1e8, -1e8, 1])),
        (jnp.multiply, np.float32([1e30, 1e30, 1e-30])),
        (jnp.maximum, np.float32([0, np.nan, np.inf, 1])),
        (jnp.add, normal(2000).astype(jnp.bfloat16)),
    ],
)
def test_rounding_passes(combine, elems):
    assert jaxscan.check_associative(combine, elems) is None


def test_a_counterexample_is_shown():
    with pytest.raises(ValueError, match="not associative") as caught:
        jaxscan.check_associative(lambda left, right: 0.5 * left + right, np.float32([8, 2, 1]))
    shown = dict(line.strip().split(" = ") for line in str(caught.value).splitlines()[1:])
    assert shown == {
        "a": "8.0",
        "b": "2.0",
        "c": "1.0",
        "fn(fn(a, b), c)": "4.0",
        "fn(a, fn(b, c))": "6.0",
    }


@pytest.mark.parametrize(
    ("combine", "elems", "place"),
    [
        (
            lambda x, y: {"n": x["n"] - y["n"]},
            {"n": np.int32([[0, 0, 0], [0, 0, 1]])},
            r"\['n'\]\[1\]",
        ),
        # Only sums of several steps reach the limit.
        (lambda x, y: jnp.where(x > 2, 0, x + y), np.ones((1, 9), "f"), r"\[0\]"),
        (lambda x, y: jnp.sqrt(x - y), np.float32([[9, 0, 1]]), r"\[0\]"),
    ],
)
def test_faults_are_found(combine, elems, place):
    with pytest.raises(ValueError, match=f"differs in result{place}"):
        jaxscan.check_associative(combine, elems, axis=1)


def test_a_check_needs_three_values():
    with pytest.raises(ValueError, match="3 elements or more"):
        jaxscan.check_associative(jnp.add, X[:2])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jaxscan.check_associative(jnp.add, x))(X)


@pytest.mark.parametrize(
    "single",
    [
        lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]),  # It raises on several elements.
        lambda p, q: (q[0], p[1] + q[0][0]),  # It returns another shape.
    ],
)
def test_a_combine_of_single_elements_is_told_of_vmap(single):
    with pytest.raises((TypeError, ValueError), match=r"Pass jax.vmap\(fn\)"):
        jaxscan.associative_scan(single, (jnp.ones((5, 2, 2)), jnp.ones((5, 2))))
