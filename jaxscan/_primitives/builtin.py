"""The primitive for every built-in scan and reduction.

Its parameters are the `operation` and the `names` of its operands. Its rules only unpack those and
ask the operation's operator.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import no_effects
from jax.interpreters import ad

from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._jax_compat import AxisData
from jaxscan._operation import Arrays, Engine, common_shape
from jaxscan._operators.base import Operator, decomposing
from jaxscan._primitives.base import Primitive, run_compiled, zero_tangent
from jaxscan._primitives.builtin_kernels import call_kernel
from jaxscan._reference.builtin import run_on_one_shard
from jaxscan._runtime import notes
from jaxscan._runtime.backends import Backend
from jaxscan._runtime.toolchains import BuildFailure
from jaxscan._sharding import explicit
from jaxscan._sharding.builtin import on_mesh, result_spec, scan_across_shards
from jaxscan._sharding.varying import vary_alike

builtin_p = Primitive("jaxscan_builtin")


def run(operation: Operator, operands: Arrays) -> Arrays:
    """The engine of the public functions."""
    operands = vary_alike(explicit.alike(operands), operation.shards)
    results = builtin_p.bind(*operands.values(), operation=operation, names=tuple(operands))
    return dict(zip(operation.dtypes, results, strict=True))


def _abstract_eval(*avals: ShapedArray, operation: Operator, names: Sequence[str]) -> Any:
    shape, spec = common_shape(avals), explicit.common_spec(avals)
    sharding = next((x.sharding for x in avals if not x.sharding.mesh.empty), avals[0].sharding)
    return [
        avals[0].update(
            shape=operation.result_shape(name, shape),
            dtype=dtype,
            weak_type=False,
            sharding=sharding.update(spec=explicit.partition(result_spec(operation, name, spec))),
        )
        for name, dtype in operation.results
    ], no_effects


@functools.partial(jax.jit, static_argnames=("operation", "names"))
def _compiled(*operands: Array, **params: Any) -> list[Array]:
    return builtin_p.bind(*operands, **params)


def _eager(*operands: Array, **params: Any) -> list[Array]:
    return run_compiled(params["operation"].title, lambda: _compiled(*operands, **params))


def _evaluate(
    backend: Backend | None, *values: Array, operation: Operator, names: Sequence[str]
) -> list[Array]:
    """Runs on the back end's kernels, or in plain JAX if there is none."""
    local = functools.partial(call_kernel, backend) if backend else run_on_one_shard
    engine: Engine = functools.partial(scan_across_shards, local)
    if operation.decompose is not None and not (backend and operation.has_kernel):
        engine = decomposing(engine)
    return list(on_mesh(engine, operation, dict(zip(names, values, strict=True))).values())


def _lowered(backend: Backend | str | None, *values: Array, **params: Any) -> list[Array]:
    plain = functools.partial(_evaluate, None, *values, **params)
    if 0 in common_shape(values):
        return plain()
    if isinstance(backend, Backend):
        try:
            return _evaluate(backend, *values, **params)
        except BuildFailure as error:
            backend = str(error)
    return notes.fall_back(plain, params["operation"].title, backend)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, operation: Operator, names: Sequence[str]
) -> tuple[list[Array], list[Any]]:
    operands = dict(zip(names, primals, strict=True))
    varied = {
        name: tangent
        for name, tangent in zip(names, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and is_inexact(operands[name])
    }
    derived: Arrays = {}
    if not varied:
        results = run(operation, operands)
    elif operation.reduces:
        results, derived = operation.reduction_jvp(run, primals[0], varied["x"])
    else:
        results, derived = operation.scan_jvp(run, operands, varied)
    results = {name: results[name] for name in operation.dtypes}
    return list(results.values()), [
        explicit.like(derived[name], x) if name in derived else zero_tangent(x)
        for name, x in results.items()
    ]


def _transpose(
    cotangents: Sequence[Any], *values: Any, operation: Operator, names: Sequence[str]
) -> list[Array | None]:
    operands = dict(zip(names, values, strict=True))
    linear = {name: x.aval for name, x in operands.items() if ad.is_undefined_primal(x)}
    known = {name: x for name, x in operands.items() if name not in linear}
    pairs = zip(operation.dtypes, cotangents, strict=True)
    given = {name: x for name, x in pairs if not isinstance(x, ad.Zero)}
    results = operation.transpose(run, known, given, linear) if given else {}
    return list(map(results.get, names))


def _batch(
    axis_data: AxisData,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    operation: Any,
    names: Sequence[str],
) -> tuple[list[Array], list[int | None]]:
    """Gives the same kernel one more axis. Unbatched operands broadcast along it in place."""

    def one_shard(*shard: Array) -> list[Array]:
        results = scan_across_shards(run, operation, dict(zip(names, shard, strict=True)))
        return [results[name] for name in operation.dtypes]

    if axis_data.name in operation.shards:  # vmap can name its axis, whose rows are then shards.
        rows = jax.vmap(one_shard, tuple(dims), axis_name=axis_data.name, axis_size=axis_data.size)
        return rows(*operands), [0] * len(operation.results)
    batched = [(x, dim) for x, dim in zip(operands, dims, strict=True) if dim is not None]
    target = None
    if batched:
        # The batch axis stays where the fullest operand has it, so that that is not transposed.
        fullest, target = max(batched, key=lambda pair: sum(n != 1 for n in pair[0].shape))
        axes = tuple(d - (target >= d + fullest.ndim) for d in operation.axes)
        operation = operation.replace(axes=axes)
        operands = [
            jnp.expand_dims(x, target) if dim is None else jnp.moveaxis(x, dim, target)
            for x, dim in zip(operands, dims, strict=True)
        ]
    results = run(operation, dict(zip(names, operands, strict=True)))
    return list(results.values()), [target] * len(results)


builtin_p.def_evaluation(
    abstract=_abstract_eval,
    eager=_eager,
    lowered=_lowered,
    plain=functools.partial(_evaluate, None),
    get_name=lambda operation, **_: operation.title,
)
builtin_p.def_transforms(jvp=_jvp, transpose=_transpose, batch=_batch)
