"""What the derivatives of a built-in scan mean: the chain rule, in a plain NumPy loop.

A step makes a state from the one before and from its inputs. Given the step's partial derivatives,
the tangents follow from a loop in scan order, and the cotangents from a loop the other way. The
same loops over absolute values give the scale of each element's rounding error.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxscan
from tests.support import oracle, reference_cache
from tests.support.problems import EXTREMA, as_function, result_dtypes
from tests.support.tolerance import Expected, assert_close
from tests.support.transforms import like


def _directions(problem):
    """Seeded tangents of the arguments of `as_function`, and cotangents of its results."""
    line = np.delete(problem.shape, problem.axis).tolist()
    shapes = [problem.shape, line][: 1 + problem.final]
    results = tuple(map(np.empty, shapes, result_dtypes(problem)))
    tangents = like(as_function(problem, jaxscan)[1], 1)
    return tangents, like(results if problem.final else results[0], 2)


@functools.lru_cache(maxsize=8)
def _program(problems, module, modes):
    """One program serves every instruction set, so it is compiled only once."""
    functions, arguments = zip(*(as_function(problem, module) for problem in problems), strict=True)

    def differentiate(function, args, directions):
        results = {"vjp": jax.vjp(function, *args)[1](directions[1])}
        if "jvp" in modes:
            results["jvp"] = jax.jvp(function, args, directions[0])[1]
        return results

    run = jax.jit(lambda *given: list(map(differentiate, functions, *given)))
    return functools.partial(run, arguments, list(map(_directions, problems)))


def by_module(problems, module, modes=("jvp", "vjp")):
    """The derivatives of each problem. They must all need 64-bit types, or none may."""
    with problems[0].precision(), reference_cache.storing_if(module is not jaxscan):
        return jax.device_get(_program(tuple(problems), module, modes)())


@np.errstate(all="ignore")
def _partials(problem):
    """Each step's derivative by the state before it, its derivatives by its inputs, and resets."""
    inputs, arrays, static = problem.arguments()

    def states(**options):
        options = arrays | static | {"return_final": False, "exclusive": False} | options
        return oracle.loop(problem.function, *inputs, dtype=problem.dtype, **options)

    first = inputs[0].astype(oracle.wide(inputs[0].dtype))
    steps = np.indices(problem.shape)[problem.axis]
    starts = np.broadcast_to(arrays.get("resets", False), problem.shape)
    if not problem.initial:
        starts = starts | (steps == (steps.max() if problem.reverse else 0))
    if problem.function in EXTREMA:
        taken = 1.0 * (states(return_indices=True)[1] == steps)
        by_state, by_inputs = 1 - taken, [taken]
    elif problem.function == "cumlogsumexp":
        after = states()
        by_state, by_inputs = np.exp(states(exclusive=True) - after), [np.exp(first - after)]
    elif problem.function == "cumsum":
        by_state, by_inputs = 1.0, [1.0]
    elif problem.function == "cumprod":
        by_state, by_inputs = first, [states(exclusive=True)]
    else:
        by_state, by_inputs = first, [states(exclusive=True), 1.0]
    return np.where(starts, 0, by_state), by_inputs, starts


def _chain_rule(problem, by_state, by_inputs, starts, tangents, cotangents):
    axis, order = problem.axis % len(problem.shape), slice(None, None, -1 if problem.reverse else 1)

    def by_step(x):
        return np.moveaxis(np.broadcast_to(x, problem.shape), axis, 0)[order]

    def restored(steps):
        return np.moveaxis(np.array(steps)[order], 0, axis)

    def summed_to(x, operand):
        return x.sum(tuple(d for d in range(x.ndim) if operand.shape[d] == 1), keepdims=True)

    gains, kept = by_step(by_state), ~by_step(starts)
    zeros = np.zeros(gains.shape[1:])
    pairs = list(zip(by_inputs, tangents, strict=False))  # The tangent of `initial` comes last.

    states = [zeros + (tangents[-1] if problem.initial else 0)]
    for gain, term in zip(gains, by_step(sum(d * t for d, t in pairs)), strict=True):
        states.append(gain * states[-1] + term)
    out = restored(kept * np.array(states[:-1]) if problem.exclusive else states[1:])

    of_out, carried = cotangents if problem.final else (cotangents, zeros)
    of_states = []
    for gain, keep, given in zip(gains[::-1], kept[::-1], by_step(of_out)[::-1], strict=True):
        of_states.append(carried if problem.exclusive else carried + given)
        carried = gain * of_states[-1] + (keep * given if problem.exclusive else 0)
    of_states = restored(of_states[::-1])
    gradients = [summed_to(d * of_states, t) for d, t in pairs]
    if problem.initial:
        gradients.append(summed_to(carried, tangents[-1]))
    return {"jvp": (out, states[-1]) if problem.final else out, "vjp": tuple(gradients)}


@functools.lru_cache(maxsize=32)
def by_loop(problem, modes=("jvp", "vjp")):
    """What `by_module` should return for a problem."""
    by_state, by_inputs, starts = _partials(problem)
    tangents, cotangents = directions = _directions(problem)
    directions = jax.tree.map(lambda x: x.astype(oracle.wide(x.dtype)), directions)
    values = _chain_rule(problem, by_state, by_inputs, starts, *directions)
    if problem.function == "linear_recurrence":
        # The derivative by the gain is the state, which is itself a sum that may have cancelled.
        exclusive = dataclasses.replace(problem, exclusive=True, final=False)
        by_inputs = [exclusive.loop_of_magnitudes(), 1.0]
    by_state, by_inputs, directions = jax.tree.map(np.abs, (by_state, by_inputs, directions))
    scales = _chain_rule(problem, by_state, by_inputs, starts, *directions)
    types = {"jvp": cotangents, "vjp": tuple(tangents)}
    values = jax.tree.map(lambda x, typed: np.asarray(x).astype(typed.dtype), values, types)
    return Expected(values, scales).map(lambda tree: {mode: tree[mode] for mode in modes})


def check_derivatives(problems, module=jaxscan, modes=("jvp", "vjp"), roundings=80):
    """Each element may be wrong by that many roundings of its scale."""
    assert problems
    for needs_x64 in (False, True):
        group = [problem for problem in problems if problem.needs_x64 == needs_x64]
        for problem, actual in zip(group, group and by_module(group, module, modes), strict=True):
            tolerance = roundings * float(jnp.finfo(problem.dtype).eps)
            try:
                assert_close(actual, by_loop(problem, modes), tolerance)
            except AssertionError as error:
                error.add_note(f"The problem is {problem}.")
                raise
