"""The passes over tensor IR, each on a few equations. No kernel is compiled."""

import jax
import jax.numpy as jnp
import pytest

from tests.support.internals import (
    Step,
    Unsupported,
    Variable,
    find_shared_values,
    flatten,
    infer_batch_axes,
    mark_cotangent,
    rounding,
    summation,
)


def trace_step(function, carry_shape, *x_shapes, dtype="f4"):
    carry, *xs = (jax.ShapeDtypeStruct(shape, dtype) for shape in (carry_shape, *x_shapes))
    return Step.trace(function, ([], [carry], xs)).mark_rounded_products()


def import_step(step):
    return flatten(step.jaxpr, [Variable.like(aval) for aval in step.jaxpr.in_avals])


def analyse_step(step):
    return infer_batch_axes.analyse(step, lambda *_: None)


def list_primitives(eqns):
    return [eqn.primitive for eqn in eqns]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda h, x: [h * x + x], ["multiply_add"]),
        (lambda h, x: [h * x + x, h * x], ["mul", "add", "mul"]),
        (lambda h, x: [h * x - x * x], ["mul", "multiply_add"]),
        (lambda h, x: [h, (h * x).sum()], ["dot_general"]),
        (lambda h, x: [jnp.exp(h * x), jnp.exp(x)], ["mul", "exp_of_product", "exp"]),
        (lambda h, x: [mark_cotangent(h) * x + x], ["mul", "add"]),
    ],
)
def test_a_product_is_fused_into_its_only_use(function, expected):
    eqns, results = import_step(trace_step(function, (3,), (3,)))
    eqns = rounding.fuse_products(eqns, results, rounding.find_cotangents(eqns))
    assert list_primitives(rounding.remove_markers(eqns, results)[0]) == expected


def test_of_two_products_the_one_with_the_carry_is_fused():
    analysis = analyse_step(trace_step(lambda h, x: [h * x + x * x], (3,), (3,)))
    assert analysis.arguments["initial", 0] in analysis.eqns[-1].inputs[:2]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda h, x: [h + x, h > x], ["add", "gt"]),
        (lambda h, x: [h, h + x > x], ["add", "round_to_type", "gt"]),
        (
            lambda h, x: [jnp.floor(-h), jnp.floor(h + x)],
            ["neg", "floor", "add", "round_to_type", "floor"],
        ),
    ],
)
def test_only_an_inexact_16_bit_value_is_rounded(function, expected):
    eqns, _ = import_step(trace_step(function, (3,), (3,), dtype="bfloat16"))
    assert list_primitives(rounding.round_half_operands(eqns, (), ())) == expected


@pytest.mark.parametrize(
    ("function", "problem_count", "is_separable"),
    [
        (lambda h, x: [h + x, h.sum()], 400, False),
        (lambda h, x: [h + x, mark_cotangent(h).sum() * 2], 400, False),
        (lambda h, x: [h + x, h.sum() * 2], 1, True),
        (lambda h, x: [h + x, jnp.sin(h.sum())], 1, False),
        (lambda h, x: [h + h.sum()], 1, False),
    ],
    ids=["result", "cotangent", "scaled", "nonlinear", "fed back"],
)
def test_a_sum_is_deferred_only_as_a_result_or_a_cotangent(function, problem_count, is_separable):
    step = trace_step(function, (400,), (400,))
    assert analyse_step(step).types["initial", 0].words == 400 // problem_count
    separable = infer_batch_axes.find_separable_sums(step, 257)
    assert list_primitives(separable) == ["reduce_sum"] * is_separable


@pytest.mark.parametrize(
    ("gate", "row_count", "expected"),
    [(jnp.exp, 64, ["exp"]), (jnp.negative, 64, []), (jnp.exp, 2, [])],
    ids=["costly", "cheap", "seldom repeated"],
)
def test_a_value_is_shared_if_it_is_costly_and_repeated(gate, row_count, expected):
    step = trace_step(lambda h, x: [h * gate(x)[None]], (row_count, 8), (8,))
    assert list_primitives(find_shared_values.find_shared_values(analyse_step(step))) == expected


@pytest.mark.parametrize(
    ("extents", "expected"),
    [([15], 1), ([16], 2), ([255], 4), ([256], 8), ([10**6], 32), ([3] * 5, 2)],
)
def test_the_number_of_partial_sums(extents, expected):
    assert summation.count_partial_sums(extents) == expected


def test_an_error_has_its_source_line_and_remedy_as_fields():
    with pytest.raises(Unsupported) as caught:
        analyse_step(trace_step(lambda h, x: [jnp.sort(h + x)], (3,), (3,)))
    assert caught.value.subject.name == "`sort`"
    assert caught.value.subject.source_line.startswith("test_passes.py:")
    assert "argmax" in caught.value.remedy
