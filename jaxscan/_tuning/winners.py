"""Tunes every call of a function, and keeps the winners."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxscan._runtime import machine
from jaxscan._runtime.launch import Launch
from jaxscan._runtime.notes import Fallback
from jaxscan._runtime.toolchains import BuildFailure
from jaxscan._tuning import candidates, store
from jaxscan._tuning.dispatch import Decision, choose, key_of
from jaxscan._tuning.forms import Form
from jaxscan._tuning.inspection import InspectedFunction
from jaxscan._tuning.report import Entry, Note
from jaxscan._tuning.schedule import IllegalSchedule, Schedule
from jaxscan._tuning.search import Runner, Tuning, run_final, search


def tune(subject: InspectedFunction, trials: int, seed: int, progress: bool) -> list[Tuning]:
    """Calls with one key share a search."""
    calls = [call for call, _ in subject.calls(subject.platform)]
    names = list(map(_name, calls))
    kernels = {
        name for call, name in zip(calls, names, strict=True) if name and isinstance(call, Decision)
    }
    inputs = subject.inputs(kernels) if kernels else {}
    found: dict[str | None, Tuning] = {}
    try:
        for call, name in zip(calls, names, strict=True):
            with jax.set_mesh(None), jax.disable_jit(False):  # A kernel is timed on one device.
                if isinstance(call, Form) and name and name not in found:
                    found[name] = _tune_form(call, subject.device)
                elif isinstance(call, Decision) and name in inputs:
                    operands = jax.device_put(inputs.pop(name), subject.device)
                    found[name] = _tune(call.launch, operands, trials, seed, progress)
    finally:
        if found:
            jax.clear_caches()  # Whatever has been lowered has the old schedules in it.
    return [found.get(name) or _skipped(call) for call, name in zip(calls, names, strict=True)]


def _name(call: Note) -> str | None:
    if isinstance(call, Form):
        return store.name_of(call.forms.key(call.backend)) if call.backend else None
    if not isinstance(call, Decision) or call.request is not None:
        return None
    return store.name_of(key_of(call.launch))


def _skipped(call: Note) -> Tuning:
    if isinstance(call, Entry):
        return Tuning(call.operation, skipped="a loop takes only a schedule that it is given.")
    if isinstance(call, Form):
        return Tuning(call.forms.title, skipped=f"it runs as plain JAX: {call.cause}")
    if isinstance(call, Fallback):
        return Tuning(call.title, skipped=f"it runs as plain JAX: {call.cause}")
    is_given = call.request is not None
    cause = "it is given a schedule." if is_given else "it does not run for these arguments."
    return Tuning(call.launch.title, skipped=cause)


def _tune(
    launch: Launch, inputs: list[jax.Array], trials: int, seed: int, progress: bool
) -> Tuning:
    from tqdm.auto import tqdm  # In a notebook, importing it can warn.

    launch = dataclasses.replace(launch, backend=dataclasses.replace(launch.backend, devices=1))
    key = key_of(launch)
    default, stored = choose(launch, Schedule()), store.load(lambda: key)
    choices = candidates.draw(launch, default, machine.cores(), seed)
    if stored is not None:  # An earlier winner has to win again.
        with contextlib.suppress(IllegalSchedule, BuildFailure):
            others = (choice for choice in choices if choice.schedule != stored)
            choices = itertools.chain([choose(launch, stored)], others)
    chosen = itertools.islice(choices, trials)
    with tqdm(chosen, launch.title, trials, leave=False, disable=not progress) as counted:
        tuning = search(launch, default, counted, inputs)
    return _keep(tuning, key, stored)


def _tune_form(form: Form, device: jax.Device) -> Tuning:
    """Times each form with its gradient, as in training. Neither's time depends on the values."""
    forms, backend = form.forms, form.backend
    assert backend is not None
    key, default = forms.key(backend), forms.default(backend)
    stored = store.load(lambda: key)
    inputs = [jnp.full(x.shape, 0.01, x.dtype, device=device) for x in forms.types.values()]

    def with_gradient(function: Callable[[Any], Any], arrays: Any) -> Any:
        results, pullback = jax.vjp(function, dict(zip(forms.types, arrays, strict=True)))
        return [x for x in jax.tree.leaves(pullback(results)) if x.dtype != jax.dtypes.float0]

    runners = {
        schedule: Runner(schedule, functools.partial(with_gradient, function), inputs)
        for schedule, function in forms.functions.items()
    }
    usual = runners.pop(default)
    tuning = run_final(
        Tuning(forms.title, default=default), usual, [*runners.values()], usual.calls_in_a_block()
    )
    return _keep(dataclasses.replace(tuning, trials=tuning.finalists), key, stored)


def _keep(tuning: Tuning, key: store.Key, stored: Schedule | None) -> Tuning:
    """Stores the winner. `stored` is the one from before, which goes if the default has won."""
    if tuning.schedule is not None:
        return dataclasses.replace(tuning, path=store.save(key, tuning.schedule))
    # What another process has stored meanwhile was not tried, and stays.
    if stored is not None and store.load(lambda: key) == stored:
        store.save(key, Schedule())
    return tuning
