"""Checks and flattens the pytree, the combine and the states of a call with a user's combine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscan._api import arguments, types
from jaxscan._operation import Leaves, Names, Operation
from jaxscan._sharding import explicit
from jaxscan._sharding.steps import segment_starts

CombineFunction = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Elements:
    """A call's pytree, checked and flattened."""

    function: str
    fn: CombineFunction
    leaves: Leaves
    paths: list[str]
    tree: jax.tree_util.PyTreeDef
    axis: int

    @classmethod
    def of(cls, function: str, fn: Any, elems: Any, axis: Any) -> Elements:
        if not callable(fn):
            raise TypeError(f"{function}: fn must be callable, not {type(fn).__name__}.")
        named, tree = jax.tree.flatten_with_path(elems)
        paths = [jax.tree_util.keystr(path) for path, _ in named]
        leaves = [
            x if isinstance(x, Array) else jnp.asarray(arguments.array(function, f"elems{path}", x))
            for path, (_, x) in zip(paths, named, strict=True)
        ]
        if not leaves:
            raise ValueError(f"{function}: elems has no arrays.")
        index = arguments.integer(function, "axis", axis)
        index += leaves[0].ndim * (index < 0)  # As in lax, it counts from the first leaf's end.
        for path, x in zip(paths, leaves, strict=True):
            if not 0 <= index < x.ndim:
                raise ValueError(
                    f"{function}: axis {axis} is out of range for elems{path}, of shape {x.shape}."
                )
            if x.shape[index] != leaves[0].shape[index]:
                raise ValueError(
                    f"{function}: elems{paths[0]} has shape {leaves[0].shape} and elems{path} has "
                    f"shape {x.shape}. They must be as long along axis {index}."
                )
        return cls(function, fn, leaves, paths, tree, index)

    @property
    def length(self) -> Any:
        return self.leaves[0].shape[self.axis]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"elems{path}" for path in self.paths)

    def combine(self, earlier: Leaves, later: Leaves) -> Leaves:
        """Calls `fn`, and checks that it returns what it takes."""
        try:
            results = self._call(earlier, later)
        except (TypeError, ValueError) as error:
            if self._lacks_vmap():
                error.add_note(f"{self.function}: {self._vmap_advice}")
            raise
        if _types(results) != _types(later) and any(jax.typeof(x).weak_type for x in self.leaves):
            # A leaf that was made from a Python scalar takes the type of what it meets, as in lax.
            results = self._call(
                *(list(map(_like_leaf, side, self.leaves)) for side in (earlier, later))
            )
        if len(results) != len(later):
            raise TypeError(
                f"{self.function}: fn returned {len(results)} arrays, but elems has {len(later)}."
            )
        for name, given, made in zip(self.names, later, results, strict=True):
            if _types([made]) != _types([given]):
                advice = "They must be the same: broadcast or convert that leaf before the call."
                raise TypeError(
                    f"{self.function}: for {name}, fn took {given.dtype} of shape {given.shape} "
                    f"and returned {made.dtype} of shape {made.shape}. "
                    + (self._vmap_advice if self._lacks_vmap() else advice)
                )
        return results

    def _call(self, earlier: Leaves, later: Leaves) -> Leaves:
        results = self.fn(self.tree.unflatten(earlier), self.tree.unflatten(later))
        return [jnp.asarray(x) for x in jax.tree.leaves(results)]

    def _lacks_vmap(self) -> bool:
        """Whether `fn` is right for single elements, which do not have the axis."""
        single = [
            jax.ShapeDtypeStruct(x.shape[: self.axis] + x.shape[self.axis + 1 :], x.dtype)
            for x in self.leaves
        ]
        try:
            return _types(jax.eval_shape(lambda x: self._call(x, x), single)) == _types(single)
        except Exception:  # Then the user's first error is the one to show.
            return False

    @property
    def _vmap_advice(self) -> str:
        axes = f", {self.axis}, {self.axis}" if self.axis else ""
        return f"fn takes single elements, but gets several at once. Pass jax.vmap(fn{axes})."

    def state(self, name: str, value: Any) -> Leaves | None:
        """Converts a tree without the axis into leaves of one step."""
        if value is None:
            return None
        try:
            given = self.tree.flatten_up_to(value)
        except (ValueError, TypeError):
            raise TypeError(
                f"{self.function}: {name} must have the structure of elems, {self.tree}, not "
                f"{jax.tree.structure(value)}."
            ) from None
        states = []
        for path, x, leaf in zip(self.paths, self.leaves, given, strict=True):
            shape = x.shape[: self.axis] + x.shape[self.axis + 1 :]
            leaf = arguments.line_operand(self.function, name + path, leaf, shape)
            types.check_not_complex(self.function, name + path, leaf, x.dtype)
            leaf = jnp.asarray(types.place_integer(self.function, name + path, leaf, x.dtype))
            states.append(jnp.expand_dims(jnp.broadcast_to(leaf.astype(x.dtype), shape), self.axis))
        return states

    def resets(self, resets: Any, segment_ids: Any, reverse: bool, shards: Names) -> Array | None:
        """Returns the flags, with an axis for each up to the scanned one."""
        segments = arguments.segments(self.function, resets, segment_ids)
        if segments is None:
            return None
        (name, value), rank = segments, self.axis + 1
        given, prefixes = np.shape(value), {x.shape[:rank] for x in self.leaves}
        if len(prefixes) > 1 and given != (self.length,):
            raise ValueError(
                f"{self.function}: the leaves differ before axis {self.axis}, so {name} must have "
                f"shape ({self.length},), not {given}."
            )
        # A combine may mix the axes after the scanned one, so one flag serves them all.
        like = next((x for x in self.leaves if x.ndim == len(given)), self.leaves[0])
        shape = (*like.shape[:rank], *(1,) * (like.ndim - rank))
        full = arguments.segments_shape(self.function, name, given, shape, self.axis)
        value = jnp.asarray(value).reshape(full[:rank])
        if name == "resets":
            return jnp.broadcast_to(value, (*value.shape[:-1], self.length))
        scan = Operation(axes=(-1,), accumulator=value.dtype, reverse=reverse, shards=shards)
        return explicit.staged(lambda ids: segment_starts(scan, ids, self.length), value)

    def without_axis(self, leaves: Leaves) -> Any:
        return self.tree.unflatten([x.squeeze(self.axis) for x in leaves])


def _types(arrays: Any) -> list[Any]:
    return [(x.shape, x.dtype) for x in arrays]


def _like_leaf(x: Array, leaf: Array) -> Array:
    """Makes `x` weakly typed if `leaf` is."""
    weak_type = jax.typeof(leaf).weak_type
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=weak_type, sharding=None)
