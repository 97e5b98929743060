"""Tests whether the results of `lax.associative_scan` depend on how its steps are grouped.

A kernel groups them differently from JAX. The values then agree only if the combine is associative
at the program's data, and the derivatives only if it stays so under every perturbation of the
elements and of what it closes over. Those are traced, so the test uses seeded random samples.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxscan._compiler.scalar.dtypes import is_inexact
from jaxscan._jax_compat import is_impure, is_tracing
from jaxscan._operation import Leaves
from jaxscan._patch.benefit import Declined

_MAX_SAMPLE_COUNT, _MAX_SAMPLE_SIZE = 64, 4096  # In steps, and in elements of all the steps.
# The bounds of each trial's samples. A combine may be undefined for negative numbers.
_SAMPLE_RANGES = ((-2, 2), (0.25, 1), (1, 5))
_TOLERANCE_EXPONENT = 0.75  # The relative tolerance is the dtype's epsilon to this power.


def check_regrouping(
    combine: Callable[[Leaves, Leaves], Leaves], leaves: Sequence[Array], axis: int
) -> None:
    """Raises Declined unless both groupings of three elements have one value and one VJP."""
    step_size = max(x.size // x.shape[axis] for x in leaves)
    count = np.clip(_MAX_SAMPLE_SIZE // max(step_size, 1), 1, _MAX_SAMPLE_COUNT)
    avals = [
        jax.ShapeDtypeStruct((*x.shape[:axis], int(count), *x.shape[axis + 1 :]), x.dtype)
        for x in leaves
    ]
    with jax.default_matmul_precision("highest"):  # A GPU's default would exceed the tolerance.
        jaxpr = jax.make_jaxpr(combine)(avals, avals)
    traced = {i: x.aval for i, x in enumerate(jaxpr.consts) if isinstance(x, jax.core.Tracer)}

    def combine_three(is_left: bool, closure: dict[int, Array], *elements: Leaves) -> Any:
        consts = list((dict(enumerate(jaxpr.consts)) | closure).values())

        def apply(earlier: Leaves, later: Leaves) -> Leaves:
            return jax.core.eval_jaxpr(jaxpr, consts, *earlier, *later)

        a, b, c = elements
        results = apply(apply(a, b), c) if is_left else apply(a, apply(b, c))
        return list(filter(is_inexact, results)), results

    def compute_values(is_left: bool, _: Leaves, *operands: Any) -> Leaves:
        return combine_three(is_left, *operands)[1]

    def compute_vjp(is_left: bool, cotangents: Leaves, *operands: Any) -> Leaves:
        _, pullback, _ = jax.vjp(functools.partial(combine_three, is_left), *operands, has_aux=True)
        return list(filter(is_inexact, jax.tree.leaves(pullback(cotangents))))

    types = list(filter(is_inexact, avals)), traced, avals, avals, avals
    for function, subject in ((compute_values, "values"), (compute_vjp, "derivatives")):
        if not _compare_groupings(function, types):
            raise Declined(
                f"its function is not associative for arbitrary operands, so its {subject} may "
                "depend on how steps are grouped."
            )


def _compare_groupings(function: Callable[..., Leaves], types: Sequence[Any]) -> bool:
    """Returns whether `function(True, *samples)` and `function(False, *samples)` agree."""
    program = jax.make_jaxpr(lambda *xs: [function(x, *xs) for x in (True, False)])(*types)
    if is_impure(program):
        raise Declined("a derivative in its function has a side effect, or names an axis of vmap.")
    run = jaxpr_as_fun(program)
    if is_tracing():  # Outside `jit` each call is tested, and single operations are compiled once.
        run = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})
    random, errors = np.random.default_rng(0), []
    for bounds in _SAMPLE_RANGES:
        samples = [_draw_sample(random, bounds, x) for x in program.in_avals]
        with _evaluate_eagerly():
            results = jax.device_get(run(*samples))
        half = len(results) // 2
        errors.append(list(map(_measure_error, results[:half], results[half:])))
    return bool((np.fmax.reduce(errors) <= 1).all())


@contextlib.contextmanager
def _evaluate_eagerly() -> Iterator[None]:
    """Suspends the program's traces, mesh and debugging options."""
    with (
        jax.core.eval_context(),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _draw_sample(random: np.random.Generator, bounds: tuple[float, float], aval: Any) -> np.ndarray:
    values, imaginary = random.uniform(*bounds, (2, *aval.shape))
    if jnp.issubdtype(aval.dtype, jnp.complexfloating):
        values = values + 1j * imaginary
    elif aval.dtype == bool:
        values = values > np.mean(bounds)
    elif not is_inexact(aval):
        values = np.rint(values).astype(int)
    return np.asarray(values).astype(aval.dtype)


def _measure_error(left: np.ndarray, right: np.ndarray) -> float:
    """Returns the normwise error as a multiple of the tolerance, or NaN if nothing is finite."""
    if not is_inexact(left) or not left.size:
        return 0 if np.array_equal(left, right) else np.inf
    tolerance = float(jnp.finfo(left.dtype).eps) ** _TOLERANCE_EXPONENT
    pair = np.array([left, right], complex).reshape(2, -1)
    pair = pair[:, np.isfinite(pair).all(0)]
    if not pair.size:
        return np.nan
    scale = np.linalg.norm(pair[0]) + np.finfo(float).tiny
    return float(np.linalg.norm(pair[0] - pair[1])) / float(scale) / tolerance
