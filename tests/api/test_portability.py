"""Export, and other platforms."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxscan
from tests.support.custom import normal
from tests.support.problems import ALL_FLAGS, FUNCTIONS, Problem, as_function
from tests.support.tolerance import assert_same
from tests.support.transforms import (
    assert_same_derivatives,
    lowered_for,
    round_trip,
)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_export(native, function):
    function, args = as_function(Problem(function, (2, 6), 1, **ALL_FLAGS), jaxscan)
    restored = round_trip(function, *args)
    assert_same_derivatives(restored, function, *args)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "scan",
    [
        lambda x, **options: jaxscan.cumsum(x, None, **options),
        lambda x, **options: jaxscan.cummax(x, 1, return_indices=True, **options)[0],
        lambda x, **options: jaxscan.linear_recurrence(
            x / 2, x, 1, initial=1.0, resets=x > 1, return_final=True, **options
        ),
    ],
    ids=["cumsum", "cummax", "linear_recurrence"],
)
def test_export_with_symbolic_shapes(native, scan, reverse):
    function = functools.partial(scan, reverse=reverse)
    restored = round_trip(
        function, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n"), jnp.float32)
    )
    assert_same(restored, function, normal(1, 1))
    assert_same_derivatives(restored, function, normal(3, 21))


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_use_plain_jax_silently(platform):
    assert "custom_call" not in lowered_for(platform)


def test_a_missing_back_end_warns_once(no_cuda_kernels):
    with pytest.warns(jaxscan.FallbackWarning, match="needs NVRTC") as caught:
        assert "custom_call" not in lowered_for("cuda")
    assert len(caught) == 1
