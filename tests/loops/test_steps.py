"""What a step may hold. Each model takes the scan, and is compared with `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscan
from tests.support.internals import force_emitter
from tests.support.loops import check, normal

STEPS = 37


def unrelated_arrays(scan, wide, other, matrix):
    """Nothing relates the 20 lines to the 7, so each set has a kernel of its own."""

    def step(carry, x):
        a, b, count, flag = carry
        a, b = jnp.tanh(a + x["wide"]), jnp.sin(b) * 0.5 + x["other"]
        return (a, b, count + 1, ~flag), [a * count, None, (matrix @ matrix[0], flag, b > 0)]

    initial = jnp.zeros(20), jnp.ones(7), np.int8(120), True
    return scan(step, initial, {"wide": wide, "other": other})


def counter_and_ring(scan, x, table):
    def step(carry, x):
        t, ring = carry
        ring = ring.at[t % 5].set(x * table[t % 3]).at[jnp.argmax(ring)].add(-0.5)
        window = lax.dynamic_slice_in_dim(ring, t % 4, 2)
        return (t + 1, ring), window[0] * window[1]

    return jax.vmap(lambda line: scan(step, (0, jnp.arange(5.0)), line))(x)


def branches(scan, x):
    def step(h, x):
        # The derivative of the branch that is not taken is NaN, and must not leak.
        h = lax.cond(x > 0, lambda: h * 0.5 + jnp.sqrt(x), lambda: jnp.cos(h) - x)
        index = (x * 2).astype(int)
        return lax.switch(index, [jnp.sin, jnp.tanh, lambda h: h * x / 4], h), h

    return jax.vmap(lambda line: scan(step, 0.0, line), 1, 0)(x)


def nested_loops(scan, x, rate):
    def step(h, x):
        h = lax.fori_loop(0, 70, lambda i, h: h - rate * (h - x[i % 2]), h)
        h, inner = scan(lambda c, z: (jnp.tanh(c + z), c), h, x)
        return h, inner

    return scan(step, 0.0, x)


def random_draws(scan, scale, keys):
    def step(carry, t):
        x, key = carry
        key, first, second = jax.random.split(key, 3)
        noise = jax.random.normal(first, (2,)) * jax.random.bernoulli(second, 0.7)
        x = 0.9 * x + scale * noise + jax.random.uniform(jax.random.fold_in(key, t), maxval=0.1)
        return (x, key), (jax.random.bits(first, (3,)), jax.random.bits(key, (), "u1"), second)

    return jax.vmap(lambda key: scan(step, (jnp.zeros(2), key), jnp.arange(STEPS)))(keys)


def one_key_for_all(scan, scale, keys):
    """The lines draw from one key, which comes with each step."""

    def step(x, key):
        return 0.9 * x + scale * jax.random.normal(key, x.shape), None

    return scan(step, jnp.zeros((3, 21)), keys)[0]


@jax.custom_vjp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defvjp(lambda x: (spike(x), x), lambda x, ct: (ct / (1 + 4 * jnp.abs(x)) ** 2,))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.3, 0.3),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda x, dx: (rounded(x[0]), dx[0] * jnp.cos(x[0])))


def custom_derivatives(scan, x, leak):
    """Clipping is not linear, so the lines' cotangents of `leak` must be summed before it."""

    @jax.checkpoint
    def step(v, x):
        v = clip_gradient(leak) * clip_gradient(v) + x
        fired = spike(v - 1)
        return v - lax.stop_gradient(fired), fired + rounded(x)

    return jax.vmap(lambda line: scan(step, 0.0, line))(x)


def sums_over_lines(scan, x, weights):
    """There are too many lines to couple, so these sums are taken after the step."""

    def step(carry, x):
        h, total = carry
        h = jnp.sin(h / 2 + x)
        return (h, 0.5 * total + h.sum() + 1), (2 * jnp.mean(h * h) - 1, h @ weights)

    return scan(step, (jnp.zeros(300), 1.0), x)


def outer_products(scan, keys, values):
    """Each x lacks one of the two batch axes, and its cotangent is summed over that."""

    def step(memory, x):
        return jnp.sin(memory) + jnp.outer(*x), None

    return scan(step, jnp.zeros((keys.shape[1], values.shape[1])), (keys, values))[0]


def normalised(scan, x):
    def step(h, x):
        h = jax.nn.softmax(h + x, -1)
        return h, h[..., np.array([2, 0])]

    return scan(step, jnp.zeros(x.shape[1:]), x)


def rotations(scan, x, turn):
    def step(z, x):
        z = z * jnp.exp(1j * turn) * 0.9 + x
        return z, (jnp.abs(z), z.conj().sum())

    return scan(step, jnp.zeros(x.shape[1:], x.dtype), x)


def shifts(scan, x, taps):
    """Each carry takes another's old value, so no write may come before that is read."""

    def step(carry, x):
        line, a, b = carry
        line = jnp.concatenate([x[None], line[:-1]])
        return (line, b, a), line @ taps + a

    return scan(step, (jnp.zeros(len(taps)), 1.0, 2.0), x)


def images(scan, x, bias):
    return scan(lambda h, x: (jnp.tanh(h * x + bias[None, None]),) * 2, jnp.ones(x.shape[1:]), x)


def _keys(count):
    return jax.random.split(jax.random.key(3), count)


MODELS = {
    unrelated_arrays: lambda: (normal(STEPS, 20), normal(STEPS, 7), normal(2, 2)),
    counter_and_ring: lambda: (normal(18, STEPS), normal(3)),
    branches: lambda: (normal(STEPS, 18),),
    nested_loops: lambda: (normal(STEPS, 2), np.float32(0.01)),
    random_draws: lambda: (np.float32(0.3), _keys(18)),
    one_key_for_all: lambda: (np.float32(0.3), _keys(STEPS)),
    custom_derivatives: lambda: (normal(18, STEPS), np.float32(0.5)),
    sums_over_lines: lambda: (normal(STEPS, 300), normal(300)),
    outer_products: lambda: (normal(STEPS, 40) / 4, normal(STEPS, 270) / 4),
    normalised: lambda: (normal(STEPS, 18, 3),),
    rotations: lambda: (normal(STEPS, 70, dtype=np.complex64), normal(70)),
    shifts: lambda: (normal(STEPS), normal(20)),
    images: lambda: (normal(STEPS, 3, 6, 2), normal(2)),
}


@pytest.mark.slow_when_emulated(but=("sums_over", "outer", "unrelated", "rotations"))
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_values_and_gradients(generating, emitter, model):
    check(model, *MODELS[model](), reverse=list(MODELS).index(model) % 2 == 1)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_tangents_on_every_back_end(backend, emitter, model):
    mode = "vjp" if model is custom_derivatives else "jvp"
    reverse = list(MODELS).index(model) % 2 == 0
    saturates = model is unrelated_arrays  # The derivative of its tanh then loses digits.
    check(model, *MODELS[model](), modes=[mode], reverse=reverse, in_float64=saturates)


@pytest.mark.slow_when_emulated
def test_doubles_beside_narrower_types(generating, emitter, x64):
    def model(scan, x, counts):
        def step(h, x):
            h = jnp.exp(-h * h) + x[0] * x[1]
            return h, (h.astype(np.float32), x[1] * 3)

        return jax.vmap(lambda *xs: scan(step, 0.0, xs))(x, counts)

    counts = np.arange(20 * STEPS).reshape(20, STEPS).astype(np.int16) % 3
    check(model, normal(20, STEPS, dtype=np.float64), counts)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_carry_is_rounded_at_each_step(generating, emitter, dtype):
    """Once the sum is large, it no longer grows by 1."""
    limit = 2 ** (jnp.finfo(dtype).nmant + 1)
    ones = jnp.ones((20, 2), dtype)
    final, sums = jaxscan.scan(lambda h, x: (h + x,) * 2, jnp.full(2, limit - 10, dtype), ones)
    assert final.tolist() == [limit] * 2
    assert sums[:, 0].tolist() == np.minimum(np.arange(1, 21) + limit - 10, limit).tolist()


def test_a_16_bit_parameter_sums_its_cotangents_in_float32(generating):
    def total(weight):
        ones = jnp.ones((1024, 3), jnp.bfloat16)
        return jaxscan.scan(lambda _, x: (None, weight * x), None, ones)[1].astype(float).sum()

    assert jax.grad(total)(jnp.bfloat16(2)) == 3072


@pytest.mark.parametrize("partitionable", [False, True])
def test_raw_keys_have_jaxs_bits(generated, partitionable):
    def step(key, _):
        key, drawn = jax.random.split(key)
        return key, (jax.random.bits(drawn, (3, 1)), jax.random.randint(drawn, (), 0, 1000))

    with jax.threefry_partitionable(partitionable):
        check(lambda scan, key: scan(step, key, length=9), jax.random.PRNGKey(7), modes=["value"])


def test_a_stage_that_is_too_large_for_shared_memory(cuda, monkeypatch):
    def model(scan, x):
        def step(h, x):
            return h + x[:, 0] * x[:, -1], x[:, ::-1] + h[:, None]

        return scan(step, jnp.zeros(35), x)

    x = normal(3, 35, 190)
    force_emitter(monkeypatch, "across")
    (entry,) = jaxscan.explain(functools.partial(model, jaxscan.scan), x)
    assert "SHARED_BYTES 0" in entry.source
    check(model, x, modes=["value"])


def test_a_cotangent_that_is_overwritten_may_be_an_operand_too(generated):
    def model(scan, x):
        def function(x, weights):
            return scan(lambda h, x: (jnp.sin(h * weights[0] + x),) * 2, x[0], x)[1]

        return jax.vjp(function, x, x)[1](x), x

    check(model, normal(STEPS, 200) / 4, modes=["value"])


@pytest.mark.optimised
@pytest.mark.parametrize(("emitter", "size"), [("across", 5), ("within", 100)])
def test_a_value_that_is_computed_twice_has_the_same_bits(generating, monkeypatch, emitter, size):
    """Each compares an array with its maximum, which a fused multiply-add must not come between."""

    def model(scan, a, b, x):
        def step(h, x):
            product = a * h[:, None]
            scores = product + b
            best = jnp.where(scores == scores.max(0)[None], product, 0).sum(0)
            return (b * h[:, None] + a.T * x[None]).max(0) / 8, best

        return scan(step, x[0], x)

    force_emitter(monkeypatch, emitter)
    check(model, *(normal(size, size, seed=i) for i in range(2)), normal(9, size), normwise=True)


@pytest.mark.slow_when_emulated(but=("within",))
def test_cumlogsumexp_in_a_step(generating, emitter):
    def model(scan, xs):
        return scan(lambda h, x: (lax.cumlogsumexp(h / 2 + x, 1),) * 2, xs[0], xs)

    xs = normal(20, 3, 11)
    xs[5, 0, :4], xs[-1, 1, 3:5] = -np.inf, np.inf
    check(model, xs, modes=["value"], normwise=True)
