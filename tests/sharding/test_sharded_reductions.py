"""Reductions on several devices."""

import dataclasses

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxscan
from tests.support.custom import normal
from tests.support.meshes import STYLES, Program
from tests.support.reductions import OPS
from tests.support.sharded import reduce_program


@pytest.mark.parametrize("op", OPS)
def test_reduced_axes_on_an_explicit_mesh(native, op):
    reduce_program(op, (0, 2), ("x", None, "y")).check((2, 2), "explicit")


@pytest.mark.parametrize("op", ["sum", "mean", "max", "norm2", "logsumexp"])
def test_ignored_nans(native, op):
    x = normal(6, 4, 12)
    x[:, 0, :4] = x[:, 1] = np.nan
    x[0, 2, 0], x[0, 2, -1] = np.inf, -np.inf
    program = reduce_program(op, (2,), (None, None, "x"), x=x, nan="ignore", ties="last")
    program.check((3,), "explicit", differentiated=False)


def test_integers(native):
    x = np.int8([[3, -128, 5, 127], [-7, 7, 1, -7]])
    for op in ("sum", "absmax"):
        reduce_program(op, (1,), ("y", "x"), x=x).check((2, 2), "explicit", differentiated=False)


@pytest.mark.parametrize("op", ["max", "prod"])
def test_the_reference(op):
    program = reduce_program(op, (0, 2), ("x", None, "y"), jaxscan.reference)
    dataclasses.replace(program, carry=6 * 4 * 12).check((2, 2), "explicit", native=False)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("op", ["max", "prod"])
def test_batch_axes_stay_local(native, op, style):
    reduce_program(op, (2,), ("x", "y", None)).check((2, 2), style)


def test_cuda_kernels_keep_every_other_axis_local(emulated):
    reduce_program("min", (0, 2), (None, "x", None)).check((4,), "auto")


def test_reduced_axes_are_gathered_under_plain_jit(native):
    program = reduce_program("max", (0, 2), ("x", None, "y"))
    dataclasses.replace(program, carry=6 * 4 * 12).check((2, 2), "auto")


def test_vmap(native):
    reduce_program("max", (2,), (None, None, "x")).batched("y").check((2, 2), "explicit")


def test_a_blend_that_is_sharded_otherwise(native):
    def blend(x, y, axis_name):
        return jaxscan.reduce(x, "sum", 0, beta=2.0, y=y)

    args, specs = (normal(4, 6), normal(6)), (P("x", "y"), P("x"))
    Program(blend, args, specs, P("y"), carry=6).check((2, 2), "explicit")
