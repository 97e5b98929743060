"""A NaN or an infinity stays in its segment: in outputs, final states, tangents and gradients."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxscan
from tests.support.covering import sweep
from tests.support.layers import LOOPS, arguments
from tests.support.tolerance import assert_near
from tests.support.transforms import like

STEP_COUNT = 75
SEGMENT_IDS = np.arange(STEP_COUNT) // 10
SHARED = ("A", "D", "delta_bias", "scale")  # Their gradients are sums over all segments.
VALUES = (np.nan, np.inf, -np.inf, 3e38)  # The last is finite, and its products overflow.
FORMS = {"recurrent": jaxscan, "chunked": jaxscan.reference}


def call_layer(module, name, options, arrays):
    return getattr(module.nn, name)(**arrays, **options, output_final_state=True)


def get_arguments(name, is_full=True):
    arrays, options = arguments(name, is_full, STEP_COUNT)
    return arrays, options | {"segment_ids": np.stack([SEGMENT_IDS] * 2)}


def differentiate(function, mode, arrays, tangents, cotangents):
    """Returns the results and derivatives that belong to one segment each, by name."""
    if mode == "jvp":
        results, derivatives = jax.jvp(function, (arrays,), (tangents,))
        derivatives = dict(zip(("d_output", "d_final"), derivatives, strict=True))
    else:
        results, pullback = jax.vjp(function, arrays)
        (derivatives,) = pullback((cotangents["output"], cotangents["final"]))
    named = {"output": results[0], "final": results[1], **derivatives}
    return {name: x for name, x in named.items() if name not in SHARED}


def get_segment_index(name, segments):
    """Returns the index of the elements of an array that are in these segments of sequence 0."""
    if name == "initial_state" or name.endswith("final"):
        segment = SEGMENT_IDS[0 if name == "initial_state" else -1]
        return np.s_[: int(segment in segments)]
    return 0, np.isin(SEGMENT_IDS, segments)


def list_injections(arrays):
    """Yields an array's name, an index into it, and the segments which that index lies in."""
    for name in arrays:
        if name in ("initial_state", "final"):
            yield name, 0, [SEGMENT_IDS[0 if name == "initial_state" else -1]]
        elif name not in SHARED:  # Segment 6 continues into another chunk.
            yield name, (0, [13, 30, 62], 0), [1, 3, 6]


def clear_segments(results, segments):
    cleared = jax.tree.map(np.array, results)
    for name, x in cleared.items():
        x[get_segment_index(name, segments)] = 0
    return cleared


@pytest.mark.parametrize(
    ("form", "name", "is_full", "mode"),
    sweep(
        itertools.product(FORMS, LOOPS, (False, True), ("vjp", "jvp")),
        [
            *((form, name, name != "linear_attention", "vjp") for form in FORMS for name in LOOPS),
            ("chunked", "gated_delta_rule", False, "jvp"),
        ],
    ),
)
def test_other_segments_are_unchanged(form, name, is_full, mode):
    arrays, options = get_arguments(name, is_full)
    function = functools.partial(call_layer, FORMS[form], name, options)
    shapes = dict(zip(("output", "final"), jax.eval_shape(function, arrays), strict=True))
    groups = [arrays, like(arrays, 1), like(shapes, 2)]
    program = jax.jit(functools.partial(differentiate, function, mode)).lower(*groups)
    assert ("@jaxscan" in program.as_text()) == (form == "recurrent")
    program = program.compile()
    expected = program(*groups)
    for group, value in itertools.product((0, 1 if mode == "jvp" else 2), VALUES):
        for key, index, segments in list_injections(groups[group]):
            changed = jax.tree.map(np.array, groups)
            changed[group][key][index] = value
            actual = program(*changed)
            assert_near(clear_segments(actual, segments), clear_segments(expected, segments))
            if np.isnan(value):
                assert any(np.isnan(x).any() for x in actual.values())


@pytest.mark.parametrize("name", LOOPS)
def test_chunks_have_nonfinite_outputs_only_where_loop_does(name):
    arrays, options = get_arguments(name, False)
    values = arrays["u" if name == "selective_scan" else "v"]
    values[0, 13, 0, ...].flat[0], values[1, 72, 1, ...].flat[0] = np.nan, np.inf
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(functools.partial(LOOPS[name], **options))(**arrays)
    for actual, x in zip(
        call_layer(jaxscan.reference, name, options, arrays), expected, strict=True
    ):
        np.testing.assert_allclose(actual, x, atol=1e-5)


def test_second_derivative_under_vmap_and_checkpoint():
    arrays, options = get_arguments("linear_attention", False)

    def compute_curvature(k):
        def compute_loss(k):
            output, _ = call_layer(
                jaxscan.reference, "linear_attention", options, arrays | {"k": k}
            )
            return jnp.square(output).sum()

        return jax.grad(lambda k: jnp.square(jax.grad(jax.checkpoint(compute_loss))(k)).sum())(k)

    keys = np.stack([arrays["k"]] * 2)
    keys[1, 0, 13] = np.nan
    program = jax.jit(jax.vmap(compute_curvature))
    actual, expected = ({"k": program(x)[1]} for x in (keys, keys[[0, 0]]))
    assert_near(clear_segments(actual, [1]), clear_segments(expected, [1]))


def test_checkify_accepts_zero_decay_and_reports_nan(module):
    arrays, options = get_arguments("gated_delta_rule", False)
    arrays["g"][:, 9] = -np.inf
    function = functools.partial(call_layer, module, "gated_delta_rule", options)
    checked = jax.jit(checkify.checkify(function, checkify.float_checks))
    assert checked(arrays)[0].get() is None
    arrays["k"][0, 3] = np.inf
    assert "nan generated" in checked(arrays)[0].get()
