"""One call of a patched function, which runs either on jaxscan or as it would have."""

from __future__ import annotations

import abc
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscan import _jax_compat
from jaxscan._api import associative, scans
from jaxscan._compiler.errors import Unsupported
from jaxscan._patch import benefit
from jaxscan._patch.benefit import Declined
from jaxscan._patch.regrouping import check_regrouping
from jaxscan._primitives import associative as associative_primitive
from jaxscan._primitives import builtin
from jaxscan._primitives.loop.entry import Replacement, TracedScan
from jaxscan._runtime import backends, notes

_MIN_STEPS = 32
_MIN_ELEMENTS = 2**16  # A cumulative sum needs no compiler, and is faster from this size on.
_MAX_REMEMBERED = 4096
_signature = functools.lru_cache(32)(inspect.signature)


class Call(abc.ABC):
    def __init__(
        self, name: str, place: str, stock: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self.name, self.place, self.stock, self.args, self.kwargs = name, place, stock, args, kwargs
        self.is_in_stock = False  # An error that JAX's function raises is the program's own.

    @staticmethod
    @abc.abstractmethod
    def why_too_small(*args: Any, **kwargs: Any) -> str | None:
        """Rules out most calls, in a microsecond or so."""

    def assess(self) -> str:
        """Says why jaxscan is faster. Raises Declined, or Unsupported."""
        if cause := self.why_too_small(*self.args, **self.kwargs):
            raise Declined(cause)
        return self.assess_large()

    @abc.abstractmethod
    def assess_large(self) -> str: ...

    @abc.abstractmethod
    def run(self) -> Any: ...

    def run_stock(self) -> Any:
        return self.stock(*self.args, **self.kwargs)

    @functools.cached_property
    def given(self) -> dict[str, Any]:
        """Has every argument, by the name that JAX's function has for it."""
        bound = _signature(self.stock).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments


def cause_of(error: Exception) -> str:
    is_expected = isinstance(error, Declined | Unsupported)
    return str(error) if is_expected else f"jaxscan refuses it with {error!r}."


def _why_too_short(steps: Any) -> str | None:
    is_long = isinstance(steps, int | np.integer) and steps >= _MIN_STEPS
    return None if is_long else f"it has fewer than {_MIN_STEPS} steps, or an unknown number."


def _check_unpartitioned(arrays: Any) -> None:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    if any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes):
        raise Declined("XLA may have sharded it, and would gather it for a kernel.")


def _backend(arrays: Any) -> backends.Backend:
    """Returns the back end that a call on these arrays will probably be lowered for."""
    if _jax_compat.setting("jax_disable_jit"):
        raise Declined("jit is disabled.")
    with jax.ensure_compile_time_eval():
        platform = backends.platform_of([x for x in arrays if not isinstance(x, jax.core.Tracer)])
    if (backend := backends.lookup(platform)) is None:
        raise Declined(notes.NO_KERNELS)
    return backend


def _extent(x: Any, axis: Any) -> int:
    """Is 0 for anything that is not an array with a known extent along the axis."""
    shape = x.shape if isinstance(x, Array | np.ndarray) else ()
    is_axis = isinstance(axis, int | np.integer) and -len(shape) <= axis < len(shape)
    return shape[axis] if is_axis and isinstance(shape[axis], int) else 0


def _copies(arrays: Any) -> int:
    """Counts the copies of a call that `vmap` has made."""
    return max((math.prod(n for _, n in _jax_compat.mapped_axes(x)) for x in arrays), default=1)


def _outline(x: Any) -> Hashable:
    """Tells most arguments apart, but not two closures of one function, or two arrays alike."""
    return x if isinstance(x, int) else getattr(x, "__code__", getattr(x, "shape", None))


class _WithFunction(Call):
    """A call that is given a function, and so needs a kernel to be compiled."""

    # To assess a call takes longer than many calls do, and outside `jit` it would be done for each.
    _declined: dict[Hashable, str] = {}  # noqa: RUF012

    def assess_large(self) -> str:
        if _jax_compat.is_tracing():
            return self.assess_afresh(True)
        # Another call with the same key may do more work. To leave that one to JAX too is safe.
        key = self.place, *map(_outline, jax.tree.leaves((self.args, self.kwargs)))
        if (cause := self._declined.get(key)) is not None:
            raise Declined(cause)
        try:
            return self.assess_afresh(False)
        except Exception as error:
            if len(self._declined) < _MAX_REMEMBERED and not self.is_in_stock:
                self._declined[key] = cause_of(error)
            raise

    @abc.abstractmethod
    def assess_afresh(self, is_jitted: bool) -> str: ...


class Scan(_WithFunction):
    """The step is traced only once, whichever runs it, because it may have side effects."""

    traced: TracedScan | None = None
    replacement: Replacement

    @staticmethod
    def why_too_small(
        f: Any = None, init: Any = None, xs: Any = None, length: Any = None, *_: Any, **__: Any
    ) -> str | None:
        if length is None:
            length = _extent(next(iter(jax.tree.leaves(xs)), None), 0)
        return _why_too_short(length)

    def assess_afresh(self, is_jitted: bool) -> str:
        leaves = jax.tree.leaves((self.given["init"], self.given["xs"]))
        if not all(
            isinstance(x, Array | np.ndarray | np.generic | complex | float | int) for x in leaves
        ):
            raise Declined("it takes what is not an array.")
        unroll = self.given["unroll"]
        if unroll if isinstance(unroll, bool) else unroll == 0:
            raise Declined("it asks to be unrolled whole.")
        backend = _backend(leaves)
        backend.toolchain.check_compiler()
        self.is_in_stock = True
        self.traced = TracedScan(super().run_stock)
        self.is_in_stock = False
        self.replacement = benefit.replacement_of(self.traced)
        copies = _copies(self.traced.constants.values())
        xs = jax.tree.leaves(self.given["xs"])
        is_transposed = any(dim == 0 for x in xs for dim, _ in _jax_compat.mapped_axes(x))
        loop = self.replacement.loop
        return benefit.of_loop(loop, backend.platform, copies, is_transposed, is_jitted)

    def run(self) -> Any:
        assert self.traced is not None
        return self.traced.evaluate(self.replacement)

    def run_stock(self) -> Any:
        return super().run_stock() if self.traced is None else self.traced.evaluate()


class AssociativeScan(_WithFunction):
    @staticmethod
    def why_too_small(
        fn: Any = None, elems: Any = None, reverse: Any = False, axis: Any = 0, *_: Any, **__: Any
    ) -> str | None:
        return _why_too_short(_extent(next(iter(jax.tree.leaves(elems)), None), axis))

    def assess_afresh(self, is_jitted: bool) -> str:
        fn, (leaves, tree) = self.given["fn"], jax.tree.flatten(self.given["elems"])
        if any(jax.typeof(x).weak_type for x in leaves):
            raise Declined("its elements are weakly typed.")
        _check_unpartitioned(leaves)
        _backend(leaves).toolchain.check_compiler()
        axis = self.given["axis"] % leaves[0].ndim

        def combine(earlier: list[Array], later: list[Array]) -> list[Array]:
            return jax.tree.leaves(fn(*(jax.tree.unflatten(tree, x) for x in (earlier, later))))

        def as_loop() -> Any:
            steps = [jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1) for x in leaves]
            first = [x[0] for x in steps]
            return _jax_compat.lax_scan(lambda *pair: (combine(*pair),) * 2, first, steps)

        loop = benefit.replacement_of(TracedScan(as_loop)).loop
        reason = benefit.of_combine(loop, _copies(leaves), is_jitted)
        check_regrouping(combine, leaves, axis)
        return reason

    def run(self) -> Any:
        return associative.associative_scan(**self.given)(associative_primitive.run)


class Cumulative(Call):
    @staticmethod
    def why_too_small(*args: Any, **kwargs: Any) -> str | None:
        x = args[0] if args else kwargs.get("a", kwargs.get("operand"))
        size = x.size if isinstance(x, Array | np.ndarray) else None
        is_large = isinstance(size, int) and size * _copies([x]) >= _MIN_ELEMENTS
        return (
            None
            if is_large
            else f"it has fewer than {_MIN_ELEMENTS:,} elements, or an unknown number."
        )

    def assess_large(self) -> str:
        x, axis = next(iter(self.given.values())), self.given["axis"]
        if cause := _why_too_short(x.size if axis is None else _extent(x, axis)):
            raise Declined(cause)
        _check_unpartitioned([x])
        _backend([x])
        return f"it scans {x.size * _copies([x]):,} elements in one pass"

    def run(self) -> Any:
        (_, x), *options = self.given.items()
        return _cumulative(self.name, self.stock, tuple(options), x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _cumulative(name: str, function: Callable[..., Array], options: Any, x: Array) -> Array:
    stock, given = functools.partial(function, **dict(options)), dict(options)
    expected = jax.eval_shape(stock, x)  # It raises if JAX refuses the arguments.
    kind = jnp.floating if name == "cumlogsumexp" else jnp.number
    if expected.weak_type or not jnp.issubdtype(expected.dtype, kind):
        raise Declined("its result is weakly typed, or of a type that has no kernel.")

    def ours(x: Array) -> Array:
        scan, reverse = getattr(scans, name), given.get("reverse", False)
        return scan(x.astype(expected.dtype), given["axis"], reverse=reverse)(builtin.run)

    if name in ("cumsum", "cumprod"):
        return ours(x)
    site = notes.site.value

    def stock_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        cause = "jaxscan's derivative would differ by more than rounding, as at a tie."
        note = notes.Fallback(name, cause)
        with notes.site(site):
            return jax.jvp(lambda x: notes.attach(stock(x), note), primals, tangents)

    with_stock_derivative = jax.custom_jvp(ours)
    with_stock_derivative.defjvp(stock_jvp)
    return with_stock_derivative(x)
