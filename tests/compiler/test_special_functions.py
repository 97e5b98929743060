"""JAX's elementwise functions inside a combine. A new JAX may build one from new primitives."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.custom import on_pairs
from tests.support.internals import Combine, Unsupported, adjoint, scalars
from tests.support.transforms import with_derivatives

# These loop until they converge, or are rare in a recurrence. docs/combines.md lists them.
NOT_COMPILED = {
    *("gcd", "lcm", "i0", "i0e", "i1", "i1e", "exp1", "expi", "expn", "hyp1f1", "hyp2f1", "zeta"),
    *("betainc", "betaincinv", "gammainc", "gammaincc", "gammaincinv", "gammainccinv"),
    "polygamma",  # It compiles for a constant order, which is tested below.
}
SIGNATURES = ("f", "ff", "fi", "i", "ii", "if", "fff")


def signature(function):
    """The first types of operand for which every result has the operands' shape, or None."""

    def keeps(types, shape):
        operands = [jax.ShapeDtypeStruct(shape, t) for t in types]
        results = jax.eval_shape(lambda x: function(*x), operands)
        return {x.shape for x in jax.tree.leaves(results)} == {shape}

    for types in SIGNATURES:
        try:
            if all(keeps(types, shape) for shape in [(5,), (), (2, 3)]):
                return types
        except Exception:
            continue
    return None


def elementwise(module):
    """By name, each function and its types."""
    with warnings.catch_warnings(action="ignore"):
        return {
            name: (function, types)
            for name, function in sorted(vars(module).items())
            if callable(function) and not inspect.isclass(function)
            if not name.startswith(("_", "save", "load", "set_", "from"))  # Some have effects.
            if name not in NOT_COMPILED and (types := signature(function))
        }


def compile_with_gradient(function, types):
    def combine(earlier, later):
        results = jax.tree.leaves(function(*later[1:]))
        return [earlier[0] + sum(jnp.real(x).astype("f") for x in results), *later[1:]]

    leaves = [jax.ShapeDtypeStruct((1, 4), t) for t in "f" + types]
    with warnings.catch_warnings(action="ignore"):
        traced = Combine(jax.make_jaxpr(combine)(leaves, leaves), 0)
        scalars.scalarise(traced)
        names = [("x", i) for i in range(len(leaves))]
        floats = tuple(name for name, x in zip(names, leaves, strict=True) if x.dtype == "f")
        try:
            adjoint.backward(traced, frozenset([*names, ("d_out", 0)]), floats)
        except (NotImplementedError, TypeError, ValueError):  # Then JAX must have none either.
            with pytest.raises((NotImplementedError, TypeError, ValueError)):
                with_derivatives(combine, ([np.ones(x.shape, x.dtype) for x in leaves],) * 2)


@pytest.mark.parametrize(("module", "least"), [(jnp, 100), (jax.nn, 20), (special, 25)])
@pytest.mark.ci
def test_every_elementwise_function_compiles(module, least):
    with jax.numpy_rank_promotion("allow"):
        functions, refusals = elementwise(module), {}
        for name, (function, types) in functions.items():
            try:
                compile_with_gradient(function, types)
            except Unsupported as error:
                refusals[name] = str(error)
    assert len(functions) >= least
    assert not refusals


def by_kernel(function, x):
    return on_pairs(lambda _, later: function(later), x, x)


POSITIVE = np.concatenate([np.geomspace(1e-3, 1e4, 150), np.linspace(0.1, 12, 150)])
REALS = np.concatenate([POSITIVE, -np.arange(20) - 0.3, -np.arange(20) - 0.8])
TAILS = 1 - np.geomspace(2e-7, 0.5, 100)
UNIT = np.concatenate([TAILS, -TAILS, np.geomspace(1e-20, 0.5, 100), [0, 1, -1, 2]])
# The function, SciPy's, the points, and the size below which the error is absolute, near a zero.
CASES = {
    "gammaln": (special.gammaln, scipy.special.gammaln, [*REALS, 0, -1, np.inf], 1),
    "digamma": (special.digamma, scipy.special.digamma, [*REALS, 0, -0.0, -1, np.inf], 2),
    **{
        f"polygamma {m}": (
            lambda x, m=m: lax.polygamma(x.dtype.type(m), x),
            functools.partial(scipy.special.polygamma, m),
            REALS if m == 1 else POSITIVE,
            0,
        )
        for m in (1, 2, 8)
    },
    "erfinv": (special.erfinv, scipy.special.erfinv, UNIT, 0),
    "ndtr": (special.ndtr, scipy.special.ndtr, np.linspace(-2, 6, 100), 0),
    "ndtri": (special.ndtri, scipy.special.ndtri, np.linspace(0.001, 0.999, 100), 1),
    "ldexp": (lambda x: jnp.ldexp(x, -7), lambda x: np.ldexp(x, -7), [*REALS, 0, np.inf], 0),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", CASES)
def test_values(generated, x64, name, dtype):
    ours, exact, points, least = CASES[name]
    x, eps = np.array(points, dtype), np.finfo(dtype).eps
    with np.errstate(all="ignore"):
        expected = exact(x.astype("f8")).astype(dtype)
    assert_allclose(by_kernel(ours, x), expected, 16 * eps, 16 * eps * least)


def test_a_likelihood_and_its_gradient(generating):
    def score(x):
        return special.gammaln(x) + special.digamma(x) + special.erfinv(x / 4) + jnp.ldexp(x, 3)

    x = np.linspace(0.2, 3.8, 50, dtype="f")
    ours, theirs = (with_derivatives(f, (x,)) for f in (functools.partial(by_kernel, score), score))
    jax.tree.map(functools.partial(assert_allclose, rtol=2e-5, atol=1e-5), ours, theirs)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8"])
def test_population_count(generated, x64, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 100, dtype, endpoint=True)
    assert_array_equal(by_kernel(lax.population_count, x), lax.population_count(x))


@pytest.mark.parametrize("name", ["sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi"])
def test_functions_of_half_turns(name):
    if not hasattr(lax, name):
        pytest.skip("this JAX does not have it")
    x = np.concatenate([np.linspace(-0.99, 0.99, 50), [0, 1, -3, 1000.25, 2**25]], dtype="f")
    assert_allclose(by_kernel(getattr(lax, name), x), getattr(lax, name)(x), 2e-5)
