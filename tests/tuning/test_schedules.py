"""`Schedule`: the value, and that every legal one gives the right result."""

import dataclasses
import functools
import pickle
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jaxscan_native import cpu
from numpy.testing import assert_array_equal

import jaxscan
from benchmarks.layers import gated_layer
from jaxscan import Schedule
from tests.support import problems, reductions
from tests.support.custom import affine, elements, loop, matrix, normal
from tests.support.internals import IllegalSchedule, dispatch
from tests.support.meshes import mesh_of
from tests.support.problems import Problem, sums_of
from tests.support.tolerance import assert_close, assert_same, expect
from tests.support.transforms import expect_derivatives, with_derivatives
from tools import backends

FULL = Schedule("two_pass", 512, "lines", 64, 4, 2)


@pytest.fixture(params=backends.platforms(), ids=lambda backend: backend.name)
def platform(request):
    with backends.running_on(request.param):
        yield request.param


def test_it_is_a_value():
    assert Schedule(tile=np.int64(8)) == Schedule(tile=8) != Schedule()
    assert len({FULL, dataclasses.replace(FULL), pickle.loads(pickle.dumps(FULL))}) == 1
    assert eval(repr(FULL)) == FULL
    with pytest.raises(dataclasses.FrozenInstanceError):
        FULL.tile = 1


@pytest.mark.parametrize(
    "schedule", [Schedule(), Schedule(tile=np.int32(3)), FULL, Schedule(family="rows")]
)
def test_json_round_trip(schedule):
    assert Schedule.from_json(schedule.to_json()) == schedule


def test_json_of_version_1():
    text = (
        '{"version": 1, "strategy": "two_pass", "tile": 512, "lanes": "lines", "threads": 64, '
        '"vector": 4, "unroll": 2}'
    )
    assert Schedule.from_json(text) == FULL


def test_json_has_the_current_version():
    assert Schedule(tile=256).to_json() == '{"version": 2, "tile": 256}'
    assert Schedule(family="panels").to_json() == '{"version": 2, "family": "panels"}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        (b"\xff", "not JSON"),
        ("[1]", "format version"),
        ('{"tile": 4}', "format version"),
        ('{"version": 3}', "version 3.*Upgrade"),
        ('{"version": 1, "size": 4}', "size"),
        ('{"version": 1, "tile": "4"}', "tile must be an integer"),
    ],
)
def test_bad_json(text, message):
    with pytest.raises(ValueError, match=f"Schedule.from_json: .*{message}"):
        Schedule.from_json(text)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"strategy": "fast"}, ValueError),
        ({"lanes": 4}, ValueError),
        ({"tile": 0}, ValueError),
        ({"tile": 2**31}, ValueError),
        ({"unroll": 33}, ValueError),
        ({"threads": 2.0}, TypeError),
        ({"vector": True}, TypeError),
    ],
)
def test_bad_fields(fields, error):
    with pytest.raises(error, match=f"Schedule: {next(iter(fields))} must be"):
        Schedule(**fields)


CALLS = {
    **{name: lambda m, name=name: getattr(m, name) for name in problems.FUNCTIONS[:-1]},
    "linear_recurrence": lambda m: lambda x, **more: m.linear_recurrence(x, x, **more),
    "reduce": lambda m: functools.partial(m.reduce, op="max"),
    "associative_scan": lambda m: functools.partial(m.associative_scan, lambda x, y: x + y + 1),
    "associative_reduce": lambda m: functools.partial(m.associative_reduce, jnp.add),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_function_takes_one(native, name):
    ours, reference = CALLS[name](jaxscan), CALLS[name](jaxscan.reference)
    x, schedule = normal(500) / 3, Schedule("two_pass", tile=32)
    jitted = jax.jit(lambda x, schedule: ours(x, schedule=schedule))  # It need not be static.
    assert_close(jitted(x, schedule), expect(functools.partial(reference, schedule=schedule), x))
    (entry,) = jaxscan.explain(jitted, x, schedule)
    assert (entry.schedule.strategy, entry.schedule.tile, entry.origin) == ("two_pass", 32, "given")
    for function in (ours, reference):
        with pytest.raises(TypeError, match=f"{name}: schedule must be a jaxscan.Schedule"):
            function(x, schedule="serial")


def draw_schedule(generator, backend):
    on_cpu = backend == backends.default()
    values = {
        "strategy": ["serial", "chained", "two_pass"],
        "tile": [1, 2, 5, 16, 33, 100, 256, 1000, 5000],
        "lanes": ["steps", "lines"],
        "threads": [1, 2, 3, 7] if on_cpu else [32, 64, 96, 256],
        "vector": [2, 4, 8, 16] if on_cpu else [1, 2, 4, 8],
    }
    chosen = {name: generator.choice(choices) for name, choices in values.items()}
    return Schedule(**{n: x for n, x in chosen.items() if generator.random() < 0.6})


def try_schedules(check, generator, backend, count, compiles=False, **fixed):
    """Calls `check` with `count` legal schedules. Unless `compiles`, they were built ahead."""
    legal = 0
    for _ in range(100 * count):
        schedule = dataclasses.replace(draw_schedule(generator, backend), **fixed)
        with pytest.MonkeyPatch.context() as patch:
            if not compiles:
                patch.setattr(dispatch, "_compile", refuse)
            try:
                check(schedule=schedule)
            except IllegalSchedule:
                continue
            except AssertionError as error:
                error.add_note(str(schedule))
                raise
        if (legal := legal + 1) == count:
            return
    pytest.fail(f"only {legal} schedules were legal")


def refuse(*_):
    raise IllegalSchedule


SHAPES = [
    (1, 3001, 1),
    (5, 700, 1),
    (300, 7, 1),
    (2, 900, 2),
    (3, 333, 3),
    (2, 130, 45),
    (9, 2, 70),
]


def draw_problem(generator, shapes=SHAPES):
    function = generator.choice(problems.FUNCTIONS)
    dtypes = ("float32", "float32", "float64", "bfloat16", "int32", "complex64")
    flags = ("reverse", "exclusive", "initial", "resets", "final", "indices")
    return Problem(
        function,
        generator.choice(shapes),
        1,
        generator.choice([dtype for dtype in dtypes if dtype in problems.dtypes_of(function)]),
        thin=generator.choice([(), (), (0,), (2,)]),
        **{flag: generator.random() < 0.4 for flag in flags},
    )


def check_scan(problem, schedule):
    """Within a tile steps are added in a plain loop, so a long one rounds more than the default."""
    expected = problems.by_loop(problem)
    tolerance = {"bfloat16": 2**-7, "float64": 1e-12, "int32": 0}.get(problem.dtype, 2e-5)
    exact = problem.function in problems.EXTREMA
    assert_close(problem.run(jaxscan, schedule=schedule), expected, 0 if exact else tolerance)


@pytest.mark.parametrize("seed", range(16))
def test_random_schedules_of_scans(platform, seed):
    generator = random.Random(seed)
    try_schedules(functools.partial(check_scan, draw_problem(generator)), generator, platform, 8)


@pytest.mark.parametrize("op", reductions.OPS)
def test_random_schedules_of_reductions(platform, op):
    generator = random.Random(op)
    for shape, axes in (((70, 3, 21, 2), (0, 2)), ((5, 900), (1,)), ((150, 37), (0,))):
        check = functools.partial(reductions.check, reductions.draw(op, shape), op, [axes])
        try_schedules(check, generator, platform, 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.optimised
@pytest.mark.ci
def test_random_schedules_that_are_compiled(platform, seed):
    generator = random.Random(100 + seed)
    check = functools.partial(check_scan, draw_problem(generator, SHAPES[2 * seed :][:2]))
    try_schedules(check, generator, platform, 1, compiles=True, unroll=(2, 3, 8)[seed])


def test_a_reduction_that_is_compiled(platform):
    x = reductions.draw("norm2", (9, 700))
    reductions.check(x, "norm2", [(0,), (1,)], schedule=Schedule(unroll=3))


@pytest.mark.parametrize("function", ["linear_recurrence", "cumlogsumexp"])
def test_lanes_turn_in_long_rows(native, function):
    """The first is built to scan within registers, and the second to transpose."""
    problem = Problem(function, (3, 2100), 1, reverse=True, initial=True, resets=True, final=True)
    for lanes in ("steps", "lines"):
        check_scan(problem, Schedule(lanes=lanes))


def test_random_schedules_of_a_combine(generating):
    elems = elements("matrix recurrence", 700)
    expected = expect_derivatives(functools.partial(loop, matrix), (elems,), ["vjp"])

    def check(schedule):
        scan = functools.partial(jaxscan.associative_scan, matrix, schedule=schedule)
        assert_close(with_derivatives(scan, (elems,), ["vjp"]), expected, 2e-5)

    generator = random.Random(0)
    try_schedules(check, generator, generating, 6)
    try_schedules(check, generator, generating, 1, compiles=True, unroll=2, vector=None, lanes=None)


def test_a_combine_in_narrower_vectors(generated):
    elems = elements("matrix recurrence", 700)
    scan = functools.partial(jaxscan.associative_scan, matrix, schedule=Schedule(vector=4))
    assert jaxscan.explain(scan, elems)[0].schedule.vector == 4
    assert_close(scan(elems), expect(functools.partial(loop, matrix), elems), 2e-5)


def test_random_schedules_under_fuse(generating):
    operands = normal(2, 300, 40), normal(2, 300, 40, seed=1), normal(40)
    expected = expect(gated_layer, *operands)

    def check(schedule):
        recurrence = functools.partial(jaxscan.linear_recurrence, schedule=schedule)
        layer = jaxscan.fuse(functools.partial(gated_layer, recurrence=recurrence))
        assert_close(layer(*operands), expected)

    try_schedules(check, random.Random(0), generating, 5, vector=None)


def test_every_field_changes_what_runs(platform):
    on_cpu = platform == backends.default()
    x = normal(4, 3000, 2) if on_cpu else normal(2, 600, 64)

    def run(**fields):
        function = functools.partial(jaxscan.cumsum, axis=1, schedule=Schedule(**fields))
        return jaxscan.explain(function, x)[0], jax.jit(function).lower(x).as_text(), function(x)

    default, program, expected = run()
    changes = {"strategy": "two_pass", "tile": 40, "unroll": 2}
    changes |= {"lanes": "lines", "threads": 3} if on_cpu else {"lanes": "steps", "threads": 64}
    if not on_cpu or len(cpu.instruction_sets()) > 1:
        changes["vector"] = 4 if on_cpu else 1
    for name, value in changes.items():
        before = cpu.calls()
        entry, text, result = run(**{name: value})
        assert getattr(default.schedule, name) != value == getattr(entry.schedule, name)
        assert text != program
        assert (entry.source is not None) == (name == "unroll")
        assert_close(result, sums_of(x, 1))
        if on_cpu:  # Each instruction set counts its own calls.
            assert (cpu.calls() == before) == (name == "vector")
        if name in ("tile", "lanes"):  # They regroup the sum.
            assert not np.array_equal(result, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_planners_schedule_can_be_given(platform, shape):
    x = normal(*shape)
    for function in (jaxscan.cumsum, functools.partial(jaxscan.reduce, op="sum")):
        call = functools.partial(function, axis=1)
        (entry,) = jaxscan.explain(call, x)
        given = functools.partial(call, schedule=entry.schedule)
        assert jaxscan.explain(given, x)[0].schedule == entry.schedule
        assert_close(given(x), expect(call, x))


@pytest.mark.parametrize(
    ("platform", "shape", "fields", "reason"),
    [
        ("cpu", (999, 1), {"tile": 1}, r"less than the \d+ steps in a vector"),
        ("cpu", (10**5, 64), {"tile": 10**5}, "tile is at most 4096"),
        ("cpu", (999, 64), {"lanes": "steps"}, "lanes cannot take steps"),
        ("cpu", (3, 1), {"lanes": "lines"}, "lanes can take lines"),
        ("cpu", (999, 1), {"threads": 65}, "threads is at most 64"),
        ("cpu", (999, 1), {"vector": 3}, "vector must fill a register"),
        ("cpu", (999, 1), {"vector": 64}, "vector must fill a register"),
        ("cpu", (999, 1), {"family": "rows"}, "only CUDA has that family"),
        ("cuda", (999, 9), {"family": "rows"}, "up to 32 bytes in all"),
        ("cuda", (999, 1), {"family": "row_reductions"}, "only built-in reductions"),
        ("cuda", (1, 9), {"family": "panels"}, "several steps"),
        ("cuda", (999, 1), {"family": "rows", "strategy": "chained"}, "cannot be chained"),
        ("cuda", (999, 1), {"family": "rows", "tile": 300}, "has one of 256"),
        ("cuda", (999, 1), {"family": "rows", "threads": 96}, "32, 64, 128 or 256"),
        ("cuda", (999, 1), {"family": "rows", "lanes": "lines"}, "lanes take steps"),
        ("cuda", (999, 1), {"family": "rows", "vector": 2}, "vector is 4"),
        ("cuda", (999, 1), {"family": "rows", "unroll": 2}, "only the general kernel"),
        ("cuda", (999, 1), {"threads": 50}, "multiple of 32"),
        ("cuda", (10**6, 1), {"tile": 10**5}, "48 KiB"),
        ("cuda", (10**6, 1), {"tile": 10**5, "threads": 32}, "such a tile"),
        ("cuda", (9999, 64), {"tile": 384, "lanes": "lines"}, "such a tile"),
        ("cuda", (999, 1), {"vector": 2}, "vector must be 1, or 4"),
        ("cuda", (999, 1), {"lanes": "lines"}, "lanes can take lines"),
    ],
)
def test_illegal_schedules(platform, shape, fields, reason):
    backend = backends.default() if platform == "cpu" else backends.Emulator()
    schedule = Schedule(**fields)
    function = functools.partial(jaxscan.cumsum, axis=0, schedule=schedule)
    message = f"cumsum: {re.escape(str(schedule))} is illegal here: .*{reason}"
    for transform in (lambda f: f, jax.jit, jaxscan.fuse, lambda f: lambda x: jax.vjp(f, x)):
        with backend.active(), pytest.raises(ValueError, match=message):
            transform(function)(np.ones(shape, np.float32))


def test_more_tiles_than_a_launch_takes():
    function = functools.partial(jaxscan.cumsum, schedule=Schedule(tile=1))
    with backends.Emulator().active(), pytest.raises(ValueError, match=r"illegal.*too many tiles"):
        jaxscan.explain(function, jax.ShapeDtypeStruct((2**16, 2**16), np.float32), 1)


def test_a_reduction_on_the_cpu_cannot_be_chained():
    with pytest.raises(ValueError, match=r"reduce, sum: .*cannot be chained"):
        jaxscan.reduce(normal(99), "sum", schedule=Schedule("chained"))


def test_derivatives_follow_it(native):
    def loss(a, b, module=jaxscan):
        return (module.linear_recurrence(a, b, schedule=Schedule("two_pass", 64)) ** 2).sum()

    a, b = normal(900) / 2, normal(900, seed=1)
    entries = jaxscan.explain(jax.grad(loss, (0, 1)), a, b)
    assert [(e.schedule.strategy, e.schedule.tile) for e in entries] == [("two_pass", 64)] * 2
    modules = jaxscan, jaxscan.reference
    assert_same(*(jax.grad(functools.partial(loss, module=m), (0, 1)) for m in modules), a, b)


@pytest.mark.parametrize("strategy", ["serial", "chained", "two_pass"])
@pytest.mark.parametrize("spec", [P("x", None), P(None, "x")], ids=str)
@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_on_several_devices(native, strategy, spec, style):
    mesh = mesh_of((4,), style)
    a, b = normal(8, 400) / 2, normal(8, 400, seed=1)
    schedule = Schedule(strategy, tile=32, threads=3)
    scan = jax.jit(
        lambda *elems: jaxscan.associative_scan(affine, elems, axis=1, schedule=schedule)
    )
    sharded = jax.device_put((a, b), jax.NamedSharding(mesh, spec))
    assert_close(scan(*sharded), expect(functools.partial(loop, affine, axis=1), (a, b)))
    assert jaxscan.explain(scan, *sharded)[-1].schedule.strategy == strategy


def test_with_no_compiler(native, monkeypatch):
    monkeypatch.setenv("CXX", "/absent")
    x = np.arange(77, dtype=np.int32)
    assert_array_equal(jaxscan.cumsum(x, schedule=Schedule("chained", 16, vector=4)), x.cumsum())
    with pytest.warns(jaxscan.FallbackWarning, match="leaves unroll.*needs a C..20 compiler"):
        assert_array_equal(jaxscan.cumsum(x, schedule=Schedule(unroll=5)), x.cumsum())
