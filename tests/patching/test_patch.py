"""A patched program gets JAX's results, types and errors, with no warning, and says what ran."""

import functools
import inspect
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.experimental import pallas as pl

import jaxscan
from benchmarks.workloads import WORKLOADS, gradient
from tests.support.internals import break_loop_kernels
from tests.support.loops import normal
from tests.support.tolerance import assert_near

LAX_NAMES = ("scan", "associative_scan", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
PLACES = [*((lax, name) for name in LAX_NAMES), (jnp, "cumsum"), (jnp, "cumprod")]
STOCK = [getattr(*place) for place in PLACES]
WIDE = normal(256, 1024)


@pytest.fixture(scope="module", autouse=True)
def _patched():
    """One patch serves all the tests, because each new one would clear JAX's caches."""
    with jaxscan.patch():
        yield


def stock(module, name):
    return STOCK[PLACES.index((module, name))]


def kinds(function, *args, **options):
    return [x.kind for x in jaxscan.explain(function, *args, **options)]


def filtered(xs, scan=None):
    def step(h, x):
        gate = jax.nn.sigmoid(x * h - 1)
        return (gate * h + (1 - gate) * jnp.tanh(x + h / 2),) * 2

    return (scan or lax.scan)(step, jnp.zeros_like(xs[0]), xs)[1]


def test_a_loop_and_its_gradient_get_kernels(generated):
    def program(scan):
        return jax.value_and_grad(lambda xs: jnp.square(filtered(xs, scan)).mean())

    assert_near(jax.jit(program(None))(WIDE), jax.jit(program(stock(lax, "scan")))(WIDE))
    forward, backward = jaxscan.explain(program(None), WIDE)
    assert (forward.operation, backward.operation) == ("scan", "scan, backward")
    assert backward.called_at == forward.called_at
    assert re.fullmatch(re.escape(__file__) + r":\d+", forward.called_at)
    assert "256 steps" in backward.benefit
    assert forward.called_at in str(forward)


def test_vmap_counts_towards_the_work():
    assert kinds(filtered, WIDE[:, 0]) == ["fallback"]
    assert kinds(jax.vmap(filtered, 1), WIDE) == ["generated"]
    assert kinds(jax.grad(lambda x: jax.vmap(filtered, 1)(x).sum()), WIDE) == ["generated"] * 2


def test_an_associative_scan_gets_a_kernel(generated):
    def compose(earlier, later):
        return {"a": earlier["a"] * later["a"], "b": earlier["b"] + later["b"] * earlier["a"]}

    elements = {"a": 1 + WIDE / 100, "b": WIDE}
    ours, theirs = (
        jax.jit(lambda x, scan=scan: scan(compose, x, True, 1))(elements)
        for scan in (lax.associative_scan, stock(lax, "associative_scan"))
    )
    assert_near(ours, theirs)


@pytest.mark.parametrize(("module", "name"), PLACES[2:])
def test_a_cumulative_function_keeps_its_defaults_and_derivatives(native, module, name):
    x = 1 + np.round(WIDE[:64]) / 128  # A maximum of these has ties.

    def program(function):
        return jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).mean())(x)))

    if (module, name) == (jnp, "cumprod"):
        x = 1 + WIDE[:64] / 1024
    ours, theirs = (program(f)(x) for f in (getattr(module, name), stock(module, name)))
    assert_near(ours, theirs, 1e-4)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (WIDE > 0, {"axis": -1}),
        (WIDE.astype(np.int8), {"axis": np.int64(0)}),
        (WIDE * 3, {"axis": 1, "dtype": np.int32}),
        (WIDE, {"axis": 1, "dtype": bool}),
        (jnp.full(WIDE.shape, 2), {}),
    ],
)
def test_cumsum_keeps_its_types(x, options):
    ours, theirs = jnp.cumsum(x, **options), stock(jnp, "cumsum")(x, **options)
    assert jax.typeof(ours) == jax.typeof(theirs)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        (lax, "cumsum", (WIDE, -1)),
        (lax, "cumlogsumexp", (WIDE.astype(np.int32),)),
        (lax, "cummax", (WIDE, 0, False, "too many")),
        (jnp, "cumsum", (WIDE, 0, None, WIDE)),
        (jnp, "cumprod", ([1, 2],)),
        (lax, "scan", (lambda h, x: (x, h), 0.0, WIDE)),
        (lax, "scan", (None, 0.0, WIDE)),
        (lax, "associative_scan", (jnp.add, (WIDE, WIDE[1:]))),
    ],
)
def test_errors_are_those_of_jax(module, name, arguments):
    with pytest.raises((TypeError, ValueError, NotImplementedError, OverflowError)) as theirs:
        stock(module, name)(*arguments)
    for _ in range(2):
        with pytest.raises(theirs.type, match=re.escape(str(theirs.value)[:40])):
            getattr(module, name)(*arguments)


def _over(step, xs=WIDE, **options):
    return lambda: lax.scan(lambda h, x: (step(h, x),) * 2, xs[0], xs, **options)


def _writing():
    def step(carry, x):
        return (carry[0].at[carry[1]].set(jnp.sin(x)), carry[1] + 1), None

    return lax.scan(step, (jnp.asarray(WIDE), 0), WIDE)


def _branching(h, x):
    return lax.cond(x[0] > 0, jnp.sin, jnp.cos, h + x)


def _matrices():
    return _over(lambda h, x: h @ WIDE[:, :256] + x, WIDE.reshape(-1, 32, 256))()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: filtered(WIDE[:20]), "fewer than 32 steps"),
        (lambda: filtered(WIDE[:, :3]), "such small arrays"),
        (lambda: filtered(WIDE[:40, :512]), "too short to repay"),
        (_over(jnp.add), "speed of memory"),
        (_over(jnp.add, unroll=True), "unrolled whole"),
        (_over(jnp.add, unroll=0), "unrolled whole"),
        (_over(jnp.add, unroll=False), "speed of memory"),
        (_over(lambda h, x: jnp.sort(h + x)), "`sort`"),
        (_over(lambda h, x: jax.debug.print("{}", h) or h), "side effect"),
        (_over(_branching), "every branch"),
        (_writing, "indexes a large array"),
        (_matrices, "matrix products"),
        (lambda: lax.associative_scan(lambda a, b: jnp.sort(a + b), WIDE), "`sort`"),
        (lambda: lax.associative_scan(jnp.maximum, WIDE), "how steps are grouped"),
        (lambda: jnp.cumsum(WIDE[:9]), "fewer than 65,536 elements"),
        (lambda: jnp.cumsum(WIDE.reshape(-1, 2), 1), "fewer than 32 steps"),
    ],
)
def test_what_might_be_slower_is_left_to_jax(function, cause):
    (entry,) = jaxscan.explain(function)
    assert (entry.kind, entry.called_at.split(":")[0]) == ("fallback", __file__)
    assert cause in entry.reason
    assert "jaxscan" not in jax.jit(function).lower().as_text()


@pytest.mark.parametrize("width", [3, 1024])
def test_the_step_is_traced_no_more_often(width):
    traced = []

    def counting(step, *arguments):
        return lax.scan(lambda *args: traced.append(1) or step(*args), *arguments)

    jax.make_jaxpr(lambda x: filtered(x, counting))(WIDE[:, :width])
    assert traced == [1]


def test_outside_jit_a_call_must_repay_its_kernel_alone(monkeypatch):
    break_loop_kernels(monkeypatch, pytest.fail)
    for _ in range(2):
        np.testing.assert_array_equal(filtered(WIDE), filtered(WIDE, stock(lax, "scan")))


@pytest.mark.parametrize("compiler", ["/absent", "false"])
def test_with_no_working_compiler_it_is_silent(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert kinds(lambda x: filtered(x), WIDE) == ["fallback"]


def test_a_fault_of_jaxscan_does_not_stop_the_program(monkeypatch):
    def program(scan):
        return jax.grad(lambda xs: filtered(xs, scan).sum())

    break_loop_kernels(monkeypatch, lambda message: {}[message])
    assert_near(jax.jit(program(None))(WIDE), jax.jit(program(stock(lax, "scan")))(WIDE))
    assert all("KeyError" in x.reason for x in jaxscan.explain(program(None), WIDE))


def test_a_scan_inside_a_loop_goes_into_its_kernel():
    def nested(xs):
        return lax.scan(lambda h, x: (filtered(h + x, inner),) * 2, xs[0], xs)

    def inner(step, start, xs):
        return None, jnp.cumsum(step(start[None], xs)[0], 0)

    assert kinds(nested, WIDE.reshape(256, 4, 256)) == ["generated"]


def test_other_interpreters_see_only_jax():
    def kernel(x, out):
        out[...] = jnp.cumsum(x[...], 1)

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(WIDE.shape, WIDE.dtype), interpret=True)
    assert "jaxscan" not in str(jax.make_jaxpr(call)(WIDE))
    checked = checkify.checkify(filtered, checkify.float_checks)
    assert "nan generated" in jax.jit(checked)(WIDE * np.inf)[0].get()


def test_checkify_sees_inside_function_that_was_already_traced():
    for function, primitive in ((filtered, "mul"), (lambda x: lax.cummax(x), "cummax")):
        jitted = jax.jit(function)
        assert "jaxscan" in str(jitted.trace(WIDE).jaxpr)
        error, _ = checkify.checkify(jitted, checkify.nan_checks)(WIDE * np.nan)
        assert f"nan generated by primitive: {primitive}" in error.get()


def test_collective_in_custom_vjp():
    average = jax.custom_vjp(lambda x: x)
    average.defvjp(lambda x: (x, None), lambda _, cotangent: (lax.pmean(cotangent, "batch"),))

    def compute_gradients(scan):
        def scan_with_average(step, *arguments):
            return scan(lambda h, x: step(average(h), x), *arguments)

        gradient = jax.grad(lambda rate: filtered(rate * WIDE, scan_with_average).mean())
        return jax.jit(jax.vmap(gradient, axis_name="batch"))(jnp.array([1.0, 2.0]))

    assert_near(compute_gradients(lax.scan), compute_gradients(stock(lax, "scan")))


def test_explain_reports_stock_derivative_of_cumulative_function():
    assert kinds(jax.grad(lambda x: lax.cummax(x).sum()), WIDE) == ["fallback"]


@pytest.mark.parametrize(
    ("combine", "kind"),
    [
        (lambda p, a, b: (a * p[0] + b * p[0]) * p[1], "fallback"),
        (lambda p, a, b: a + 0.999 * b + a * b / 64, "fallback"),
        (lambda p, a, b: (a + b + lax.stop_gradient(a + b)) / 2, "fallback"),
        (lambda p, a, b: a + b + p[1] * a * b / 64, "generated"),
        (lambda p, a, b: jnp.square(jnp.sqrt(a) + jnp.sqrt(b)), "generated"),
    ],
    ids=["closure", "not associative", "stop_gradient", "associative", "positive"],
)
def test_associative_scan_does_not_depend_on_grouping(combine, kind):
    def compute_loss(scan, parameters, xs):
        return scan(functools.partial(combine, parameters), xs)[-1].mean()

    arguments = np.float32([2, 0.5]), 1 + np.abs(WIDE.reshape(64, -1)) / 8
    actual, expected = (
        jax.jit(jax.value_and_grad(functools.partial(compute_loss, scan), (0, 1)))(*arguments)
        for scan in (lax.associative_scan, stock(lax, "associative_scan"))
    )
    assert_near(actual, expected)
    assert kinds(functools.partial(compute_loss, lax.associative_scan), *arguments) == [kind]


def test_associative_combines_keep_their_kernels():
    def add_in_segments(a, b):
        return jnp.where(b[1], b[0], a[0] + b[0] + a[0] * b[0]), a[1] | b[1]

    def scan_all(x):
        return (
            lax.associative_scan(jnp.matmul, x.reshape(-1, 2, 2)),
            lax.associative_scan(add_in_segments, (x, x > 0)),
            lax.associative_scan(lambda a, b: a + b + a * b, x.astype(jnp.bfloat16)),
            lax.associative_scan(lambda a, b: a + b + a * b, x.astype(jnp.uint32)),
        )

    mesh = jax.make_mesh((2,), ("lines",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(scan_all, mesh=mesh, in_specs=jax.P("lines"), out_specs=jax.P("lines"))
    for function in (scan_all, sharded):
        jaxpr = jax.make_jaxpr(function)(np.tile(WIDE, (4, 1)))
        assert str(jaxpr).count("jaxscan_associative") == 4


def test_a_sharded_axis_is_not_gathered():
    mesh = jax.make_mesh((4,), ("steps",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(WIDE, jax.NamedSharding(mesh, jax.P("steps")))
    for function in (lambda x: jnp.cumsum(x, 0), lambda x: lax.associative_scan(jnp.add, x)):
        assert kinds(function, x) == ["fallback"]


def test_a_scan_that_is_evaluated_while_tracing():
    with jax.ensure_compile_time_eval():
        for scan in (lax.scan, jaxscan.scan):
            assert scan(lambda total, x: (total + x, None), 0.0, np.ones(40, "f"))[0] == 40


def test_the_reference_and_jaxs_own_functions_are_not_patched():
    workload = WORKLOADS["kalman, 4 states"]
    data = workload.data()
    assert not kinds(gradient(workload.on(jaxscan.reference.scan), data), *data)
    assert not kinds(lambda x: jaxscan.reference.cumsum(x, 0), WIDE)
    assert not kinds(lambda p: jax.random.choice(jax.random.key(0), p.size, p=p), WIDE.ravel())


def test_an_export_has_no_kernel():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1024"), "f")
    for given in (WIDE, spec):
        exported = jax.export.export(jax.jit(lambda x: jnp.cumsum(filtered(x), 1)))(given)
        assert "@jaxscan" not in exported.mlir_module()


def test_each_function_looks_like_jaxs():
    for place, original in zip(PLACES, STOCK, strict=True):
        function = getattr(*place)
        assert inspect.signature(function) == inspect.signature(original)
        assert (function.__name__, function.__doc__) == (original.__name__, original.__doc__)
        assert pickle.loads(pickle.dumps(function)) is function
    assert "reduce_window" in jnp.cumsum.lower(WIDE).as_text()
