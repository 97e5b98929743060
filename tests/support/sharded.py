"""The programs that the tests shard, on CPU devices and for H100s."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxscan
from tests.support import reductions
from tests.support.custom import elements, matrix, normal
from tests.support.meshes import Program
from tests.support.problems import ALL_FLAGS, FUNCTIONS, Problem

SHAPE = (4, 60, 6)
TIME = (None, "x", None)
RECURRENCE = Problem("linear_recurrence", SHAPE, 1)

# Each is (problem, the mesh's shape, the operands' sharding).
ACROSS = [
    *((Problem(f, SHAPE, 1, indices=True, **ALL_FLAGS), (4,), TIME) for f in FUNCTIONS),
    *((Problem(f, SHAPE, 1, final=True), (3,), TIME) for f in FUNCTIONS),
    (
        Problem("cummax", SHAPE, 1, indices=True, ties="first", reverse=True),
        (2, 2),
        ("y", "x", None),
    ),
    (Problem("cummin", SHAPE, 1, exclusive=True, indices=True, final=True), (3,), TIME),
    (Problem("cumsum", SHAPE, 1, resets=True, initial=True), (2, 2), (None, ("y", "x"), None)),
    (Problem("cumprod", (4,), 0, "complex64", reverse=True), (2, 2), (("x", "y"),)),
    (Problem("cumsum", (60,), 0, initial=True, final=True), (1, 4), ("x",)),
    *(
        (dataclasses.replace(RECURRENCE, **options), (2, 2), (None, "x", "y"))
        for options in (
            {"thin": (0, 1), "initial": True, "final": True},
            {"thin": (2,), "resets": True, "exclusive": True},
            {"thin": (1,), "resets": True, "reverse": True},
            {"dtype": "complex64", "initial": True},
        )
    ),
]
BATCHED = [
    (dataclasses.replace(RECURRENCE, **ALL_FLAGS), (2, 2), (("x", "y"), None, None)),
    (Problem("linear_recurrence", (8, 64), 1, thin=(0,), initial=True), (4,), ("x", None)),
    (
        Problem("linear_recurrence", (6, 10, 50), 2, thin=(1,), resets=True),
        (2, 2),
        ("y", "x", None),
    ),
    (Problem("cummax", (3, 20), 1, indices=True, final=True), (3,), ("x", None)),
    # Few long lines need scratch, and a shard's line more than its share of the whole's.
    (Problem("cumsum", (4, 300_000), 1), (4,), ("x", None)),
]
TRAILING = [
    (dataclasses.replace(RECURRENCE, **ALL_FLAGS), (2, 2), ("y", None, "x")),
    (dataclasses.replace(RECURRENCE, thin=(0, 2), resets=True), (3,), (None, None, "x")),
    (Problem("cumsum", (40_000, 8), 0, final=True), (4,), (None, "x")),
]


@functools.cache
def scan_program(problem, spec, module=jaxscan):
    """A built-in scan, whose operands are sharded by `spec` wherever they are not broadcast."""
    inputs, arrays, static = problem.arguments()
    axis = problem.axis % len(spec)

    def spec_of(x, axes):
        return P(*(name if n > 1 else None for name, n in zip(axes, np.shape(x), strict=False)))

    line = spec[:axis] + spec[axis + 1 :]
    specs = {
        name: jax.tree.map(
            lambda x, name=name: spec_of(x, spec if name == "resets" else line), tree
        )
        for name, tree in arrays.items()
    }
    # The gradient of a broadcast operand is summed over the shards that share it.
    shared = [x.size for x in inputs if x.shape != problem.shape]
    lines = math.prod(n for d, n in enumerate(problem.shape) if d != axis)
    return Program(
        lambda inputs, arrays, axis_name: getattr(module, problem.function)(
            *inputs, **arrays, **static, axis_name=axis_name
        ),
        (inputs, arrays),
        ([spec_of(x, spec) for x in inputs], specs),
        (P(*spec), P(*line)) if problem.final else P(*spec),
        spec[axis],
        max([lines if spec[axis] or (problem.initial and problem.thin) else 0, *shared]),
    )


@functools.cache
def decay_program(spec):
    """Events at irregular times, whose sum decays at a rate that the combine closes over."""

    def scan(elems, rate, axis_name):
        def combine(earlier, later):
            return later[0], earlier[1] * jnp.exp(rate * (earlier[0] - later[0])) + later[1]

        return jaxscan.associative_scan(combine, elems, axis=1, axis_name=axis_name)[1]

    times = np.cumsum(np.abs(normal(4, 12, 1)), 1) / 8
    args = (times, normal(4, 12, 6)), np.abs(normal(1, 1, 6))
    specs = (P(*spec[:2]), P(*spec)), P(None, None, spec[2])
    # The gradient of the times is summed over the shards of the last axis.
    return Program(scan, args, specs, P(*spec), spec[1], 48 if spec[2] else 24 if spec[1] else 6)


@functools.cache
def full_program(module=jaxscan):
    """A custom combine with every option."""
    elems = elements("matrix recurrence", 60)

    def scan(elems, initial, resets, axis_name):
        return module.associative_scan(
            matrix,
            elems,
            reverse=True,
            exclusive=True,
            identity=(np.eye(2), 0),
            initial=initial,
            resets=resets,
            return_final=True,
            axis_name=axis_name,
        )

    args = elems, (normal(2, 2), normal(2)), np.isin(np.arange(60), (14, 15, 22))
    return Program(scan, args, (P("x"), P(), P("x")), (P("x"), P()), "x", 4)


def reduce_program(op, axes, spec, module=jaxscan, x=None, **options):
    if x is None:  # These values have ties, and a product that stays near 1.
        x = 1 + np.round(normal(6, 4, 12)) / 8
    indices = op in reductions.EXTREMA
    kept = [d for d in range(x.ndim) if d not in axes]
    return Program(
        lambda x, axis_name: module.reduce(x, op, axes, return_indices=indices, **options),
        (x,),
        (P(*spec),),
        P(*(spec[d] for d in kept)),
        # The gradient of a product scans each reduced axis in turn.
        carry=any(spec[d] for d in axes)
        * (x.size // x.shape[axes[-1]] if op == "prod" else np.prod([x.shape[d] for d in kept])),
    )
