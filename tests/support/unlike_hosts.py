"""One of two processes of a job, which differ in all that hosts can: `FOLDER PORT RANK`."""

import faulthandler
import hashlib
import json
import os
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jaxscan_native import cpu

import jaxscan
from benchmarks.layers import gated_layer
from tests.support.compilers import compile_quickly
from tests.support.internals import cuda_toolchain, dispatch, machine, nvrtc, store, toolchains
from tests.support.meshes import mesh_of
from tests.support.processes import join_job

PROGRAMS = {
    "scan": lambda x: jaxscan.cumsum(x, 1),
    "scheduled": lambda x: jaxscan.cumsum(x, 1, schedule=jaxscan.Schedule("chained", unroll=2)),
    "reduction": lambda x: jaxscan.reduce(x, "logsumexp", 1),
    "custom": lambda x: jaxscan.associative_scan(lambda p, q: jnp.abs(p) + q, x, axis=1),
    "fused": lambda x: jaxscan.fuse(gated_layer)(x, x, jnp.ones(2)),
}


def operand():
    sharding = jax.NamedSharding(mesh_of((4,)), jax.P("x"))
    return jax.ShapeDtypeStruct((4, 300_000, 2), np.float32, sharding=sharding)


def lower(function, platform):
    return jax.jit(function).trace(operand()).lower(lowering_platforms=(platform,)).as_text()


def be_unlike_the_other():
    """Takes another instruction set, core count, compiler, NVRTC and GPU, and stores tunings."""
    cpu.use_instruction_set("baseline")
    machine.cores = lambda: 48
    toolchains._version = lambda _: "another version"
    compilers = nvrtc.installed()[::-1]
    nvrtc.installed = lambda: compilers
    cuda_toolchain.architectures = lambda: [86]
    decide = dispatch._decide

    def store_a_tuning_first(launch, request):
        store.save(dispatch.key_of(launch), jaxscan.Schedule("two_pass", tile=64))
        return decide(launch, request)

    dispatch._decide = store_a_tuning_first


def outcome(constant):
    """Says what comes of lowering a combine that no process has compiled yet."""
    try:
        lower(lambda x: jaxscan.associative_scan(lambda p, q: p + q + constant, x, axis=1), "cpu")
    except jaxscan.FallbackWarning:
        return "FallbackWarning"
    except RuntimeError as error:
        return str(error)
    return "a kernel"


def main(rank):
    compile_quickly(pytest.MonkeyPatch())
    if rank == 0:
        be_unlike_the_other()
    platforms = ["cpu", "cuda"] if nvrtc.installed() else ["cpu"]
    texts = {f"{name} {p}": lower(f, p) for name, f in PROGRAMS.items() for p in platforms}
    assert all("@jaxscan_c" in text for text in texts.values())
    report = {
        "texts": {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()},
        "remark": jaxscan.explain(PROGRAMS["scan"], operand())[0].reason,
    }
    if rank == 0:
        report["with one compiler"] = outcome(1)
    multihost_utils.sync_global_devices("the first has compiled")
    os.environ["CXX"] = "/absent"
    if rank == 1:
        report["with one compiler"] = outcome(1)
    return report | {"with no compiler": outcome(2)}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(240, exit=True)  # The other process may have failed.
    warnings.simplefilter("error", jaxscan.FallbackWarning)
    folder, port, rank = sys.argv[1:]
    os.environ["JAXSCAN_CACHE_DIR"] = os.path.join(folder, rank)
    join_job(port, rank)
    report = main(int(rank))
    jax.distributed.shutdown()
    print(json.dumps(report))
