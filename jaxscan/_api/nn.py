"""The sequence layers. Their arrays have the batch first, then the steps, and then the features."""

from __future__ import annotations

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscan._api import arguments
from jaxscan._layers import attention, selective
from jaxscan._layers.base import Layer


def selective_scan(
    u: ArrayLike,
    delta: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = None,
    *,
    z: ArrayLike | None = None,
    delta_bias: ArrayLike | None = None,
    delta_softplus: bool = False,
    initial_state: ArrayLike | None = None,
    output_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
) -> Any:
    """Mamba's recurrence: h = exp(delta A) h + delta u B, and y = (h C + D u) silu(z).

    Args:
        u: The input, of shape [B, T, D].
        delta: The step sizes, of the same shape.
        A: The rates, of shape [D, N]. They are usually negative.
        B: Of shape [B, T, N], or [B, T, G, N] if each of G runs of channels has its own.
        C: Likewise.
        D: The weights of a skip connection, of shape [D].
        z: The gate, with the shape of `u`. By default there is none.
        delta_bias: Of shape [D]. It is added to `delta` first.
        delta_softplus: Apply softplus to `delta` after that.
        initial_state: The state before the first step, of shape [B, D, N]. By default, zeros.
        output_final_state: Return the state after the last step too.
        segment_ids: Integers of shape [B, T] or [T]. The state is zeroed wherever they change.

    Returns:
        `(output, final_state)`, where the second is None unless it was asked for. The output has
        the shape and type of `u`. A state has 32 bits at least.
    """
    call = _Call("selective_scan")
    call.take("u", u, "B T D")
    call.take("delta", delta, "B T D")
    call.take("A", A, "D N")
    for name, x in (("B", B), ("C", C)):
        if call.take(name, x, "B T N", "B T G N") == 0:
            call.arrays[name] = call.arrays[name][:, :, None]
    call.check_multiple("D", "G", "channels", "groups")
    call.take_optional(D=(D, "D"), z=(z, "B T D"), delta_bias=(delta_bias, "D"))
    call.take_optional(initial_state=(initial_state, "B D N"))
    layer = selective.selective_scan(arguments.flag(call.name, "delta_softplus", delta_softplus))
    return call.finish(layer, output_final_state, segment_ids)


def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    output_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
) -> Any:
    """Gated linear attention: S = exp(g) S + k v', and o = scale S' q.

    Args:
        q: The queries, of shape [B, T, H, K].
        k: The keys, of the same shape.
        v: The values, of shape [B, T, HV, V]. Value head j uses key head `j // (HV // H)`.
        g: The logarithm of the decay, of shape [B, T, HV], or [B, T, HV, K] for one for each key.
            By default there is no decay.
        scale: A scalar. By default, `K ** -0.5`.
        initial_state: The state before the first step, of shape [B, HV, K, V]. By default, zeros.
        output_final_state: Return the state after the last step too.
        segment_ids: Integers of shape [B, T] or [T]. The state is zeroed wherever they change.

    Returns:
        `(output, final_state)`, where the second is None unless it was asked for. The output has
        the shape and type of `v`. A state has 32 bits at least.
    """
    call = _attention("linear_attention", q, k, v, g, scale, initial_state)
    return call.finish(attention.LINEAR_ATTENTION, output_final_state, segment_ids)


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | None,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    output_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
) -> Any:
    """The gated delta rule: S = exp(g) S, then S += beta k (v - S' k)', and o = scale S' q.

    It takes and returns what `linear_attention` does, and also `beta`, the rate of writing, of
    shape [B, T, HV]. The keys are not normalised here. The state stays bounded if they have unit
    length, and `beta` is from 0 to 2.
    """
    call = _attention("gated_delta_rule", q, k, v, g, scale, initial_state)
    call.take("beta", beta, "B T HV")
    return call.finish(attention.GATED_DELTA_RULE, output_final_state, segment_ids)


def _attention(name: str, q: Any, k: Any, v: Any, g: Any, scale: Any, initial_state: Any) -> _Call:
    call = _Call(name)
    call.take("q", q, "B T H K")
    call.take("k", k, "B T H K")
    call.take("v", v, "B T HV V")
    call.check_multiple("HV", "H", "value heads", "key heads")
    if g is not None and call.take("g", g, "B T HV", "B T HV K") == 0:
        call.arrays["g"] = call.arrays["g"][..., None]
    scale = max(call.sizes["K"], 1) ** -0.5 if scale is None else scale
    # A number, even one of NumPy's, becomes a weak float, and so does not decide the state's type.
    factor = float(scale) if isinstance(scale, Real) else arguments.array(name, "scale", scale)
    call.take("scale", 1.0 * factor if jnp.result_type(factor).kind in "iu" else factor, "")
    call.take_optional(initial_state=(initial_state, "B HV K V"))
    return call


class _Call:
    """Collects a layer's arrays, and checks that each named axis has one size in them all."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.arrays: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}

    def take(self, name: str, value: Any, *layouts: str) -> int:
        """Returns the number of the layout that the array has."""
        x = self.arrays[name] = arguments.array(self.name, name, value)
        if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.floating):
            raise TypeError(f"{self.name}: {name} must hold real floats, not {dtype}.")
        return self._match(name, np.shape(x), layouts)

    def take_optional(self, **given: tuple[Any, str]) -> None:
        for name, (value, layout) in given.items():
            if value is not None:
                self.take(name, value, layout)

    def _match(self, name: str, shape: tuple[int, ...], layouts: tuple[str, ...]) -> int:
        for number, axes in enumerate(map(str.split, layouts)):
            sizes = dict(zip(axes, shape, strict=False))
            if len(axes) == len(shape) and all(self.sizes.get(x, n) == n for x, n in sizes.items()):
                self.sizes |= sizes
                return number
        wanted = " or ".join(f"[{', '.join(x.split())}]" if x else "a scalar" for x in layouts)
        named = dict.fromkeys(x for layout in layouts for x in layout.split() if x in self.sizes)
        known = ", ".join(f"{x} = {self.sizes[x]}" for x in named)
        raise ValueError(
            f"{self.name}: {name} has shape {shape}, and must be {wanted}"
            f"{f', where {known}' if known else ''}."
        )

    def check_multiple(self, whole: str, part: str, wholes: str, parts: str) -> None:
        many, few = self.sizes[whole], self.sizes.get(part, 1)
        if few == 0 or many % few:
            raise ValueError(
                f"{self.name}: the {many} {wholes} cannot be shared equally among {few} {parts}."
            )

    def finish(self, layer: Layer, output_final_state: Any, segment_ids: Any) -> Any:
        returns_state = arguments.flag(self.name, "output_final_state", output_final_state)
        if segments := arguments.segments(self.name, None, segment_ids):
            (name, ids), steps = segments, (self.sizes["B"], self.sizes["T"])
            shape = arguments.segments_shape(self.name, name, np.shape(ids), steps, 1)
            is_whole = np.shape(ids) == steps
            self.arrays[name] = ids if is_whole else jnp.broadcast_to(ids.reshape(shape), steps)

        def run(engine: Any) -> Any:
            with jax.numpy_dtype_promotion("standard"):  # A layer mixes types by design.
                return engine(layer, returns_state, self.arrays)

        return run
