"""Times the CUDA kernels beside a device copy, stock JAX, PyTorch and CuPy."""

from __future__ import annotations

import concurrent.futures
import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

import jaxscan
from benchmarks.report import Table, finished
from benchmarks.rows import TORCH, Function, Row
from benchmarks.timing import Side, medians
from jaxscan._cli.info import missing_kernels
from jaxscan._runtime import backends
from jaxscan._tuning.dispatch import default_request
from jaxscan._tuning.schedule import Request, Schedule

# A kernel takes about as long as waiting for one, so a timed call queues this many and waits once.
_QUEUED = 20
_BLOCK_SECONDS = 0.02
_PEER_MARGIN = 1.05  # The target is to take no more than this times any peer's time.
# The peers that add in a plain float32 loop drift by the first, and the second is two roundings.
_TOLERANCES = {"float32": 2e-3, "bfloat16": 2**-6}

_OTHER_SCHEDULES = {"general": Schedule(family="general"), "two_pass": Schedule("two_pass")}

Programs = dict[str, concurrent.futures.Future[Any]]


def queued(launch: Side, wait: Callable[[Any], object]) -> Side:
    def side() -> Any:
        for _ in range(_QUEUED):
            result = launch()
        wait(result)
        return result

    return side


def operands_of(row: Row) -> list[Array]:
    """On the default device. They are positive, so that nothing cancels, and below a half."""
    keys = jax.random.split(jax.random.key(0), len(row.operand_shapes))
    return [
        jax.random.uniform(key, shape, jnp.float32, 0.01, 0.5).astype(row.dtype)
        for key, shape in zip(keys, row.operand_shapes, strict=True)
    ]


def _in_float32(function: Function, dtype: str) -> Function:
    """Stock JAX would add in bfloat16, and be far off. XLA fuses these conversions."""
    if dtype == "float32":
        return function
    return lambda *operands: function(*(x.astype(jnp.float32) for x in operands)).astype(dtype)


def _compile(row: Row) -> Programs:
    """Side by side. All have finished when it returns, so none runs beside a timing."""
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def start(function: Function) -> concurrent.futures.Future[Any]:
            return pool.submit(jax.jit(function).lower(*row.specs).compile)

        # A `lax.scan` loop launches kernels at every step, and would take minutes.
        stock = {name: f for name, f in row.stock().items() if "scan" not in name.split()}
        programs = {f"jax:{name}": start(_in_float32(f, row.dtype)) for name, f in stock.items()}
        programs |= {"jaxscan": start(row.ours()), "copy": start(lambda x, *_: x.copy())}
        for name, schedule in _OTHER_SCHEDULES.items():
            with default_request(Request(schedule, is_binding=False)):
                programs[name] = start(row.ours())
        return programs


def compile_kernels(calls: Iterable[tuple[Row, Schedule]], platform: str) -> None:
    """Has NVRTC compile the calls' kernels side by side. A failure shows when its row is timed."""
    backend, device = backends.lookup(platform), jax.local_devices(backend=platform)[0]
    assert backend is not None

    def lower(row: Row, schedule: Schedule) -> None:
        request = Request(schedule, is_binding=False)
        with (
            backends.substitute(platform, backend),
            jax.default_device(device),
            default_request(request),
        ):
            jax.jit(row.ours()).lower(*row.specs)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for call in calls:
            pool.submit(lower, *call)


def time_sides(sides: dict[str, Side], blocks: int) -> dict[str, float]:
    """Returns the milliseconds of one launch, for sides that `queued` has made."""
    return {name: time / _QUEUED for name, time in medians(sides, blocks, _BLOCK_SECONDS).items()}


def _torch(row: Row, x: Array) -> Side:
    import torch

    tensor = torch.from_numpy(np.array(x)).cuda()
    return queued(lambda: TORCH[row.work](tensor, row.axis), lambda _: torch.cuda.synchronize())


def _cupy(row: Row, x: Array) -> Side:
    import cupy

    array = cupy.asarray(np.asarray(x))
    axis = None if x.ndim == 1 else row.axis  # CuPy takes CUB's scan only with no axis.
    return queued(lambda: cupy.cumsum(array, axis), lambda _: cupy.cuda.Device().synchronize())


def _libraries(row: Row, platform: str) -> dict[str, Callable[[Row, Array], Side]]:
    """Neither promises to add bfloat16 in float32, so they take part in float32 alone."""
    if row.dtype != "float32" or platform == "cpu":
        return {}
    # PyTorch gives each column one thread, so a few tall ones would take seconds a call.
    tall = row.work.startswith("cum") and len(row.shape) > 1 and row.shape[row.axis] > 2**20
    able = {"torch": row.work in TORCH and not tall, "cupy": row.work == "cumsum"}
    sides = {"torch": _torch, "cupy": _cupy}
    return {name: sides[name] for name in sides if able[name] and importlib.util.find_spec(name)}


@jax.jit
def _largest_error(ours: Array, theirs: Array) -> Array:
    """Relative, with a floor for values near 0. Indices must be equal."""
    if not jnp.issubdtype(ours.dtype, jnp.inexact):
        return (ours != theirs).any().astype(jnp.float32)
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    return (abs(ours - theirs) / (abs(ours) + 1e-2)).max()


def _to_jax(array: Any) -> Array:
    if hasattr(array, "cpu"):  # PyTorch
        array = array.cpu().numpy()
    return jnp.asarray(array.get() if hasattr(array, "get") else array)  # CuPy, or the rest


def check_agreement(row: Row, ours: Any, theirs: Any) -> None:
    """On the device, as copying every result to the host would take longer than the timing."""
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        error = float(_largest_error(mine, _to_jax(other)))
        if not error <= _TOLERANCES[row.dtype]:
            raise AssertionError(f"it differs from jaxscan by {error:.3g}")


def _measure(row: Row, platform: str, blocks: int, table: Table) -> None:
    programs, operands = _compile(row), operands_of(row)

    def compiled(name: str) -> Side:
        return queued(functools.partial(programs[name].result(), *operands), jax.block_until_ready)

    sides = {name: compiled(name) for name in ("jaxscan", "copy")}
    others: dict[str, Callable[[], Side]] = {
        name: functools.partial(compiled, name) for name in programs if name not in sides
    }
    for name, library in _libraries(row, platform).items():
        others[name] = functools.partial(library, row, operands[0])
    expected, errors = sides["jaxscan"](), []
    for name, make in others.items():
        try:
            side = make()
            check_agreement(row, expected, side())
            sides[name] = side
        except Exception as error:  # The other sides are still worth timing.
            errors.append(f"{name}: {error!r}"[:200])
    times = time_sides(sides, blocks)

    times["copy"] *= row.least_bytes / (2 * operands[0].nbytes)
    if stock := [times.pop(name) for name in sides if name.startswith("jax:")]:
        times["stock"] = min(stock)
    ours = times["jaxscan"]
    share = times["copy"] / ours
    peers = [name for name in ("stock", "torch", "cupy") if name in times]
    planned = jaxscan.explain(row.ours(), *operands)[0].schedule
    table.add(
        {"work": row.label, "family": planned.family or "general", "strategy": planned.strategy}
        | {f"{name} ms": time for name, time in times.items()}
        | {"GB/s": 1e-6 * row.least_bytes / ours, "% of copy": 100 * share}
        | {"wanted": round(100 * row.share_of_copy)}
        | ({"error": "; ".join(errors)} if errors else {}),
        {"copy": share >= row.share_of_copy, "agreement": not errors}
        | {name: ours <= _PEER_MARGIN * times[name] for name in peers},
    )


def row_by_row(rows: list[Row], blocks: int, platform: str = "cuda") -> Iterator[Table]:
    """Yields the table each time that it grows. A row in which anything fails has an `error`."""
    device = jax.local_devices(backend=platform)[0]
    if cause := missing_kernels(platform, device):
        raise SystemExit(f"There are no kernels to time: {cause}")
    table = Table(f"Speed on {device.device_kind}; the copy moves as many bytes")
    compile_kernels(((row, Schedule()) for row in rows), platform)
    with jax.default_device(device):
        for row in rows:
            with table.recording_failure(row.label):
                _measure(row, platform, blocks, table)
            yield table


def on_gpu(rows: list[Row], blocks: int) -> Table:
    return finished(tqdm(row_by_row(rows, blocks), total=len(rows), leave=False))
