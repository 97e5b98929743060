"""Sharded programs in a process of their own: `join PORT RANK`, or `cache FOLDER`."""

import faulthandler
import sys
import warnings

import jax
import pytest
from jax.sharding import NamedSharding

import jaxscan
from tests.support.compilers import compile_quickly
from tests.support.meshes import mesh_of
from tests.support.problems import Problem
from tests.support.processes import join_job
from tests.support.sharded import decay_program, scan_program
from tests.support.tolerance import Expected, assert_close

PROBLEM = Problem("linear_recurrence", (4, 60), 1, resets=True, initial=True, final=True)


def programs():
    yield scan_program(PROBLEM, ("x", None)), "auto"
    yield scan_program(PROBLEM, (None, "x")), "explicit"
    yield decay_program(("x", None, None)), "auto"
    yield decay_program((None, "x", None)), "shard_map"


def run(program, style):
    compiled, given, shardings = program.compiled(mesh_of((4,), style), style)
    placed = jax.tree.map(
        lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__), given, shardings
    )
    return compiled(*placed)


def join():
    for program, style in programs():
        expected = program.expected()
        trees = run(program, style), expected.values, expected.scales
        for ours, values, scales in zip(*map(jax.tree.leaves, trees), strict=True):
            assert isinstance(ours.sharding, NamedSharding)
            for shard in ours.addressable_shards:
                assert_close(shard.data, Expected(values[shard.index], scales[shard.index]), 1e-4)
    print(f"{jax.local_device_count()} of {jax.device_count()} devices")


def cache(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    for program, style in programs():
        events.clear()
        jax.block_until_ready(run(program, style))
        print(
            "miss"
            if "/jax/compilation_cache/cache_misses" in events
            else "hit" * ("/jax/compilation_cache/cache_hits" in events)
        )


if __name__ == "__main__":
    faulthandler.dump_traceback_later(240, exit=True)  # The other process may have failed.
    warnings.simplefilter("error", jaxscan.FallbackWarning)
    compile_quickly(pytest.MonkeyPatch())
    if sys.argv[1] == "cache":
        cache(sys.argv[2])
    else:
        join_job(*sys.argv[2:])
        join()
        jax.distributed.shutdown()
