"""The benchmark's recurrences agree with `lax.scan`, on every back end."""

import itertools

import pytest
from jax import lax

import jaxscan
from benchmarks.workloads import WORKLOADS, gradient
from tests.support.covering import sweep
from tests.support.loops import SMALL, check_workload
from tests.support.requirements import need_nvrtc
from tests.support.tolerance import assert_same
from tools import backends

_BACKENDS = backends.available()
_CASES = list(itertools.product(SMALL, _BACKENDS, ("squares", "jvp"), (False, True)))
# By default each has its gradient checked on CUDA, and on one instruction set after another.
_SETS = itertools.cycle(x for x in _BACKENDS[::-1] if isinstance(x, backends.InstructionSet))
_CUDA = [x for x in _BACKENDS if not isinstance(x, backends.InstructionSet)]
_DEFAULT = [
    case
    for number, name in enumerate(SMALL)
    for case in (
        (name, next(_SETS), "squares", number % 2 == 0),
        *((name, backend, "squares", number % 2 == 1) for backend in _CUDA),
    )
]


@pytest.mark.parametrize(
    ("name", "backend", "mode", "reverse"),
    sweep(_CASES, _DEFAULT),
    ids=lambda x: getattr(x, "name", None),
)
def test_workloads(name, backend, mode, reverse):
    # The diffusion's tangent is a sum of random draws, which `expect` cannot perturb. So it does
    # not see their size where they cancel, and `lax.scan` is outside its bounds there too.
    sums_draws = (name, mode) == ("diffusion", "jvp")
    bounds = {"normwise": True, "tolerance": 2e-6} if sums_draws else {"tolerance": 2e-5}
    with backends.generating_on(backend):
        check_workload(SMALL[name], modes=[mode], reverse=reverse, **bounds)


@pytest.mark.ci
@pytest.mark.parametrize("name", sweep(WORKLOADS, ["diffusion", "kalman, 4 states"]))
def test_nvrtc_compiles_them_at_full_size(name):
    need_nvrtc()
    workload = WORKLOADS[name]
    data = workload.data()
    report = jaxscan.explain(gradient(workload.on(jaxscan.scan), data), *data, platform="cuda")
    assert [(x.operation, x.kind) for x in report] == [
        ("scan", "generated"),
        ("scan, backward", "generated"),
    ]


@pytest.mark.parametrize("name", ["kalman, 4 states", "gated delta"])
def test_stock_rewrites_compute_the_same(name):
    workload = SMALL[name].resized(steps=128)
    (rewritten,) = workload.rewrites().values()
    assert_same(rewritten.on(lax.scan), workload.on(lax.scan), *workload.data(), tolerance=1e-4)


def test_the_two_hidden_markov_models_compute_the_same():
    logs, normalised = SMALL["hmm"], SMALL["hmm, normalised"]
    assert_same(normalised.on(lax.scan), logs.on(lax.scan), *logs.data(), tolerance=1e-4)
