"""Custom combines from real programs, and the options and layouts of `associative_scan`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxscan
from benchmarks.combines import MODELS, kalman_elements
from jaxscan import reference
from tests.support import programs
from tests.support.custom import CHECKED, affine, agree, elements, loop, matrix, normal
from tests.support.problems import covering_flags, flag_sets
from tests.support.tolerance import Expected, assert_close, expect
from tests.support.transforms import assert_same_derivatives, expect_derivatives, with_derivatives
from tools import backends


def model_program(model, scan, reverse, elems):
    if model.startswith("kalman"):
        # The combine is associative only while its covariances are symmetric.
        elems = tuple((x + x.mT) / 2 if i in (2, 4) else x for i, x in enumerate(elems))
    return scan(MODELS[model].combine, elems, reverse)


@functools.cache
def expected_of(model, peer, length, reverse):
    function = functools.partial(model_program, model, peer, reverse)
    return expect_derivatives(function, (elements(model, length),))


@pytest.mark.slow_when_emulated(but=["complex diagonal", "packed blocks", "kalman", "tables"])
@pytest.mark.parametrize("backend", backends.platforms(), ids=lambda backend: backend.name)
@pytest.mark.parametrize("model", CHECKED)
def test_models(model, backend):
    """Checks values, JVPs and gradients. A fallback anywhere would warn, which is an error here."""
    flip = model in CHECKED[::2]
    peers = [(loop, 1100, flip), (lax.associative_scan, 3, not flip)]
    # XLA takes several seconds over each copy of the Kalman filter's combine.
    for peer, length, reverse in peers[: 1 if model.startswith("kalman") else 2]:
        function = functools.partial(model_program, model, jaxscan.associative_scan, reverse)
        built_in = model == "complex diagonal"
        with (backends.running_on if built_in else backends.generating_on)(backend):
            actual = with_derivatives(function, (elements(model, length),))
        assert_close(actual, expected_of(model, peer, length, reverse), 2e-5)


def test_kalman_likelihood_is_the_filters(generated):
    f, h = 0.9 * np.linalg.qr(normal(4, 4))[0], normal(2, 4, seed=1)
    q, r, data = np.eye(4, dtype="f") / 9, np.eye(2, dtype="f"), normal(300, 2)
    mean, covariance, total = np.zeros(4), np.zeros((4, 4)), 0
    for y in data:
        mean, covariance = f @ mean, f @ covariance @ f.T + q
        noise, surprise = h @ covariance @ h.T + r, y - h @ mean
        total -= (surprise @ np.linalg.solve(noise, surprise)) / 2
        total -= np.linalg.slogdet(2 * np.pi * noise)[1] / 2
        gain = np.linalg.solve(noise, h @ covariance).T
        mean, covariance = mean + gain @ surprise, covariance - gain @ h @ covariance
    out = jaxscan.associative_scan(MODELS["kalman"].combine, kalman_elements(data, f, q, h, r))
    np.testing.assert_allclose(out[1][-1], mean, atol=1e-5)
    np.testing.assert_allclose(out[5][-1], total, rtol=1e-5)


@pytest.mark.slow_when_emulated
def test_known_answers(generating):
    shears = np.array([[[1, 1], [0, 1]], [[1, 0], [1, 1]]])
    assert jaxscan.associative_reduce(jnp.matmul, shears).tolist() == [[2, 1], [1, 1]]
    flagged = MODELS["recurrence with flags"].combine
    elems = (np.float32([2, 3, 5]), np.ones(3, "f"), np.zeros(3, bool))
    assert jaxscan.associative_scan(flagged, elems)[1].tolist() == [1, 4, 21]
    assert jaxscan.associative_scan(flagged, elems, True)[1].tolist() == [9, 4, 1]


def test_options(generating):
    check_options(jaxscan, 700, flag_sets())


def test_options_of_the_reference():
    check_options(reference, 4, covering_flags())


def matrix_loop(a, b, initial, resets, reverse, exclusive):
    """The results of `matrix` in float64, with the final state."""
    identity = np.eye(2), np.zeros(2)
    out, state = [None] * len(a), initial or identity
    for t in range(len(a))[:: -1 if reverse else 1]:
        before = identity if resets is not None and resets[t] else state
        state = a[t] @ before[0].astype(float), a[t] @ before[1].astype(float) + b[t]
        out[t] = before if exclusive else state
    return tuple(map(np.stack, zip(*out, strict=True))), state


def check_options(module, length, all_flags):
    elems = elements("matrix recurrence", length)
    for flags in all_flags:
        initial = (normal(2, 2), normal(2)) if flags["initial"] else None
        resets = np.arange(length) % 97 == 2 if flags["resets"] else None
        options = flags | {"initial": initial, "resets": resets}
        values = jax.tree.map(np.float32, matrix_loop(*elems, **options))
        # A rotation mixes the entries of a matrix or vector, so they all have one scale.
        scales = jax.tree.map(lambda x: abs(x) + abs(x[..., ::-1]), values)
        scales = tuple((a, b + 1) for a, b in scales)  # Each step adds a term of about this size.
        options |= {"identity": (np.eye(2), 0), "return_final": True}
        scan = functools.partial(module.associative_scan, matrix, **options)
        assert_close(jax.jit(scan)(elems), Expected(values, scales))


@pytest.mark.parametrize("reverse", [False, True])
def test_derivatives_with_options(generating, reverse):
    elems = jax.tree.map(
        lambda x: x.reshape(3, 300, *x.shape[1:]), elements("matrix recurrence", 900)
    )
    resets = np.random.default_rng(0).random((3, 300)) < 0.004

    def program(scan, elems, initial):
        options = {"reverse": reverse, "axis": 1, "initial": initial, "resets": resets}
        if scan is not loop:
            return scan(jax.vmap(matrix), elems, return_final=True, **options)
        out = loop(jax.vmap(matrix), elems, **options)
        return out, tuple(x[:, 0 if reverse else -1] for x in out)

    agree(program, elems, (normal(3, 2, 2), normal(3, 2)), modes=("jvp", "vjp"))


@pytest.mark.parametrize("length", [1, 2, 9, 5000])
def test_reduce(generating, length):
    def program(scan, elems, initial):
        if scan is loop:
            return tuple(x[-1] for x in loop(matrix, elems, initial=initial))
        return jaxscan.associative_reduce(matrix, elems, initial=initial)

    a, b = elements("matrix recurrence", length)
    a /= np.linalg.norm(a[:, :1], axis=2, keepdims=True)  # Then no step is forgotten.
    agree(program, (a, b), (normal(2, 2), normal(2)), tolerance=2e-4)


def merge_intervals(earlier, later):
    """(first, last, sound). Any swapped, repeated or dropped step makes an interval unsound."""
    meets = earlier[..., 1] + 1 == later[..., 0]
    return jnp.stack([earlier[..., 0], later[..., 1], earlier[..., 2] & later[..., 2] & meets], -1)


def intervals(shape, reverse):
    lines = np.arange(shape[0] * shape[2], dtype=np.int32).reshape(shape[0], 1, shape[2])
    steps = np.arange(shape[1], dtype=np.int32)[:: -1 if reverse else 1, None] + lines
    elems = np.stack([steps, steps, np.ones_like(steps)], -1)
    return elems, np.stack([lines + 0 * steps, steps, np.ones_like(steps)], -1)


SHAPES = [
    (1, 1, 1), (1, 40_001, 1), (70, 3, 1), (5, 37, 2), (2, 3001, 3), (3, 130, 17), (1, 700, 131),
    (2, 2, 600),
]  # fmt: skip


@pytest.mark.optimised
def test_layouts(backend):
    for shape, reverse in itertools.product(SHAPES, (False, True)):
        elems, expected = intervals(shape, reverse)
        with backends.generating_on(backend):
            out, final = jaxscan.associative_scan(
                merge_intervals, elems, reverse, 1, return_final=True
            )
            assert_array_equal(out, expected)
        assert_array_equal(final, expected[:, 0 if reverse else -1])


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (0, 3, 1, 2), (3, 0, 1, 2), (0, 2, 3, 1)])
@pytest.mark.slow_when_emulated(but=["order0", "order2"])
def test_coupled_axis_anywhere(generating, order):
    def combine(*pair):
        return merge_intervals(*(x.transpose(np.argsort(order)) for x in pair)).transpose(order)

    for shape, reverse in zip(SHAPES[3:], itertools.cycle((False, True))):
        elems, expected = intervals(shape, reverse)
        scan = jax.jit(jaxscan.associative_scan, static_argnums=(0, 2, 3))
        out = scan(combine, elems.transpose(order), reverse, order.index(1))
        assert_array_equal(out, expected.transpose(order))


@pytest.mark.parametrize(
    ("count", "dtype"), [(2, "u1"), (5, "i2"), (8, "f4"), (16, "f8"), (21, "?")]
)
def test_elements_of_any_size(backend, x64, count, dtype):
    def latest(earlier, later):
        return jnp.where(later[..., -1:] > 0, later, earlier)

    x = (np.random.default_rng(0).random((3, 75, count)) * 100 - 30).clip(0).astype(dtype)
    with backends.generating_on(backend):
        out = jax.jit(functools.partial(jaxscan.associative_scan, latest, axis=1))(x)
    # Each result is the latest element whose last entry is positive, or else the first element.
    sources = np.maximum.accumulate(np.where(x[..., -1] > 0, np.arange(75), 0), 1)
    assert_array_equal(out, np.take_along_axis(x, sources[..., None], 1))


def test_strategies_give_the_same_bits(generating):
    elems, results = elements("matrix recurrence", 30_000), []
    for strategy in ("chained", "two_pass"):
        schedule = jaxscan.Schedule(strategy)
        function = functools.partial(jaxscan.associative_scan, matrix, schedule=schedule)
        results.append(with_derivatives(function, (elems,), ["vjp"]))
    assert_close(*results, 0)


@pytest.mark.slow_when_emulated
def test_leaves_that_broadcast(generating):
    """There is a decay for each step, a gain for each row and a state for each cell."""

    def combine(earlier, later):
        scale = jnp.exp(later["time"])[:, None, None] * later["gain"][:, :, None]
        state = scale * earlier["state"] + later["state"]
        return {
            "time": earlier["time"] + later["time"],
            "gain": earlier["gain"] * later["gain"],
            "state": state,
        }

    elems = {
        "time": -abs(normal(90)) / 9,
        "gain": np.tanh(normal(90, 3)),
        "state": normal(90, 3, 7),
    }
    agree(lambda scan, elems: scan(combine, elems), elems)
    halves = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), elems)
    exact = expect(functools.partial(loop, combine), jax.tree.map(np.float32, halves))
    rounded = exact.map(functools.partial(jax.tree.map, lambda x: x.astype(jnp.bfloat16)))
    assert_close(jaxscan.associative_scan(combine, halves), rounded, 2**-8)


def test_closures(generating):
    """The combine closes over a scalar, a value for each lane, a matrix, and a constant array."""
    known = np.linspace(0.5, 1, 6, dtype="f")

    def program(scan, elems, rate, rates, basis):
        @jax.jit
        @jax.vmap
        def combine(earlier, later):
            decay = jnp.exp(-later[0] * rate * rates * known)[:, None] ** jnp.float32([[1, 2]])
            moved = (earlier[1] @ basis * decay) @ jnp.linalg.inv(basis)
            return earlier[0] + later[0], moved + later[1]

        return scan(combine, elems)

    elems = (abs(normal(200)), normal(200, 6, 2))
    agree(program, elems, np.float32(0.3), abs(normal(6)), np.float32([[2, 1], [-1, 1]]))


def test_custom_derivatives_are_kept(generated):
    @jax.custom_jvp
    def add(x, y):
        return x + y

    add.defjvp(lambda xs, ts: (xs[0] + xs[1], ts[1]))  # It holds the earlier side constant.
    x = normal(40)
    gradient = jax.grad(lambda x: jaxscan.associative_scan(add, x) @ np.arange(40.0, dtype="f"))(x)
    assert_array_equal(gradient, np.arange(40))


@pytest.mark.slow_when_emulated
def test_gradient_at_ties_is_conserved(generating):
    """Adding to every score of a step adds as much to each best path, however ties are split."""

    def viterbi(earlier, later):
        return (earlier[..., :, :, None] + later[..., None, :, :]).max(-2)

    scores = np.random.default_rng(0).integers(0, 2, (600, 2, 2)).astype("f")
    gradient = jax.grad(lambda x: jaxscan.associative_scan(viterbi, x)[-1, 0, 0])(scores)
    np.testing.assert_allclose(gradient.sum((1, 2)), 1, rtol=1e-5)
    np.testing.assert_allclose(gradient[:-1].sum(1), gradient[1:].sum(2), atol=1e-5)
    agree(lambda scan, x: scan(viterbi, x), normal(600, 2, 2))


def test_nothing_leaks_past_a_reset(generating):
    a, b = elements("matrix recurrence", 300)
    a[100], b[90] = np.nan, np.inf
    resets = np.arange(300) == 120

    def tail(elems, resets):
        return tuple(x[-180:] for x in jaxscan.associative_scan(matrix, elems, resets=resets))

    spoilt = with_derivatives(lambda elems: tail(elems, resets), ((a, b),), ["vjp"])
    clean = expect_derivatives(
        lambda elems: tail(elems, resets[120:]), ((a[120:], b[120:]),), ["vjp"]
    )
    assert_close(jax.tree.map(lambda x: x[-180:], spoilt), clean)


def test_unused_leaves_are_not_stored():
    elems = elements("packed blocks", 4096, 32)

    def states(elems):
        return jaxscan.associative_scan(MODELS["packed blocks"].combine, elems)[1]

    assert len(programs.kernels(states, elems)) == 1
    assert programs.temporary_bytes(states, elems) < 0.05 * elems[1].nbytes

    def pull_back(elems):
        out, pullback = jax.vjp(states, elems)
        return out, pullback(out)

    assert len(programs.kernels(pull_back, elems)) == 2
    assert programs.temporary_bytes(pull_back, elems) < 0.05 * elems[1].nbytes


@pytest.mark.parametrize(
    ("combine", "elems", "operators"),
    [
        (jnp.add, normal(9, 3), ["sum"]),
        (lambda x, y: y * x, np.int8(normal(9) * 9), ["product"]),
        (jnp.logaddexp, normal(9), ["logsumexp"]),
        (
            lambda x, y: [jnp.minimum(x[0], y[0]), jnp.maximum(x[1], y[1])],
            [normal(9), normal(9, 2)],
            ["extremum"] * 2,
        ),
        (jax.jit(jax.vmap(affine)), elements("complex diagonal", 9), ["product", "recurrence"]),
        (
            lambda x, y: (y[0] + x[0] * y[1][:, None], x[1] * y[1]),
            (normal(9, 2, 4), normal(9, 4, seed=1)),
            ["product", "recurrence"],
        ),
        (
            lambda x, y: (x[0] * y[0], jnp.repeat(y[0], 3, 1) * x[1] + y[1]),
            (normal(9, 2), normal(9, 6, seed=1)),
            ["product", "recurrence"],
        ),
    ],
)
def test_built_in_combines_need_no_compiler(native, monkeypatch, combine, elems, operators):
    monkeypatch.setenv("CXX", "/absent")
    assert (
        programs.kernels(functools.partial(jaxscan.associative_scan, combine), elems) == operators
    )
    initial = jax.tree.map(lambda x: x[3], elems)
    options = {"reverse": True, "initial": initial, "resets": np.arange(9) == 4}
    agree(lambda scan, elems: scan(combine, elems, **options), elems, modes=("jvp", "vjp"))


def test_no_elements(module):
    elems, state = (np.ones((0, 2, 2), "f"), np.ones((0, 2), "f")), (normal(2, 2), normal(2))
    assert_close(module.associative_scan(matrix, elems, exclusive=True), elems)
    assert_close(
        module.associative_scan(matrix, elems, identity=state, return_final=True)[1], state
    )
    assert_close(module.associative_reduce(matrix, elems, initial=state), state)
    assert module.associative_scan(jnp.matmul, np.ones((5, 0, 2, 2))).shape == (5, 0, 2, 2)


def test_a_combine_is_traced_afresh(generated):
    scale = [1.0]

    def combine(earlier, later):
        return earlier + later + scale[0] * earlier * later

    for scale[0] in (1.0, 2.0):
        assert jaxscan.associative_scan(combine, np.ones(2, "f"))[1] == 2 + scale[0]


def test_an_empty_leaf_passes_through(generating):
    def combine(earlier, later):
        (total, none), (more, _) = earlier, later
        return total + more + total * more + none.sum(-1), none

    (totals, none), final = jaxscan.associative_scan(
        combine, (jnp.ones(3), jnp.ones((3, 0))), return_final=True
    )
    assert totals.tolist() == [1, 3, 7]
    assert (none.shape, final[0], final[1].shape) == ((3, 0), 7, (0,))


@pytest.mark.parametrize(
    "product",
    [
        lambda p, q: jaxscan.reduce(p[..., None] + q[:, None], "logsumexp", 2),
        lambda p, q: jaxscan.cumlogsumexp(p[..., None] + q[:, None], 2)[:, :, -1],
        lambda p, q: jaxscan.associative_reduce(
            lambda x, y: jnp.log(jnp.exp(x) + jnp.exp(y)), p[..., None] + q[:, None], 2
        ),
        jaxscan.fuse(MODELS["hmm"].combine),
    ],
    ids=["reduce", "scan", "associative_reduce", "fuse"],
)
@pytest.mark.ci
def test_jaxscan_inside_a_combine(generated, product):
    ours = functools.partial(jaxscan.associative_scan, product)
    theirs = functools.partial(loop, MODELS["hmm"].combine)
    assert_same_derivatives(ours, theirs, elements("hmm", 5, 2))


def test_a_weakly_typed_leaf_takes_the_type_that_it_meets(generated):
    _, out = jaxscan.associative_scan(affine, (jnp.full(4, 0.5), jnp.ones(4, jnp.bfloat16)))
    assert (out.dtype, out.tolist()) == (jnp.bfloat16, [1, 1.5, 1.75, 1.875])
