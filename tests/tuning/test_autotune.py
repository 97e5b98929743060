"""`autotune`: the search, and the schedules that it stores.

A made-up clock decides the winners, so that nothing here depends on this machine's speed.
"""

import concurrent.futures
import functools
import json
import random
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxscan
from benchmarks.layers import gated_layer
from jaxscan import Schedule, explain
from tests.support.custom import elements, loop, matrix, normal, top_two
from tests.support.internals import candidates, machine, search, store
from tests.support.meshes import mesh_of
from tests.support.problems import sums_of
from tests.support.processes import python
from tests.support.tolerance import assert_close, expect
from tools import backends

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = normal(300, 40)
WINNER = Schedule("two_pass")
ONE_FIELD = 24  # Trials that cover every change of one field.
autotune = functools.partial(jaxscan.autotune, trials=ONE_FIELD, progress=False)


def scan(x):
    return jaxscan.cumsum(x, 0)


def rig(patch, winner=WINNER):
    patch.setattr(search.Runner, "seconds", lambda self, _: 1 - (self.schedule == winner) / 2)
    patch.setattr(candidates, "_UNROLLS", ())


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """Gives the test a folder of its own for schedules. It still shares the compiled kernels."""
    monkeypatch.setattr(store, "_folder", lambda: tmp_path / "schedules")
    monkeypatch.setattr(store, "_unsaved", {})
    yield tmp_path / "schedules"
    jax.clear_caches()


@pytest.mark.ci
def test_a_real_search(native, monkeypatch, capsys):
    monkeypatch.setattr(candidates, "_UNROLLS", ())
    (tuning,) = report = jaxscan.autotune(scan, X, trials=5)
    assert "cumsum" in capsys.readouterr().err
    assert len(tuning.trials) == 5
    assert all(trial.ratio > 0 and trial.fault is None for trial in tuning.trials)
    assert 0 < tuning.seconds <= tuning.default_seconds
    assert "after 5 trials" in str(report)


@pytest.mark.parametrize("platform", backends.platforms(), ids=lambda backend: backend.name)
def test_replay_in_this_process(platform, monkeypatch):
    rig(monkeypatch)
    jitted, x = jax.jit(scan), normal(3000, 40)
    with backends.running_on(platform):
        jitted(x)
        before = jitted.lower(x).as_text()
        (tuning,) = autotune(jitted, x)
        assert (tuning.schedule, tuning.seconds, tuning.default_seconds) == (WINNER, 0.5, 1)
        assert tuning.path.exists()
        assert jitted.lower(x).as_text() != before
        assert_close(jitted(x), sums_of(x, 0))
        (entry,) = explain(jitted, x)
        assert (entry.origin, entry.schedule.strategy) == ("tuned", "two_pass")

        assert explain(scan, x.reshape(3000, 4, 10))[0].origin == "tuned"  # The same view.
        others = [
            explain(scan, x[1:]),
            explain(scan, x.astype(jnp.bfloat16)),
            explain(jaxscan.cumprod, x, 0),
            explain(functools.partial(jaxscan.cumsum, reverse=True), x, 0),
        ]
        assert [entry.origin for (entry,) in others] == ["planner"] * 4
        (entry,) = explain(functools.partial(jaxscan.cumsum, schedule=Schedule()), x, 0)
        assert entry.schedule == tuning.default


TUNE = """
import pytest, sys, jaxscan
from tests.tuning.test_autotune import X, autotune, rig, scan
rig(pytest.MonkeyPatch())
for width in sys.argv[1:]:
    assert autotune(scan, X[:, :int(width)])[0].path
"""
REPLAY = """
import jax, jaxscan, numpy as np
for width in (20, 30, 40):
    x = np.ones((300, width), np.float32)
    (entry,) = jaxscan.explain(jaxscan.cumsum, x, 0)
    program = jax.jit(lambda x: jaxscan.cumsum(x, 0))
    assert "3, 0, 0, 0, 0" in program.lower(x).as_text()  # The call's schedule.
    assert np.array_equal(program(x), x.cumsum(0))
    print(entry.origin, entry.schedule.strategy)
"""


@pytest.mark.ci
def test_two_processes_tune_at_once_and_a_third_replays(tmp_path):
    run = functools.partial(python, "-c", JAXSCAN_CACHE_DIR=str(tmp_path), JAX_PLATFORMS="cpu")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda widths: run(TUNE, *widths), [(40, 20), (40, 30)]))
    assert len(list((tmp_path / "schedules").iterdir())) == 3
    assert run(REPLAY).splitlines() == ["tuned two_pass"] * 3


@pytest.mark.parametrize(
    ("version", "kernels", "expected"),
    [
        (1, backends.InstructionSet("baseline"), vars(Schedule("chained", 8, "lines", 2, 4))),
        (2, backends.Emulator(), {"family": "panels"}),
    ],
    ids=["1-baseline", "2-emulator"],
)
def test_a_file_of_a_released_version(folder, monkeypatch, version, kernels, expected):
    """Release 0.1 wrote the fixture of version 1, and release 0.2 that of version 2."""
    shutil.copytree(FIXTURES / f"schedules-v{version}", folder)
    monkeypatch.setattr(machine, "processor", lambda: "A processor")
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "gpu", lambda: "A GPU")
    function = functools.partial(jaxscan.linear_recurrence, axis=0, reverse=True)
    a = np.full(40, 0.5, np.float32)
    with backends.running_on(kernels):
        (entry,) = explain(function, a, X)
        assert entry.origin == "tuned"
        assert vars(entry.schedule).items() >= expected.items()
        plain = functools.partial(jaxscan.reference.linear_recurrence, axis=0, reverse=True)
        assert_close(function(a, X), expect(plain, a, X))
        for device in ("processor", "gpu"):
            monkeypatch.setattr(machine, device, lambda: "Another")
        assert explain(function, a, X)[0].origin == "planner"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "not JSON"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace("two_pass", "three_pass"), "holds no schedule"),
        (lambda text: text.replace("300", "301"), "for another call"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone(native, monkeypatch, damage, cause):
    rig(monkeypatch)
    path = autotune(scan, X)[0].path
    path.write_text(damaged := damage(path.read_text()))
    with pytest.warns(RuntimeWarning, match=f"default schedule.*{path.name}.*{cause}"):
        assert_close(scan(X), sums_of(X, 0))
    with pytest.warns(RuntimeWarning, match=cause):
        assert explain(scan, X)[0].origin == "planner"
    with pytest.warns(RuntimeWarning, match=cause):
        assert autotune(scan, X)[0].path is None
    assert path.read_text() == damaged
    assert explain(scan, X)[0].origin == "tuned"  # For this process.


def test_a_stored_schedule_that_is_illegal(native, monkeypatch):
    rig(monkeypatch)
    path = autotune(scan, X)[0].path
    path.write_text(json.dumps(json.loads(path.read_text()) | {"schedule": {"vector": 3}}))
    with pytest.warns(RuntimeWarning, match="default schedule.*vector must fill"):
        assert_close(scan(X), sums_of(X, 0))


def test_a_folder_that_cannot_be_written(folder, monkeypatch):
    rig(monkeypatch)
    folder.write_text("")
    with pytest.warns(RuntimeWarning, match="for this process alone"):
        assert autotune(scan, X)[0].schedule == WINNER
    assert explain(scan, X)[0].origin == "tuned"


def test_noise_wins_nothing(folder, monkeypatch):
    rig(monkeypatch)
    noise = random.Random(0)
    monkeypatch.setattr(search.Runner, "seconds", lambda *_: noise.lognormvariate(0, 0.3))
    (tuning,) = autotune(scan, X)
    assert min(trial.ratio for trial in tuning.trials) < 0.9
    assert tuning.schedule is None
    assert not folder.exists()


def test_an_earlier_winner_must_win_again(monkeypatch):
    rig(monkeypatch)
    default = autotune(scan, X)[0].default
    assert autotune(scan, X, trials=1)[0].schedule == WINNER
    rig(monkeypatch, winner=None)
    assert autotune(scan, X, trials=1)[0].schedule is None
    (entry,) = explain(scan, X)
    assert (entry.origin, entry.schedule) == ("planner", default)


def test_a_family_can_win(monkeypatch):
    winner = Schedule(family="panels")
    rig(monkeypatch, winner)
    with backends.running_on(backends.Emulator()):
        (tuning,) = autotune(scan, X, trials=2)
        assert tuning.trials[0].schedule == tuning.schedule == winner
        assert json.loads(tuning.path.read_text())["version"] == 2
        with backends.on_a_family("cpu"):
            assert_close(scan(X), sums_of(X, 0))


def test_a_wrong_result_cannot_win(monkeypatch):
    rig(monkeypatch)
    right = search.Runner.results
    monkeypatch.setattr(
        search.Runner, "results", lambda self: [x + (self.schedule == WINNER) for x in right(self)]
    )
    (tuning,) = autotune(scan, X)
    assert tuning.schedule is None
    assert [trial.schedule for trial in tuning.trials if trial.fault] == [WINNER]
    assert "rejected" in str(tuning)


def test_a_sum_that_cancels_is_not_taken_for_wrong(monkeypatch):
    rig(monkeypatch, winner=None)
    x = normal(100_000)
    with jax.disable_jit():
        (tuning,) = autotune(jaxscan.reduce, x - x.mean(), "sum")
    assert [trial.fault for trial in tuning.trials] == [None] * ONE_FIELD


def test_the_seed_decides_the_trials(monkeypatch):
    rig(monkeypatch, winner=None)
    first, again, other = (autotune(scan, X, trials=4, seed=seed)[0].trials for seed in (1, 1, 2))
    assert first == again != other


def test_every_kind_of_call(generated, monkeypatch):
    rig(monkeypatch)
    usual = candidates._alternatives
    monkeypatch.setattr(
        candidates, "_alternatives", lambda *args: {"strategy": usual(*args)["strategy"]}
    )
    elems = elements("matrix recurrence", 99)

    @functools.partial(jax.jit, donate_argnums=0)
    def function(x, elems):
        return (
            scan(scan(x.at[9, 0].set(np.nan))),
            jaxscan.associative_scan(matrix, elems),
            jaxscan.fuse(gated_layer)(x[None], x[None], x[0]),
            jaxscan.cummax(x, 0, schedule=Schedule()),
            jax.lax.cond(x[0, 0] > 99, lambda: jaxscan.cumprod(x, 0), lambda: x),
            jaxscan.associative_scan(top_two, x[:3, :2]),
        )

    x = jnp.asarray(X)
    report = autotune(function, x, elems)
    assert_array_equal(x, X)  # It was not donated.
    assert [tuning.schedule for tuning in report] == [WINNER] * 4 + [None] * 3
    assert report[0] is report[1]
    for tuning, cause in zip(report[4:], ("given a schedule", "does not run", "sort"), strict=True):
        assert cause in str(tuning)
    assert [entry.origin for entry in explain(function, x, elems)[:4]] == ["tuned"] * 4
    expected = expect(functools.partial(loop, matrix), elems)
    assert_close(jaxscan.associative_scan(matrix, elems), expected, 2e-5)


@pytest.mark.parametrize("style", ["auto", "explicit"])
def test_sharded_arguments(native, monkeypatch, style):
    rig(monkeypatch)
    mesh = mesh_of((4,), style)
    x = jax.device_put(normal(8, 300, 40), jax.NamedSharding(mesh, jax.P("x")))
    function = functools.partial(jaxscan.cumsum, axis=1)
    with jax.set_mesh(mesh):
        assert autotune(function, x)[0].schedule == WINNER
        assert explain(function, x)[0].origin == "tuned"
        assert_close(function(x), sums_of(x, 1))


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X,), {}, TypeError, "fn must be callable"),
        ((scan, jax.ShapeDtypeStruct((3,), np.float32)), {}, TypeError, "needs arrays"),
        ((scan, X), {"trials": 0}, ValueError, "at least 1"),
        ((scan, X), {"seed": "x"}, TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=f"autotune: .*{message}"):
        autotune(*args, **options)
