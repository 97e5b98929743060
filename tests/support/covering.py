"""Chooses a few combinations of options, in which every pair of values still occurs."""

import itertools

import pytest


def pairwise(*factors):
    """Tuples with a value of each factor, such that any two values of two factors meet in one."""
    candidates = {
        row: set(itertools.combinations(enumerate(row), 2))
        for row in itertools.product(*(range(len(values)) for values in factors))
    }
    missing, rows = set().union(*candidates.values()), []
    while missing:
        # The search runs backwards, so that a tie goes to the row with the most flags set.
        rows.append(max(reversed(candidates), key=lambda row: len(candidates[row] & missing)))
        missing -= candidates[rows[-1]]
    return [tuple(values[i] for values, i in zip(factors, row, strict=True)) for row in rows]


def sweep(cases, default):
    """Parameters for a test. The cases that are not among the `default` ones are marked slow."""
    return [
        pytest.param(
            *(case if type(case) is tuple else (case,)),
            marks=() if case in default else pytest.mark.slow,
        )
        for case in cases
    ]
