"""Complex functions at infinities, signed zeros and the edge of overflow agree with XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from tests.support.loops import mapped

PARTS = np.float32([0, 1e-30, 0.5, 1, 2, 50, 88.9, 89.3, 100, 1e20, 3e38, np.inf])
PARTS = np.concatenate([PARTS, -PARTS])
NUMBERS = np.stack(np.meshgrid(PARTS, PARTS), -1).view("c8").ravel()
UNARY = [jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.sin, jnp.cos, jnp.tanh]
UNARY += [jnp.square, jnp.reciprocal, jnp.sign, jax.nn.sigmoid]


@np.errstate(all="ignore")
def find_matches(actual, expected):
    actual, expected = (np.asarray(x, "c8").ravel()[:, None].view("f4") for x in (actual, expected))
    scale = np.abs(expected).max(1, initial=0, where=np.isfinite(expected), keepdims=True)
    return ((actual == expected) | (np.abs(actual - expected) <= 1e-4 * scale + 1e-37)).all(1)


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    ("functions", "operands"),
    [(UNARY, [NUMBERS]), ([jnp.divide], [x.ravel() for x in np.meshgrid(NUMBERS, NUMBERS)])],
    ids=["unary", "division"],
)
def test_results_are_right_wherever_those_of_xla_are(generating, functions, operands):
    def apply_all(*arrays):
        return [function(*arrays) for function in functions]

    results = mapped(apply_all)(jaxscan.scan, *(x[None] for x in operands))
    with jax.default_device(jax.devices("cpu")[0]):
        stock = jax.jit(apply_all)(*operands)
        with jax.enable_x64(True):
            exact = jax.jit(apply_all)(*(x.astype("c16") for x in operands))
    for function, actual, single, double in zip(functions, results, stock, exact, strict=True):
        is_checked = find_matches(single, double)
        is_wrong = is_checked & ~find_matches(actual, double)
        assert is_checked.mean() > 0.4
        assert not is_wrong.any(), (function, [x[is_wrong][:5] for x in operands])
