"""Chooses the schedule of a kernel call: the one that was given, a tuned one, or the planner's."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
from jax import Array

from jaxscan._runtime import machine, notes, processes, user_cache
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.launch import Launch, PlanningError
from jaxscan._runtime.toolchains import BuildFailure
from jaxscan._runtime.units import Builtin, Kernel, Unit
from jaxscan._tuning import store
from jaxscan._tuning.plan import PlanSummary, encode, summarise
from jaxscan._tuning.schedule import IllegalSchedule, Request, Schedule, fixed

# Within `with default_request(request):`, every call that has no schedule gets this one. JAX keys
# its caches on the value.
default_request = jax.make_user_context(None)


class Choice(NamedTuple):
    """The kernel that runs for a schedule, and its plan."""

    schedule: Schedule
    unit: Unit
    kernel: Kernel
    plan: PlanSummary

    def compile_instances(self, launch: Launch) -> None:
        """Compiles the instances of CUDA's families that the call needs. Raises BuildFailure."""
        instances = launch.instances(self.kernel, encode(launch.backend.module, self.schedule))
        launch.backend.toolchain.load([self.unit._replace(instance=x) for x in instances])

    def call(self, launch: Launch, inputs: Sequence[Array]) -> Sequence[Array]:
        return launch.call(self.kernel, encode(launch.backend.module, self.schedule), inputs)


class Decision(NamedTuple):
    """What `explain` and `autotune` learn of a kernel call."""

    launch: Launch
    request: Request | None
    origin: Literal["planner", "given", "tuned"]
    choice: Choice
    remark: str | None = None


def dispatch(launch: Launch, request: Request | None, inputs: Sequence[Array]) -> Sequence[Array]:
    """Calls the kernel. Raises PlanningError or IllegalSchedule."""
    decision = _with_instances(_decide(launch, request or default_request.value))
    observer = notes.observing.value
    if observer is not None and observer.capture is not None:
        jax.debug.callback(functools.partial(observer.capture, key_of(launch)), *inputs)
    return notes.attach(decision.choice.call(launch, inputs), decision)


def _decide(launch: Launch, request: Request | None) -> Decision:
    decision = functools.partial(Decision, launch, request)
    schedule = request.schedule if request else store.load(lambda: key_of(launch))
    origin: Literal["given", "tuned"] = "given" if request else "tuned"
    remark = None
    if schedule is not None and request is None and processes.is_distributed():
        # Another host may have stored another schedule, or none.
        remark = f"a job of several processes uses the tuned {schedule} only as `schedule=`."
    elif schedule is not None:
        try:
            return decision(origin, choose(launch, schedule))
        except IllegalSchedule as error:
            if request is None:
                store.warn(f"uses its default schedule in place of a tuned one. {error}")
            elif request.is_binding:
                if (simpler := _without_family(launch, schedule)) is None:
                    raise
                return _decide(launch, Request(simpler))._replace(remark=str(error))
        except BuildFailure as error:
            remark = f"jaxscan leaves unroll and lanes to the planner, because {error}"
            notes.warn_once(remark)
            built = dataclasses.replace(schedule, unroll=None, lanes=None)
            return decision(origin, choose(launch, built), remark)
    return decision("planner", choose(launch, Schedule()), remark)


def _without_family(launch: Launch, schedule: Schedule) -> Schedule | None:
    """Takes what came from a family out of a changed copy of a plan, or returns None.

    A program that knows of no families may change what `explain` shows and pass it back. Such a
    copy sets `lanes` and `vector`, which a family fixes. It loses its family first, and then, if
    the general kernel refuses it too, the fields that the program did not change.
    """
    if not (schedule.lanes and schedule.vector) or schedule.family == "general":
        return None
    if schedule.family:
        return dataclasses.replace(schedule, family=None)
    planned = _default_plan(launch).schedule
    changed = Schedule(
        **{name: x for name, x in fixed(schedule).items() if x != getattr(planned, name)}
    )
    return changed if planned.family and changed != schedule else None


def _with_instances(decision: Decision) -> Decision:
    """The handler runs the general kernel in place of an instance that fails to compile.

    So the program's text is the same either way, and the hosts of a job need not agree.
    """
    try:
        decision.choice.compile_instances(decision.launch)
    except BuildFailure as error:
        remark = f"jaxscan uses its general CUDA kernel, which is slower, because {error}"
        notes.warn_once(remark)
        plan = summarise(decision.launch, decision.choice.kernel, Schedule(family="general"))
        return decision._replace(choice=decision.choice._replace(plan=plan), remark=remark)
    return decision


def choose(launch: Launch, schedule: Schedule) -> Choice:
    """Compiles the general kernel, if it was not built ahead.

    Raises PlanningError, IllegalSchedule or BuildFailure.
    """
    unit = Unit(launch.operator, schedule.vector)
    kernel = _compile(launch, unit) if schedule.vector else unit.kernel
    try:
        plan = summarise(launch, kernel, schedule)
        error = plan.error
    except PlanningError as refusal:
        _default_plan(launch)  # It raises again, unless the schedule is at fault.
        error = str(refusal)
    if error:
        raise IllegalSchedule(f"{launch.title}: {schedule} is illegal here: {error}.")
    changes_lanes = plan.can_transpose and schedule.lanes not in (None, plan.schedule.lanes)
    if schedule.unroll or changes_lanes:
        transposes = schedule.lanes == "lines" if changes_lanes else None
        unit = unit._replace(unroll=schedule.unroll, transposes=transposes)
        kernel = _compile(launch, unit)
        plan = summarise(launch, kernel, schedule)
    return Choice(schedule, unit, kernel, plan)


def _compile(launch: Launch, unit: Unit) -> Kernel:
    """The caller has loaded the built-in kernel, which serves every width of vector."""
    return unit.builtin or launch.backend.load([unit])[0]


def _default_plan(launch: Launch) -> PlanSummary:
    return summarise(launch, Unit(launch.operator).kernel, Schedule())


def key_of(launch: Launch) -> store.Key:
    """Describes the calls that a tuning holds for. It is part of the stored format."""
    backend, operator, plan = launch.backend, launch.operator, _default_plan(launch)
    names = [name for name, _ in backend.module.slots(*Unit(operator).kernel)]
    return {
        "operator": f"{operator.name} {operator.dtype}"
        if isinstance(operator, Builtin)
        else f"generated {user_cache.digest(operator.text.encode())}",
        "options": sorted(name for name, is_set in launch.options.flags.items() if is_set),
        "view": list(map(list, plan.view)),
        "arrays": {
            names[slot]: [dtype, *(dim.strides[slot] for dim in plan.dims)]
            for slot, (dtype, _) in launch.specs.items()
        },
        "device": describe_device(backend),
    }


def describe_device(backend: Backend) -> str:
    if backend.platform != "cpu":
        return machine.gpu()
    return f"{machine.processor()}, {machine.cores()} cores, {backend.toolchain.describe()}"
