"""`scan` takes, returns and refuses what `lax.scan` does, and says when it has no kernel."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from benchmarks.workloads import gradient
from jaxscan import Schedule
from tests.support.loops import SMALL, check, check_workload, normal
from tests.support.requirements import need_empty_shards
from tests.support.tolerance import assert_close, assert_same


def running_sum(total, x):
    return total + x, total


CALLS = {
    "a Python scalar becomes the step's type": (running_sum, 0, np.ones(3, np.float16)),
    "weak types stay weak": (lambda c, _: (c + 1, c * 0.5), 0, None, 3),
    "no carry": (lambda c, x: (c, x * 2), None, np.arange(3)),
    "a carry and an x that are passed through": (lambda c, x: (c, x), 1.5, np.arange(3)),
    "no results": (lambda c, x: (c, None), (), np.arange(3)),
    "no steps": (running_sum, np.ones(2, "f"), np.ones((0, 2), "f")),
    "one step": (running_sum, np.ones(2, "f"), np.ones((1, 2), "f")),
    "an empty leaf": (running_sum, np.ones(0, "f"), np.ones((3, 0), "f")),
    "constant results": (lambda c, x: (2.0, jnp.arange(3)), 1.0, None, 2),
    "a weak closure": (lambda c, _, weak=jnp.full(3, 9): (c, weak * 1), 0, None, 2),  # noqa: B008
    "reverse and unroll": (running_sum, 0, np.arange(5), 5, True, 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_have_the_same_types(module, name):
    ours, theirs = module.scan(*CALLS[name]), lax.scan(*CALLS[name])
    assert_close(*jax.tree.map(jnp.asarray, (ours, theirs)))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@pytest.mark.parametrize(
    "arguments",
    [
        (running_sum, 0.0),
        (running_sum, 0.0, np.ones(3), 4),
        (running_sum, 0.0, (np.ones(3), np.ones(4))),
        (running_sum, 0.0, 1.0),
        (running_sum, np.float32(0), np.ones((3, 2))),
        (lambda c, x: c, 0.0, np.ones(3)),
        (lambda c, x: ((c, c), x), 0.0, np.ones(3)),
        (running_sum, 0.0, np.ones(3), None, False, -1),
    ],
)
def test_it_refuses_in_the_same_words(module, arguments):
    with pytest.raises((TypeError, ValueError, IndexError)) as theirs:
        lax.scan(*arguments)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value)[:40])):
        module.scan(*arguments)


def test_with_jit_disabled_the_step_sees_values():
    seen = []
    with jax.disable_jit():
        jaxscan.scan(lambda c, x: (c, seen.append(int(x))), None, np.arange(3))
    assert seen == [0, 1, 2]


def test_a_closure_is_no_part_of_the_kernel():
    def source(rate, length):
        def function(xs):
            return jaxscan.scan(lambda h, x: (rate * h + x, h), jnp.zeros(40), xs)

        return jaxscan.explain(function, np.ones((length, 40), "f"))[0].source

    assert source(jnp.float32(0.5), 100) == source(jnp.float32(0.7), 3000)


def _indexed(scan, data, gains, absent, offset):
    """It reads its inputs by the step's number, and has some that are empty."""

    def step(carry, t):
        h, nothing = carry
        following = jnp.take(data, jnp.minimum(t + 1, len(data) - 1), axis=0)
        h = gains[t % 2] * h + data[t] * following + offset @ absent[t] + nothing.sum()
        return (h, absent[t]), (h, nothing)

    return scan(step, (data[0], absent[0]), jnp.arange(len(data)))


@pytest.mark.slow_when_emulated
def test_an_array_that_is_read_by_step_is_an_x(generating):
    def arrays(length):
        return normal(length, 3), normal(2, 3) / 2, normal(length, 0), normal(3, 0)

    def mapped(scan, data, *others):
        return jax.vmap(lambda data: _indexed(scan, data, *others))(jnp.stack([data, -data]))

    check(_indexed, *arrays(40), reverse=True)
    check(mapped, *arrays(40), modes=("jvp",))
    # A kernel could not hold the longer array, let alone have the same source for it.
    function = functools.partial(_indexed, jaxscan.scan)
    short, long = (jaxscan.explain(function, *arrays(n))[0] for n in (40, 300_000))
    assert short.source == long.source is not None


def _printing(h, x):
    jax.debug.callback(lambda _: None, x)
    return h + x, h


def _halving(h, x):
    return lax.while_loop(lambda z: z.sum() > 1, lambda z: z / 2, h + x), h


def _other_generator(h, x):
    return h + jax.random.uniform(jax.random.key(h[0].astype(int), impl="rbg")), h


@pytest.mark.parametrize(
    ("step", "width", "cause"),
    [
        (lambda h, x: (jnp.sort(h + x), h), 3, r"`sort` \(test_arguments.py:\d+\).*use `argmax`"),
        (_printing, 3, "side effect"),
        (_halving, 3, "`while_loop`.*fixed number of iterations"),
        (lambda h, x: (jax.random.gamma(jax.random.key(0), h * h), h), 3, "`gamma`.* key<fry>"),
        (_other_generator, 3, "key<rbg>"),
        (lambda h, x: (jax.nn.softmax(h + x), h), 300_000, "300,000 scalars that interact"),
        (
            lambda h, x: (lax.fori_loop(0, 1000, lambda _, h: jnp.tanh(h * h + x) / 2, h), h),
            3,
            "limit",
        ),
    ],
)
def test_a_step_with_no_kernel_warns_once(step, width, cause):
    arrays = normal(width), normal(4, width)
    with pytest.warns(jaxscan.FallbackWarning, match=cause) as caught:
        results = [jaxscan.scan(step, *arrays) for _ in range(2)]
    assert len(caught) == 1
    assert_close(results[1], lax.scan(step, *arrays))
    (entry,) = jaxscan.explain(functools.partial(jaxscan.scan, step), *arrays)
    assert entry.kind == "fallback"
    assert re.search(cause, entry.reason)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_side_effect_of_a_derivative_happens_once_a_step(kind):
    seen = []

    def logged(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x)
        return x

    if kind == "jvp":
        tap = jax.custom_jvp(lambda x: x)
        tap.defjvp(lambda xs, dxs: (logged(xs[0]), dxs[0]))
    else:
        tap = jax.custom_vjp(lambda x: x)
        tap.defvjp(lambda x: (x, None), lambda _, cotangent: (logged(cotangent),))

    def last(x):
        return jaxscan.scan(lambda h, _: (2 * tap(h), None), x, length=3)[0]

    with pytest.warns(jaxscan.FallbackWarning, match="side effect"):
        assert jax.jit(jax.grad(last))(1.0) == 8
    jax.effects_barrier()
    assert sorted(seen) == ([1, 2, 4] if kind == "jvp" else [2, 4, 8])


def test_empty_operands_and_known_indices_keep_their_sharding(request):
    need_empty_shards()
    request.getfixturevalue("generated")  # Its teardown would fail after a skip.
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))

    def run(scan, indices, x):
        def step(h, x):
            return h + x[0] + x[1].sum(), (x[1], 2 * indices)

        return scan(step, x[0], (x, x[:, :0]))

    with jax.set_mesh(mesh):
        x, indices = jax.device_put((normal(5, 8), np.arange(8)), (jax.P(None, "a"), jax.P("a")))
        ours, theirs = (
            (
                jax.jit(functools.partial(run, scan, indices))(x),
                jax.shard_map(lambda x, scan=scan: run(scan, 1, x)[0], out_specs=jax.P("a"))(x),
            )
            for scan in (jaxscan.scan, lax.scan)
        )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(*jax.device_get((ours, theirs)))


def _dense(scan, weights, xs):
    return scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, jnp.zeros_like(xs[0]), xs)[1]


def test_what_xla_runs_faster_goes_there_silently():
    data = normal(600, 600) / 16, normal(5, 8, 600)
    ours, theirs = (functools.partial(_dense, scan) for scan in (jaxscan.scan, lax.scan))
    assert_same(gradient(ours, data), gradient(theirs, data), *data)
    (entry,) = jaxscan.explain(ours, *data)
    assert entry.kind == "fallback"
    assert "XLA runs large matrix products faster" in entry.reason


@pytest.mark.parametrize("reverse", [False, True])
def test_with_no_compiler_the_gradient_is_still_right(monkeypatch, reverse):
    monkeypatch.setenv("CXX", "no-such-compiler")
    workload = SMALL["mamba"]
    data, scans = workload.data(), (jaxscan.scan, lax.scan)
    ours, theirs = (
        gradient(workload.on(functools.partial(x, reverse=reverse)), data) for x in scans
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(ours, theirs, *data)
    assert ["CXX names no program" in str(x.message) for x in caught] == [True]


def test_a_collective_over_vmap_falls_back():
    def function(scan, xs):
        return scan(lambda h, x: (lax.psum(h + x, "lines"), h), 0.0, xs)

    ours, theirs = (
        jax.vmap(functools.partial(function, x), axis_name="lines")
        for x in (jaxscan.scan, lax.scan)
    )
    with pytest.warns(jaxscan.FallbackWarning, match="axis of vmap"):
        assert_same(ours, theirs, normal(3, 4))


def test_explain_shows_the_batch_axes_the_state_and_the_chunk():
    workload = SMALL["mamba"]
    data = workload.data()
    forward, backward = jaxscan.explain(gradient(workload.on(jaxscan.scan), data), *data)
    assert forward.view == backward.view == ((2, "lines"), (70, "lines"), (41, "steps"))
    assert (forward.state, forward.schedule.tile) == (4, 16)
    assert "4 coupled scalars" in str(forward)
    assert "replayed from the chunk's checkpoint" in backward.loops


def test_autotune_leaves_a_loop_alone():
    (tuning,) = jaxscan.autotune(functools.partial(jaxscan.scan, running_sum, 0.0), normal(9))
    assert "only a schedule that it is given" in tuning.skipped


@pytest.mark.parametrize("schedule", [Schedule(tile=1, vector=1), Schedule(tile=35, vector=64)])
def test_a_schedule_sets_the_chunk_and_the_group(generated, schedule):
    workload = SMALL["mamba"]
    check_workload(workload, schedule=schedule)
    function = workload.on(functools.partial(jaxscan.scan, schedule=schedule))
    planned = jaxscan.explain(function, *workload.data())[0].schedule
    assert (planned.tile, planned.vector) == (schedule.tile, schedule.vector)


@pytest.mark.parametrize(
    ("dtype", "schedule", "vector"), [("float64", None, 8), ("float32", Schedule(vector=8), 16)]
)
def test_a_group_is_at_least_one_vector(generated, x64, dtype, schedule, vector):
    def decay(scan, rate, xs):
        return scan(lambda h, x: (jnp.tanh(rate * h + x), h), xs[0], xs)

    data = np.array(0.9, dtype), normal(40, 13).astype(dtype)
    check(decay, *data, schedule=schedule)
    function = functools.partial(decay, functools.partial(jaxscan.scan, schedule=schedule))
    assert jaxscan.explain(function, *data)[0].schedule.vector == vector


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (Schedule("chained"), "steps in order"),
        (Schedule(lanes="steps"), "steps in order"),
        (Schedule(family="rows"), "one family"),
        (Schedule(tile=2**20), "up to 65,536 steps"),
        (Schedule(vector=3), "vector must be 1 or 8 or 16 or 32 or 64"),
    ],
)
def test_an_illegal_schedule_is_refused(schedule, cause):
    with pytest.raises(ValueError, match=f"scan: .* is illegal here: .*{cause}"):
        jaxscan.scan(running_sum, 0.0, normal(3), schedule=schedule)


def test_the_number_of_threads_changes_no_bit(generated):
    workload = SMALL["mamba"].resized(channels=600)
    data = workload.data()

    def bits(threads):
        function = workload.on(functools.partial(jaxscan.scan, schedule=Schedule(threads=threads)))
        return [np.asarray(x).tobytes() for x in jax.jit(gradient(function, data))(*data)]

    assert bits(1) == bits(3) == bits(4)


def test_a_step_that_is_mostly_a_large_branch_is_left_to_xla():
    def step(state, t):
        def solve(x):
            return jnp.linalg.solve(jnp.eye(48) + jnp.diag(x * x), x)

        return lax.cond(t % 100 == 0, solve, lambda x: x, 0.9 * state), None

    arrays = normal(48), np.arange(200)
    (entry,) = jaxscan.explain(functools.partial(jaxscan.scan, step), *arrays)
    assert "every branch" in entry.reason
    assert_close(jaxscan.scan(step, *arrays), lax.scan(step, *arrays))
