"""What `fuse` puts into a kernel, and that the results stay as they were."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from benchmarks import h100
from benchmarks.layers import advantages, gated_layer, masked_distance
from benchmarks.stock import with_vjp
from jaxscan import fuse
from tests.support import programs
from tests.support.covering import sweep
from tests.support.custom import elements, matrix, normal
from tests.support.internals import with_schedule
from tests.support.problems import ALL_FLAGS, Problem
from tests.support.reductions import EXTREMA, OPS, draw
from tests.support.tolerance import assert_close, expect
from tests.support.transforms import same_fused

LAYERS = {
    "gated": (gated_layer, (normal(2, 700, 40), normal(2, 700, 40, seed=1), normal(40))),
    "distance": (
        masked_distance,
        (normal(40, 3000), normal(1, 3000), normal(40, 3000, seed=1) > 0),
    ),
    "advantages": (advantages, (normal(900, 70), normal(901, 70, seed=1), normal(900, 70) > 2)),
}


def assert_fused(function, *args):
    """The program is one generated kernel, whose scratch is all the memory that it adds."""
    # The limit is for the planner's schedule. The tiles of `--family` need more scratch.
    with with_schedule(jaxscan.Schedule()):
        program = jax.jit(function).lower(*args).compile()
    (launch,) = h100.launches(program)
    assert re.search(r'operator = \\?"[0-9a-f]{32}', launch)
    assert program.memory_analysis().temp_size_in_bytes < args[0].nbytes / 3


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow_when_emulated(but=["gated", "distance"])
def test_layers(generating, name):
    function, args = LAYERS[name]
    assert_fused(fuse(function), *args)
    same_fused(function, *args, modes=("jvp", "vjp"))


def test_the_backward_pass_is_one_kernel_and_keeps_one_array(generated):
    function, args = LAYERS["gated"]
    both = with_vjp(fuse(function))
    names = programs.kernels(both, *args, args[0])
    assert [len(name) for name in names if name != "reduce_sum"] == [32, 32]
    expected = expect(lambda *args: jax.vjp(function, *args[:-1])[1](args[-1]), *args, args[0])
    assert_close(jax.jit(both)(*args, args[0])[1], expected, 2e-5)
    assert programs.temporary_bytes(both, *args, args[0]) < 1.2 * args[0].nbytes


def test_slices_of_steps_are_read_in_place_in_any_layout(generating):
    function, (rewards, values, done) = LAYERS["advantages"]
    by_rows = jax.vmap(function)
    args = rewards.T[:, :333], values.T[:, :334], done.T[:, :333]
    assert_fused(fuse(by_rows), *args)
    same_fused(by_rows, *args)
    same_fused(by_rows, *(x[:, 330:] for x in args))


@pytest.mark.parametrize(
    "problem",
    [
        Problem("cumsum", (3, 70, 5), 1, "bfloat16", **ALL_FLAGS),
        Problem("cumprod", (3, 70), 1, "complex64", exclusive=True, final=True),
        Problem("cumlogsumexp", (70, 9), 0, specials=True, exclusive=True, resets=True, final=True),
        Problem("cumlogsumexp", (2, 300), 1, initial=True),
        Problem("cummax", (3, 70), 1, specials=True, nan="ignore", reverse=True),
        Problem("cummin", (3, 70), 1, specials=True, indices=True, ties="first", **ALL_FLAGS),
        Problem("cummax", (70, 3), 0, "int8", indices=True, exclusive=True, final=True),
        Problem("linear_recurrence", (3, 70, 5), 1, thin=(1,), specials=True, resets=True),
    ],
    ids=str,
)
@pytest.mark.slow_when_emulated(but=["cumsum", "cummin", "linear_recurrence"])
def test_every_scan_and_option(generating, problem):
    inputs, arrays, static = problem.arguments()

    def function(inputs, arrays):
        results = getattr(jaxscan, problem.function)(*(-x for x in inputs), **arrays, **static)
        return jax.tree.map(lambda x: x + x, results)

    assert len(programs.kernels(fuse(function), inputs, arrays)[0]) == 32
    same_fused(function, inputs, arrays, tolerance=2**-7 if problem.dtype == "bfloat16" else 2e-5)


@pytest.mark.parametrize(
    "options", [{}, {"exclusive": True}, {"resets": True, "reverse": True}, ALL_FLAGS], ids=str
)
def test_every_option_of_the_backward_pass(generated, options):
    inputs, arrays, static = Problem("linear_recurrence", (2, 70, 5), 1, **options).arguments()

    def function(a, b, arrays):
        return jax.tree.map(jnp.sin, jaxscan.linear_recurrence(-a, a * b, **arrays, **static))

    same_fused(function, *inputs, arrays, modes=("vjp",))


# Axes that are apart take a second kernel. By default each operation ignores NaN, and has it
# propagate too unless plain arithmetic sees to that.
REDUCTIONS = [
    *((op, (0, 2, 3), "ignore") for op in ("sum", "max", "mean", "norm2", "logsumexp")),
    *((op, 2, "ignore") for op in ("prod", "min", "absmax", "norm1")),
    *((op, 2, "propagate") for op in ("min", "absmax", "norm2", "logsumexp")),
]


@pytest.mark.parametrize(
    ("op", "axes", "nan"),
    sweep(
        dict.fromkeys(
            REDUCTIONS
            + [(op, *way) for op in OPS for way in ((2, "propagate"), ((0, 2, 3), "ignore"))]
        ),
        default=REDUCTIONS,
    ),
    ids=str,
)
def test_every_reduction(generated, op, axes, nan):
    indices = op in EXTREMA

    def function(x):
        results = jaxscan.reduce(-x, op, axes, nan=nan, return_indices=indices, ties="last")
        return jax.tree.map(lambda x: x + x, results)

    x = draw(op, (5, 3, 40, 2), specials=0.002)
    assert [len(name) for name in programs.kernels(fuse(function), x)] == [32] * (1 + (axes != 2))
    same_fused(function, x)


def test_a_norm_neither_overflows_nor_underflows(generated):
    x = np.float32([[3e30, 4e30], [3e-30, 4e-30], [3, 4], [0, 0]])
    norms = fuse(lambda x: jaxscan.reduce(-x, "norm2", 1))(x)
    np.testing.assert_allclose(norms, [5e30, 5e-30, 5, 0], rtol=1e-6)


@pytest.mark.slow_when_emulated
def test_a_custom_combine(generating):
    def function(a, b, scale):
        _, states = jaxscan.associative_scan(matrix, (a * scale[None], jnp.sin(b)))
        return jnp.tanh(states) + b

    args = *elements("matrix recurrence", 900), np.float32([[1, 0.5], [0.25, 1]])
    assert_fused(fuse(function), *args)
    same_fused(function, *args, modes=("vjp",))


@pytest.mark.optimised
def test_a_mask_by_position(generated):
    def function(x, lengths):
        return jaxscan.cumsum(jnp.where(jnp.arange(500)[None] < lengths[:, None], x, 0), 1)

    args = normal(3, 500), np.array([0, 77, 500])
    assert_fused(fuse(function), *args)
    same_fused(function, *args)


def test_a_scan_with_nothing_to_gain_keeps_its_built_in_kernel(native):
    def function(x):
        return jaxscan.cumsum(x, 0), jnp.sqrt(jaxscan.reduce(x, "mean", 0))

    assert programs.kernels(fuse(function), normal(9, 4) ** 2) == ["reduce_sum", "sum"]
    same_fused(function, normal(9, 4) ** 2)


def test_a_value_that_is_used_elsewhere_has_one_rounding(generated):
    """XLA's tanh and a kernel's differ in their last bits."""

    def function(z):
        x = jnp.tanh(z)
        records = jaxscan.cummax(x, 1) == x
        return records, jaxscan.cumsum(jnp.where(x == x.max(), z, 0), 1), x.max(0)

    same_fused(function, normal(30, 200), modes=("vjp",))
    same_fused(lambda z: jnp.tanh(jaxscan.cumsum(z, 1) / 9).max(1), normal(30, 200), modes=("vjp",))


def test_derivatives_see_the_zeros_that_the_results_saw(generated):
    def function(z, weights):
        x = jnp.tanh(z)
        fall = jaxscan.cummax(x, 1) - x
        return jnp.where(fall == 0, z, 0), jnp.sign(fall) * weights

    same_fused(function, normal(8, 50), normal(8, 50, seed=1), modes=("jvp", "vjp"))


def test_it_takes_what_jit_takes(generated):
    @fuse(static_argnames="axis")
    def function(tree, key, *, scale, axis):
        """Its own words."""
        noise = jax.random.normal(key, tree["x"].shape)
        out = jaxscan.cumsum(tree["x"] * scale + noise, axis)
        return {"out": out, "same": tree["x"], "none": None, "constant": 2.0, "key": key}

    args, options = ({"x": normal(3, 5)}, jax.random.key(0)), {"scale": 2, "axis": 1}
    ours, plain = function(*args, **options), function.__wrapped__.__wrapped__(*args, **options)
    assert ours["key"] == plain["key"]
    assert (ours["none"], ours["constant"], jax.typeof(ours["constant"]).weak_type) == (
        None,
        2,
        True,
    )
    assert_close([ours["out"], ours["same"]], [plain["out"], plain["same"]])
    assert function.__doc__ == "Its own words."
    assert fuse(lambda: None)() is None
    assert fuse(lambda x: jaxscan.cumsum(-x))(np.zeros(0)).shape == (0,)
    with pytest.raises(TypeError, match="fuse: fn must be callable"):
        fuse(3)


def test_side_effects_keep_their_order(native):
    seen = []

    @fuse
    def function(x):
        for i in range(2):
            x = jaxscan.cumsum(x + i)
            jax.debug.callback(lambda x: seen.append(x.tolist()), x, ordered=True)

    function(np.ones(2))
    jax.effects_barrier()
    assert seen == [[1, 2], [2, 5]]


def test_limits_are_no_errors(native):
    def long(x):
        for _ in range(1200):
            x = 1 - x
        return jaxscan.cumsum(x)

    same_fused(long, normal(9))
    same_fused(lambda *xs: jaxscan.cumsum(sum(xs)), *normal(40, 9))
    same_fused(
        lambda x: jaxscan.cumsum(lax.erf_inv(x / 9).astype(jnp.float8_e5m2).astype("f4")), normal(9)
    )


def test_with_no_compiler(monkeypatch, native):
    monkeypatch.setenv("CXX", "absent")
    function, args = LAYERS["gated"]
    with pytest.warns(jaxscan.FallbackWarning, match="fuse .* needs a C") as caught:
        same_fused(function, *args, modes=("vjp",))
    assert len(caught) == 1
