"""Values of every function, over options, types, axes and sizes."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxscan import reference
from tests.support.covering import pairwise
from tests.support.problems import (
    ALL_FLAGS,
    EXTREMA,
    FUNCTIONS,
    Problem,
    check_against_loop,
    check_all,
    covering_flags,
    dtypes_of,
    flag_sets,
)

FLAG, NANS, TIES = (False, True), ("propagate", "ignore"), ("first", "last")
SPECIAL = {"specials": True, "initial": True, "final": True}


def with_options(function, shape, all_flags):
    return [Problem(function, shape, 1, final=True, specials=True, **flags) for flags in all_flags]


def with_types(function, length, dtypes):
    for dtype in dtypes:
        yield Problem(function, (2, length, 3), 1, dtype, **ALL_FLAGS)
        if function in EXTREMA:
            yield Problem(
                function, (length, 18), 0, dtype, exclusive=True, final=True, indices=True
            )


def with_rules(function, length, rules):
    for nan, ties, reverse, indices in rules:
        options = {"nan": nan, "ties": ties, "reverse": reverse, "indices": indices}
        yield Problem(function, (40, length), 1, **options, **SPECIAL)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_options(backend, function):
    check_all(with_options(function, (3, 37), flag_sets()))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_types(backend, function):
    check_all(with_types(function, 21, dtypes_of(function)))


@pytest.mark.parametrize("function", EXTREMA)
def test_nan_and_tie_rules(backend, function):
    check_all(with_rules(function, 11, itertools.product(NANS, TIES, FLAG, FLAG)))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_reference(function):
    """Its program grows with the length. It has one path for each kind of type."""
    kinds = ("bool", "int8", "uint64", "bfloat16", "float64", "complex64")
    problems = [
        *with_options(function, (20, 7), covering_flags()),
        *with_types(function, 5, [dtype for dtype in dtypes_of(function) if dtype in kinds]),
        Problem(function, (3, 6, 2), -2, "float16", thin=(0, 1), **ALL_FLAGS),
    ]
    if function in EXTREMA:
        problems += with_rules(function, 5, pairwise(NANS, TIES, FLAG, FLAG))
    check_all(problems, reference)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("shape", "axis"), [((2, 1100), 1), ((70, 300), 0), ((300, 5), 1)])
def test_every_kernel_variant(backend, function, shape, axis):
    check_all(
        Problem(function, shape, axis, dtype, resets=resets, indices=indices)
        for dtype, resets in itertools.product(dtypes_of(function), FLAG)
        for indices in (FLAG if function == "cummax" else (False,))
        if dtype not in ("int8", "uint8", "int16", "uint16")  # These share int32's kernels.
    )


# Around the vector, batch, tile, tree-level, strip and task sizes of every back end.
LAYOUTS = [
    *(
        (3, n, 1)
        for n in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 255, 256, 257, 1023, 1024, 1025)
    ),
    *((2, 131, n) for n in (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 64, 255, 257)),
    *(
        (1001, length, inner)
        for length, inner in ((1, 1), (2, 1), (3, 3), (17, 1), (2, 17), (5, 33))
    ),
    *((1, 35_000, 1), (1, 140_001, 1), (1, 20_001, 7), (1, 4200, 40), (3, 2100, 33), (1, 600, 300)),
    *((1, 3, 70_001), (2, 70, 2100), (7, 65, 129), (1, 1, 1)),
]


@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
def test_layouts(backend, shape):
    # Wrapping integers make the recurrence exact, so a swapped, dropped or repeated step shows.
    problems = [
        Problem("linear_recurrence", shape, 1, "int32"),
        Problem("linear_recurrence", shape, 1, "int32", reverse=True, final=True),
        Problem("linear_recurrence", shape, 1, "int64", **ALL_FLAGS),
        Problem("cummax", shape, 1, "bfloat16", reverse=True, final=True, indices=True),
    ]
    check_all(problems)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    "shape", [(43, 3, 1), (43, 7, 1), (43, 13, 1), (43, 37, 1), (2, 43, 3)], ids=str
)
def test_partly_filled_vectors(backend, shape):
    """With no option that needs another pass, these go from their load to their store at once."""
    check_all(
        Problem(function, shape, 1, dtype, reverse=reverse)
        for function in ("cumsum", "cummax", "linear_recurrence")
        for dtype, reverse in (("bfloat16", False), ("float32", True), ("float64", False))
    )


@pytest.mark.parametrize("length", [131, 1100, 70_003])
def test_long_rows_of_a_costly_operator(backend, length):
    check_all(
        Problem("cumlogsumexp", (1, length), 1, dtype, final=True, **flags)
        for dtype in ("float32", "float64")
        for flags in covering_flags(("reverse", "exclusive", "initial"))
    )


@pytest.mark.parametrize(
    "shape", [(2, 3, 2, 2), (3, 70, 5, 3), (2, 9, 18, 20), (17, 4, 3, 130)], ids=str
)
@pytest.mark.parametrize("axis", range(4))
def test_broadcasting(backend, shape, axis):
    options = {"initial": True, "resets": True, "final": True}
    check_all(
        Problem("linear_recurrence", shape, axis, "int32", count % 2 == 0, thin=thin, **options)
        for count in range(1, 5)
        for thin in itertools.combinations(range(4), count)
    )


def test_broadcasting_in_many_dimensions(backend):
    for rank, axis in ((9, 4), (10, 0), (13, 12)):
        thin = tuple(range(0, rank, 2))
        check_against_loop(
            Problem("linear_recurrence", (2,) * rank, axis, "int32", thin=thin, **ALL_FLAGS)
        )


@st.composite
def problems(draw):
    function = draw(st.sampled_from(FUNCTIONS))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 17]), min_size=1, max_size=4))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(st.integers(1, 80))
    flags = {name: draw(st.booleans()) for name in (*ALL_FLAGS, "specials")}
    if function in EXTREMA:
        flags["indices"] = draw(st.booleans())
        flags["nan"] = draw(st.sampled_from(NANS))
        flags["ties"] = draw(st.sampled_from(TIES))
    return Problem(
        function,
        tuple(shape),
        axis,
        draw(st.sampled_from(dtypes_of(function))),
        thin=tuple(draw(st.sets(st.integers(0, len(shape) - 1)))),
        seed=draw(st.integers(0, 1000)),
        **flags,
    )


@settings(max_examples=60)
@given(problems())
def test_random_problems(backend, problem):
    check_against_loop(problem)


@pytest.mark.slow
@settings(max_examples=100)
@given(problems())
def test_random_problems_of_the_reference(problem):
    check_against_loop(problem, reference)
