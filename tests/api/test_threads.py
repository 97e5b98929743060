"""Threads may trace, compile and run at once, also where Python has no GIL."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import lax

import jaxscan
from tests.support.loops import normal
from tests.support.tolerance import assert_near

THREADS = 4


def step(h, x):
    return jnp.tanh(h + x) / 2, h


def combine(earlier, later):
    return earlier + later + earlier * later


def test_threads_compile_the_same_functions_at_once(generated):
    def program(module):
        def total(x):
            states = module.scan(step, x[0], x)[1]
            return module.cumsum(module.associative_scan(combine, states / 8)).sum()

        return jax.jit(jax.value_and_grad(total))

    start = threading.Barrier(THREADS)

    def run(_):
        start.wait()
        return program(jaxscan)(normal(50))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # With a GIL, this still has the threads take turns often.
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            results = list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    assert_near(results, [program(lax)(normal(50))] * THREADS)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()
