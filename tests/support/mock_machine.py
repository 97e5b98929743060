"""Lowers programs for made-up GPUs, and loads their kernels with the real module and a mock driver.

It runs as a process of its own, since a process opens the driver once. Its argument and its output
are JSON: see `on_machine` in test_cuda_loading.py.
"""

import ctypes
import json
import re
import sys
import types
import warnings

import jax
import jax.numpy as jnp
from jaxscan_native import cuda as module

import jaxscan
from tests.support.internals import Builtin, Unit, cuda_toolchain, nvrtc, registry

X = jax.ShapeDtypeStruct((3, 100_000), jnp.float32)
PROGRAMS = {
    "cumsum": lambda x: jaxscan.cumsum(x.astype(jnp.bfloat16), 1),
    "gradient": jax.grad(lambda x: jaxscan.linear_recurrence(x, x, 1).sum()),
    "unrolled": lambda x: jaxscan.cumsum(x, 1, schedule=jaxscan.Schedule(unroll=2)),
    "custom": lambda x: jaxscan.associative_scan(jnp.bitwise_or, x.astype(jnp.uint32), axis=1),
}


def kernels_of(program):
    if program == "every built-in":
        return registry.lookup("cuda").load([Unit(Builtin(*name)) for name in module.builtins()])
    if program == "never lowered":
        return [("product", "float32")]
    text = jax.jit(PROGRAMS[program]).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r'@jaxscan_cuda_scan.*operator = "(\w+)".*type = "(\w+)"', text)


def main(library, driver, gpus, compilers, programs):
    jax.devices()  # JAX's CUDA plugin must not meet the mock.
    mock = ctypes.CDLL(library)
    ctypes.c_int.in_dll(mock, "mock_driver_version").value = driver
    last_image = (ctypes.c_char * 32).in_dll(mock, "mock_last_image")
    found = [compiler for compiler in nvrtc.installed() if compiler.version // 1000 in compilers]
    nvrtc.installed = lambda: found
    devices = [types.SimpleNamespace(compute_capability=f"{n // 10}.{n % 10}") for n in gpus]
    cuda_toolchain.jax = types.SimpleNamespace(local_devices=lambda backend: devices[::-1])
    cuda_toolchain.get_default_device = lambda: devices[0]

    def load(kernel, gpu):
        try:
            module.load(kernel, gpu)
        except RuntimeError as error:
            return str(error)
        return last_image.value.decode()

    with warnings.catch_warnings(record=True) as caught:
        kernels = [kernel for program in programs for kernel in kernels_of(program)]
    return {
        "kernels": len(kernels),
        "loaded": [sorted({load(kernel, gpu) for kernel in kernels}) for gpu in gpus],
        "warnings": [str(warning.message) for warning in caught],
    }


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
