"""The private parts of jaxscan that tests use. When one of them moves, only this file changes."""

from jaxscan import _cli as cli
from jaxscan._cli import cases, check, info
from jaxscan._compiler.associative import adjoint, scalars
from jaxscan._compiler.associative.combine import Combine, trace
from jaxscan._compiler.errors import Unsupported
from jaxscan._compiler.loop.plan import TUNINGS
from jaxscan._compiler.passes import find_shared_values, infer_batch_axes, rounding
from jaxscan._compiler.scalar import summation
from jaxscan._compiler.tensor.import_jaxpr import flatten
from jaxscan._compiler.tensor.ir import Variable
from jaxscan._compiler.tensor.markers import mark_cotangent
from jaxscan._compiler.tensor.step import Step
from jaxscan._primitives import builtin, generated
from jaxscan._primitives.loop import kernels as loop_kernels
from jaxscan._runtime import backends as registry
from jaxscan._runtime import cuda as cuda_toolchain
from jaxscan._runtime import kernel_cache, machine, nvrtc, toolchains
from jaxscan._runtime.notes import forget_warnings
from jaxscan._runtime.units import Builtin, Unit
from jaxscan._tuning import candidates, dispatch, forms, search, store
from jaxscan._tuning.plan import encode
from jaxscan._tuning.schedule import STRATEGIES, IllegalSchedule, Request


def forbid_plain_jax(monkeypatch):
    """Fails the test if a built-in scan or reduction runs as plain JAX."""

    def refuse(*_):
        raise AssertionError("a scan left the kernels")

    monkeypatch.setattr(builtin, "run_on_one_shard", refuse)


def skip_generated_kernels(monkeypatch):
    """Generated kernels are still built, but a call of one returns its inputs."""
    monkeypatch.setattr(generated, "dispatch", lambda launch, request, inputs: inputs)


def break_loop_kernels(monkeypatch, fail):
    """Calls `fail` with a message wherever a loop would be given its kernels."""
    monkeypatch.setattr(loop_kernels, "run", lambda *_: fail("a loop asked for its kernels"))


def force_emitter(monkeypatch, emitter):
    """Every loop is then compiled "across" or "within" its problems, whichever is faster."""
    for platform, tuning in TUNINGS.items():
        monkeypatch.setitem(TUNINGS, platform, tuning._replace(is_within=emitter == "within"))


def with_schedule(schedule):
    """Within this context, every call that is given no schedule has this one."""
    return dispatch.default_request(Request(schedule))
