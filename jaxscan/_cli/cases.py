"""The calls that `jaxscan check` runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscan import reference
from jaxscan._tuning.schedule import Family

_LARGE = 19


def _times(a: Any, b: Any) -> Any:
    return (a[..., None] * b[..., None, :, :]).sum(-2)  # A GPU's `@` may round its factors.


def _affine(earlier: Any, later: Any) -> Any:
    return _times(later[0], earlier[0]), _times(later[0], earlier[1]) + later[1]


def _affine_loop(module: ModuleType, maps: Any, terms: Any, **flags: bool) -> Any:
    def step(state: Any, inputs: Any) -> Any:
        # A large map is applied by a solve, for its inverse only permutes and negates too.
        apply = jnp.linalg.solve if maps.shape[-1] > 2 else _times
        return (apply(inputs[0], state) + inputs[1],) * 2

    return module.scan(step, jnp.zeros_like(terms[0]), (maps, terms), **flags)[::-1]


def _run_shared_carry_loop(module: ModuleType, signs: Any, terms: Any, **flags: bool) -> Any:
    """One carry lacks the batch axes, and is indexed by a counter. The other is summed."""

    def take_step(state: Any, inputs: Any) -> Any:
        shared, states, counter = state
        shared = jnp.roll(shared, 1) * inputs[0]
        states = states * shared[counter % len(shared)] + inputs[1]
        return (shared, states, counter + 1), (states, states.sum())

    initial = signs[0], jnp.zeros_like(terms[:, 0]), jnp.int32(0)
    inputs = signs, terms.swapaxes(0, 1)
    (shared, _, _), (states, sums) = module.scan(take_step, initial, inputs, **flags)
    return states.swapaxes(0, 1), jnp.concatenate([shared, sums])


@dataclasses.dataclass(frozen=True)
class Case:
    function: str
    dtype: str
    shape: tuple[int, int, int]  # The axis is the middle one.
    options: tuple[str, ...]
    family: Family | None = None  # On CUDA it runs on this family too.
    shared_size: int = 0  # A loop has a carry of this many scalars that its problems share.

    def __str__(self) -> str:
        words = [self.function, self.dtype, str(self.shape), *self.options, self.family]
        words += [f"shared carry of {self.shared_size}"] * bool(self.shared_size)
        return " ".join(filter(None, words))

    @property
    def needs_x64(self) -> bool:
        return self.dtype in ("float64", "complex128", "int64")

    @property
    def is_custom(self) -> bool:
        return self.function in ("associative_scan", "scan")

    def operands(self) -> dict[str, np.ndarray]:
        """With gains of magnitude 1 and small whole terms, little rounds and no step is lost."""
        random = np.random.default_rng(0)
        if self.shared_size:
            signs = random.choice([1, -1], (self.shape[1], self.shared_size))
            x = random.integers(-3, 4, self.shape)
            return {"a": signs.astype(self.dtype), "x": x.astype(self.dtype)}
        if "large" in self.options:
            signed = np.diag(random.choice([1, -1], _LARGE)).astype(self.dtype)
            maps = signed[random.random((*self.shape, _LARGE)).argsort()]
            x = random.integers(-3, 4, (*self.shape, _LARGE, 1))
            return {"a": maps, "x": x.astype(self.dtype)}
        if self.is_custom:
            flips = np.array([[[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1], [1, 0]]], self.dtype)
            x = random.integers(-3, 4, (*self.shape, 2, 1)).astype(self.dtype)
            maps = (*self.shape[:2], 1) if "broadcast" in self.options else self.shape
            return {"a": flips[random.integers(0, 3, maps)], "x": x}
        gains = [1, -1, 1j, -1j] if self.dtype.startswith("complex") else [1, -1]
        x = random.integers(-3, 4, self.shape)
        if self.function in ("cumprod", "reduce:prod"):
            x = random.choice(gains, self.shape)
        elif self.function in ("cummax", "cummin", "reduce:max", "reduce:min"):
            x = x.cumsum(1)  # A random walk sets records all along the line.
        operands: dict[str, np.ndarray] = {"x": x}
        if self.function == "linear_recurrence":
            shared = (1, self.shape[1], 1) if "broadcast" in self.options else self.shape
            operands["a"] = random.choice(gains, shared)
        if "initial" in self.options:
            operands["initial"] = x[:, -1]
        operands = {name: x.astype(jnp.dtype(self.dtype)) for name, x in operands.items()}
        if "resets" in self.options:
            operands["resets"] = random.random(self.shape) < 2 / self.shape[1]
        return operands

    def evaluate(self, module: ModuleType, operands: Any) -> Callable[[], list[np.ndarray]]:
        """Returns a function that runs the case on the default device. It compiles only once."""
        names = ("reverse", "exclusive", "return_indices")
        flags = {name: True for name in names if name in self.options}

        # Optimising the reference would take most of the check's time.
        quick = {"xla_backend_optimization_level": 0} if module is reference else None

        @functools.partial(jax.jit, compiler_options=quick)
        def program(operands: dict[str, Any]) -> Any:
            if self.function.startswith("reduce:"):
                op = self.function.removeprefix("reduce:")
                axes = (0, 2) if "outer axes" in self.options else 1
                nan = "ignore" if op == "mean" else "propagate"  # Otherwise a mean is a sum.
                return module.reduce(operands["x"], op, axes, nan=nan, **flags)
            inputs = [operands.pop(name) for name in ("a", "x") if name in operands]

            def scan(*inputs: Any) -> Any:
                if self.shared_size:
                    return _run_shared_carry_loop(module, *inputs, **flags)
                if self.function == "scan":
                    return jax.vmap(functools.partial(_affine_loop, module, **flags))(*inputs)
                if self.is_custom:
                    out, final = module.associative_scan(
                        _affine, inputs, axis=1, return_final=True, **flags
                    )
                    return out[1], final[1]
                function = getattr(module, self.function)
                return function(*inputs, 1, return_final=True, **operands, **flags)

            if "gradient" not in self.options:
                return scan(*inputs)
            results, pullback = jax.vjp(scan, *inputs)
            return results, pullback((inputs[-1], jnp.ones_like(results[1])))

        return lambda: jax.device_get(jax.tree.leaves(program(operands)))


# Long rows, short rows, narrow columns, and wide ones that are aligned, ragged and short. On a GPU
# the long ones have enough tiles for several levels of the tree.
_SHAPES = [
    (1, 600_011, 1), (4099, 37, 1), (2, 50_021, 3), (2, 3001, 96), (1, 2503, 131), (3, 5, 9001),
]  # fmt: skip
_OPTIONS = [
    (),
    ("reverse", "initial"),
    ("exclusive", "resets"),
    ("reverse", "exclusive", "initial", "resets"),
    ("reverse",),
]
_REAL = ("float32", "float64", "int32", "int64")
_COMPLEX = ("complex64", "complex128")
_KERNELS = [
    *(("cumsum", dtype, ()) for dtype in (*_REAL, *_COMPLEX, "bfloat16", "float16")),
    *(("cumprod", dtype, ()) for dtype in _REAL + _COMPLEX),
    *(("cumlogsumexp", dtype, ()) for dtype in _REAL[:2]),
    *(("cummin", dtype, ()) for dtype in _REAL),
    *(("cummax", dtype, ("return_indices",)) for dtype in _REAL),
    *(("linear_recurrence", dtype, ("broadcast",)) for dtype in _REAL[2:]),
    *(("linear_recurrence", dtype, ("gradient",)) for dtype in _REAL[:2] + _COMPLEX),
]
CASES = [
    Case(function, dtype, shape, options + more)
    for (function, dtype, more), shape, options in zip(
        _KERNELS, itertools.cycle(_SHAPES), itertools.cycle(_OPTIONS)
    )
]
_REDUCTIONS = [
    *((op, dtype, ()) for op in ("sum", "prod") for dtype in _REAL + _COMPLEX),
    *(("mean", dtype, ()) for dtype in _REAL[:2] + _COMPLEX),
    *((op, dtype, ()) for op in ("norm2", "logsumexp") for dtype in _REAL[:2]),
    *(("min", dtype, ()) for dtype in _REAL),
    *(("max", dtype, ("return_indices",)) for dtype in _REAL),
]
CASES += [
    Case(f"reduce:{op}", dtype, shape, options + more)
    for (op, dtype, more), (shape, options) in zip(
        _REDUCTIONS,
        itertools.cycle(
            [(shape, ()) for shape in _SHAPES]
            + [(shape, ("outer axes",)) for shape in ((301, 7, 49), (90, 5, 640), (2, 9001, 2))]
        ),
    )
]
# The lanes of a loop take the columns, which then share the maps; then the rows, and then
# the elements of one large state.
CASES += [
    Case("scan", "float32", (2, 301, 96), ("broadcast", "gradient")),
    Case("scan", "float32", (131, 77, 1), ("reverse", "gradient")),
    Case("scan", "float32", (3, 41, 1), ("large", "gradient")),
]
# An optimiser can lose the stores of a carry or a checkpoint that only the first lane makes.
CASES += [
    Case("scan", "float32", (3, 37, 101), ("gradient",), shared_size=8),
    Case("scan", "float32", (1, 70, 333), ("reverse", "gradient"), shared_size=9),
    Case("scan", "float64", (7, 21, 50), ("gradient",), shared_size=12),
    Case("scan", "int32", (1, 19, 40), (), shared_size=8),
]
# Each of these has NVRTC compile an instance. Between them they reach every kernel of the families.
CASES += [
    Case("cumlogsumexp", "float32", (9, 3501, 1), ("reverse", "initial"), "rows"),
    Case("cumsum", "bfloat16", (4099, 37, 1), ("exclusive", "resets"), "rows"),
    Case("linear_recurrence", "float32", (1, 200_003, 1), ("gradient",), "long_lines"),
    Case("cummax", "float32", (2, 251, 131), ("return_indices", "resets"), "panels"),
    Case("linear_recurrence", "float32", (1, 3001, 33), ("reverse", "gradient"), "panels"),
    Case("reduce:max", "float32", (37, 4100, 1), ("return_indices",), "row_reductions"),
    Case("reduce:sum", "float32", (2, 401, 96), (), "panels"),
    Case("reduce:min", "float32", (1, 5003, 40), ("return_indices",), "panels"),
    Case("associative_scan", "float32", (2, 3001, 3), ("reverse", "gradient"), "panels"),
]
