"""The sequence layers agree with float64 loops, in both of their forms."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscan
from benchmarks import layer_data
from tests.support.covering import sweep
from tests.support.internals import forms, search, store
from tests.support.layers import LOOPS, arguments, check
from tests.support.requirements import need_nvrtc
from tests.support.tolerance import assert_near
from tests.support.transforms import round_trip

_MODES = ("vjp", "jvp")


def layer(name, module=jaxscan, **options):
    return lambda arrays: getattr(module.nn, name)(**arrays, **options)[0]


def gradient(function):
    return jax.grad(lambda arrays: jnp.square(function(arrays)).sum())


@pytest.mark.slow_when_emulated(but=("selective_scan-True", "gated_delta_rule-True"))
@pytest.mark.parametrize(
    ("name", "is_full", "mode"),
    sweep(
        itertools.product(LOOPS, (False, True), _MODES),
        [(name, name != "linear_attention", "vjp") for name in LOOPS],
    ),
)
def test_kernels(generating, name, is_full, mode):
    check(jaxscan.nn, name, *arguments(name, is_full), mode)


@pytest.mark.parametrize(
    ("name", "is_full", "mode"),
    sweep(
        itertools.product(LOOPS, (False, True), _MODES),
        [
            ("selective_scan", True, "vjp"),
            ("linear_attention", True, "vjp"),
            ("gated_delta_rule", False, "vjp"),
        ],
    ),
)
def test_chunks(name, is_full, mode):
    check(jaxscan.reference.nn, name, *arguments(name, is_full), mode)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear_attention", "gated_delta_rule"])
def test_no_decay(generating, name):
    arrays, options = arguments(name, True)
    del arrays["g"]
    for module in (jaxscan, jaxscan.reference):
        check(module.nn, name, arrays, options | {"g": None})


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize("name", sweep(LOOPS, ["selective_scan"]))
def test_bfloat16_has_a_float32_state(generating, name):
    arrays, options = arguments(name, False)
    arrays = {key: x.astype(jnp.bfloat16) for key, x in arrays.items()}
    for module in (jaxscan, jaxscan.reference):
        check(module.nn, name, arrays, options, tolerance=2**-7)
        function = functools.partial(getattr(module.nn, name), output_final_state=True)
        assert [x.dtype for x in jax.eval_shape(function, **arrays)] == [jnp.bfloat16, np.float32]


@pytest.mark.slow
@pytest.mark.parametrize("size", [128, 256])
def test_large_heads(generating, monkeypatch, size):
    monkeypatch.setattr(forms.Forms, "default", lambda *_: forms.RECURRENT)
    check(
        jaxscan.nn, "gated_delta_rule", layer_data.gated_delta_rule(1, 20, (1, 1), (size, size)), {}
    )


@pytest.mark.parametrize("name", LOOPS)
def test_streaming_in_pieces_of_any_length(name, module):
    arrays, _ = arguments(name, False, steps=6)
    function = functools.partial(getattr(module.nn, name), output_final_state=True)
    outputs, state = [], None
    for piece in (slice(0), slice(1), slice(1, 2), slice(2, 2), slice(2, 6)):
        given = {key: x if key == "A" else x[:, piece] for key, x in arrays.items()}
        output, state = function(**given, initial_state=state)
        outputs.append(output)
    with jax.numpy_rank_promotion("allow"):
        assert_near((np.concatenate(outputs, 1), state), LOOPS[name](**arrays))
    assert getattr(module.nn, name)(**given)[1] is None


def test_a_decay_of_zero_forgets(module):
    arrays, _ = arguments("gated_delta_rule", False)
    arrays["g"][:, 9::20] = -np.inf
    check(module.nn, "gated_delta_rule", arrays, {})


def test_jaxs_debugging_modes_and_an_integer_scale(module):
    arrays, _ = arguments("linear_attention", False, steps=1)
    arrays = {key: x.astype(jnp.bfloat16) for key, x in arrays.items()}
    expected = layer("linear_attention", module, scale=2.0)(arrays)
    with jax.disable_jit():
        assert_near(layer("linear_attention", module, scale=np.int32(2))(arrays), expected)
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        assert_near(jax.jit(module.nn.linear_attention)(**arrays, scale=2)[0], expected)


def test_vmap_checkpoint_and_a_second_derivative(generated):
    arrays, _ = arguments("selective_scan", False, steps=20)

    def program(function, arrays):
        def loss(rates):
            return jnp.square(jax.checkpoint(function)(arrays | {"A": rates})).sum()

        def curvature(rates):
            return jax.jvp(jax.grad(loss), (rates,), (jnp.ones_like(rates),))

        return jax.vmap(curvature, 2)(jnp.stack([arrays["A"], arrays["A"] / 2], 2))

    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(functools.partial(program, lambda x: LOOPS["selective_scan"](**x)[0]))(
            arrays
        )
    assert_near(jax.jit(functools.partial(program, layer("selective_scan")))(arrays), expected)


@pytest.mark.parametrize("name", ["selective_scan", "gated_delta_rule"])
def test_the_plain_forms_keep_no_state_for_each_step(name):
    sizes = (64, 64) if name == "selective_scan" else ((1, 1), (64, 64))
    arrays = getattr(layer_data, name)(1, 8192, *sizes)
    program = jax.jit(gradient(layer(name, jaxscan.reference))).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8192 * 64 * 64 * 4 / 4
    for platform in ("tpu", "rocm"):
        (entry,) = jaxscan.explain(gradient(layer(name)), arrays, platform=platform)
        assert (entry.operation, entry.kind) == (name, "fallback")


def test_export_with_a_symbolic_batch_and_length():
    arrays, _ = arguments("gated_delta_rule", False)
    shapes = jax.export.symbolic_args_specs(arrays, "b, t, ...")
    expected = layer("gated_delta_rule", jaxscan.reference)(arrays)
    for specs in (arrays, shapes):
        assert_near(round_trip(layer("gated_delta_rule"), specs)(arrays), expected)


def test_with_no_compiler_the_chunks_run(monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    with pytest.warns(jaxscan.FallbackWarning, match="CXX names no program") as caught:
        check(jaxscan.nn, "linear_attention", *arguments("linear_attention", False, steps=9))
    assert len(caught) == 1


@pytest.mark.ci
@pytest.mark.parametrize(("heads", "size", "kind"), [(4, 256, "fallback"), (64, 32, "generated")])
def test_on_cuda_few_large_heads_run_in_chunks(heads, size, kind):
    need_nvrtc()
    arrays = layer_data.gated_delta_rule(1, 256, (heads, heads), (size, size))
    (entry,) = jaxscan.explain(layer("gated_delta_rule"), arrays, platform="cuda")
    assert (entry.operation, entry.kind) == ("gated_delta_rule", kind)


def test_autotune_settles_the_form(monkeypatch, tmp_path):
    """The test's kernels are not optimised, so a clock that favours the chunks stands in."""
    monkeypatch.setattr(store, "_folder", lambda: tmp_path)
    seconds = {forms.RECURRENT: 2.0, forms.CHUNKED: 1.0}
    real = search.Runner.seconds
    monkeypatch.setattr(search.Runner, "seconds", lambda x, n: real(x, 1) * 0 + seconds[x.schedule])
    arrays, _ = arguments("linear_attention", False)
    function = layer("linear_attention")
    tuning = jaxscan.autotune(function, arrays)[0]
    assert (tuning.default, tuning.schedule) == (forms.RECURRENT, forms.CHUNKED)
    (entry,) = jaxscan.explain(function, arrays)
    assert "`autotune` has found" in entry.reason
    seconds[forms.CHUNKED] = 3.0
    assert jaxscan.autotune(function, arrays)[0].schedule is None
    assert [x.kind for x in jaxscan.explain(function, arrays)] == ["generated"]


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (
            "selective_scan",
            {"A": np.ones((5, 36))},
            ValueError,
            r"A has shape \(5, 36\), and must be \[D, N\], where D = 36",
        ),
        (
            "selective_scan",
            {"B": np.ones((2, 75, 7, 5))},
            ValueError,
            "36 channels .* among 7 groups",
        ),
        ("selective_scan", {"u": np.ones((2, 75, 36), int)}, TypeError, "u must hold real floats"),
        ("selective_scan", {"delta_softplus": "yes"}, TypeError, "must be True or False"),
        (
            "linear_attention",
            {"v": np.ones((2, 75, 3, 4))},
            ValueError,
            "3 value heads .* 2 key heads",
        ),
        (
            "linear_attention",
            {"g": np.ones((2, 75))},
            ValueError,
            r"\[B, T, HV\] or \[B, T, HV, K\]",
        ),
        ("linear_attention", {"scale": np.ones(2)}, ValueError, "must be a scalar"),
        ("gated_delta_rule", {"beta": None}, TypeError, "beta must be an array"),
        ("gated_delta_rule", {"segment_ids": np.ones(2, int)}, ValueError, r"must be \(75,\)"),
        ("gated_delta_rule", {"segment_ids": np.ones((2, 75))}, TypeError, "must be integers"),
    ],
)
def test_bad_arguments(module, name, change, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(module.nn, name)(**arguments(name, False)[0] | change)
