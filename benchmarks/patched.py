"""Unedited programs under `jaxscan.patch()`, beside the same programs without it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

import jaxscan
from benchmarks import large_combines, loops
from benchmarks.report import Table
from benchmarks.timing import medians
from benchmarks.workloads import WORKLOADS, gradient

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # A function, and its arguments.
_NOISE = 1.1  # A patched program may take this many times as long, and count as no slower.


class Row(NamedTuple):
    label: str
    make: Callable[[], Program]
    library: str = "jax"


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _kalman(job: str) -> Program:
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(4, 2)
    parameters, _ = model.initialize(jax.random.key(0))
    likelihood = jax.grad(lambda weights, data: model.marginal_log_prob(
        parameters._replace(dynamics=parameters.dynamics._replace(weights=weights)), data
    ))  # fmt: skip
    if job == "gradient":
        return likelihood, (parameters.dynamics.weights, _normal(10_000, 2))
    return lambda data: model.smoother(parameters, data).smoothed_means, (_normal(10_000, 2),)


def _hmm() -> Program:
    from dynamax.hidden_markov_model import hmm_smoother

    start, transitions = np.full(32, 1 / 32, np.float32), jax.nn.softmax(_normal(32, 32))
    return lambda x: hmm_smoother(start, transitions, x).smoothed_probs, (_normal(10_000, 32),)


def _advantages() -> Program:
    import rlax

    estimate = functools.partial(rlax.truncated_generalized_advantage_estimation, lambda_=0.95)
    one = lambda r, d, v: estimate(r_t=r, discount_t=d, values=v)  # noqa: E731
    discounts = np.full((1024, 1024), 0.99, np.float32)
    return jax.vmap(one), (_normal(1024, 1024), discounts, _normal(1024, 1025))


def _epidemic() -> Program:
    """The gradient that NUTS takes, for a model of cases in many regions."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.contrib.control_flow import scan
    from numpyro.infer.util import log_density

    def model(cases: Array) -> None:
        contact, recovery = (numpyro.sample(x, dist.LogNormal(-2)) for x in ("contact", "recovery"))

        def day(state: tuple[Array, Array], seen: Array) -> tuple[Any, None]:
            healthy, ill = state
            new = healthy * -jnp.expm1(-contact * ill)
            numpyro.sample("cases", dist.Normal(new, 0.1).to_event(1), obs=seen)
            return (healthy - new, ill + new - recovery * ill), None

        scan(day, (jnp.full(cases.shape[1], 0.99), jnp.full(cases.shape[1], 0.01)), cases)

    slope = jax.grad(lambda point, cases: log_density(model, (cases,), {}, point)[0])
    return slope, ({"contact": 0.3, "recovery": 0.1}, abs(_normal(365, 512)) / 100)


def _lstm() -> Program:
    from flax import linen

    layer, inputs = linen.RNN(linen.LSTMCell(32)), _normal(16, 1024, 8)
    weights = layer.init(jax.random.key(0), inputs[:, :1])
    return jax.grad(lambda w, x: jnp.square(layer.apply(w, x)).mean()), (weights, inputs)


LIBRARY_ROWS = [
    Row("dynamax: Kalman smoother, 4 states", functools.partial(_kalman, "smoother"), "dynamax"),
    Row("dynamax: gradient of its likelihood", functools.partial(_kalman, "gradient"), "dynamax"),
    Row("dynamax: hidden Markov smoother, 32 states", _hmm, "dynamax"),
    Row("rlax: advantages of 1,024 episodes", _advantages, "rlax"),
    Row("NumPyro: gradient of an epidemic in 512 regions", _epidemic, "numpyro"),
    Row("Flax: gradient of an LSTM of width 32", _lstm, "flax.linen"),
]


def _loop(name: str, **sizes: int) -> Program:
    workload = WORKLOADS[name].resized(**sizes)
    return workload.on(lambda *args, **kwargs: lax.scan(*args, **kwargs)), workload.data()


def _polynomial(steps: int, width: int) -> Program:
    def step(h: Array, x: Array) -> tuple[Array, Array]:
        drive = 0.1 + x / 8 + x * x * (0.01 + x * (0.002 - x / 1000))
        h = 0.9 * h + x * (0.1 - h * h / 100) + drive
        return h, h

    return lambda xs: lax.scan(step, xs[0], xs)[1], (_normal(steps, width),)


def _combine(row: large_combines.LargeCombine) -> Program:
    def states(*leaves: Array) -> Array:
        elements = jax.tree.unflatten(tree, leaves)
        return jax.tree.leaves(lax.associative_scan(jax.vmap(row.combine), elements))[-1]

    leaves, tree = jax.tree.flatten(row.elements())
    return states, tuple(leaves)


def _cumulative(name: str, axis: int, *shape: int) -> Program:
    return lambda x: getattr(lax, name)(x, axis), (1 + _normal(*shape) / 1000,)


def _row(make: Callable[..., Program], *args: Any, **sizes: int) -> Row:
    words = [getattr(x, "label", x) for x in args] + [f"{n} {name}" for name, n in sizes.items()]
    label = ", ".join(map(str, words if args else ["polynomial", *words]))
    return Row(label, functools.partial(make, *args, **sizes))


# These lie just inside the limits in jaxscan/_patch/benefit.py, where a kernel gains least.
LIMIT_ROWS = [
    _row(_polynomial, steps=2048, width=512),
    _row(_polynomial, steps=32, width=2**14),
    _row(_polynomial, steps=32, width=2**17),
    _row(_loop, "egarch", steps=512, batch=512),
    _row(_loop, "lorenz", steps=256, batch=171),
    _row(_loop, "diffusion", steps=256, batch=512),
    _row(_loop, "kalman, 4 states", steps=128),
    _row(_loop, "kalman, 16 states", steps=64, states=32, observed=8),
    _row(_loop, "hmm", steps=1024, states=23),
    _row(_loop, "hmm", steps=32, states=256),
    _row(_loop, "gru", steps=256, batch=3, width=72),
    _row(_loop, "gru", steps=256, batch=20, width=64),
    _row(_loop, "mamba", steps=32, batch=2, channels=512),
    _row(_loop, "gated delta", steps=32, batch=1, heads=1, width=128),
    *(_row(_combine, row) for row in large_combines.ROWS if row.label.startswith("affine")),
    *(
        _row(_cumulative, name, axis, *shape)
        for name in ("cumsum", "cumprod", "cummax", "cumlogsumexp")
        for axis, shape in ((0, (32, 2048)), (1, (2048, 32)))
    ),
]


def _measure(label: str, program: Program, blocks: int) -> tuple[dict[str, Any], dict[str, bool]]:
    function, data = program[0], jax.device_put(program[1])
    sides = {"stock": loops.compiled(function, data)[1]}
    with jaxscan.patch():
        sides["patched"] = loops.compiled(function, data)[1]
        kernels = sum(x.kind != "fallback" for x in jaxscan.explain(function, *data))
    loops.check(label, sides["patched"](), sides["stock"]())
    times = medians(sides, blocks)
    gain = times["stock"] / times["patched"]
    cells = {"work": label, "kernels": kernels} | {f"{name} ms": x for name, x in times.items()}
    return cells | {"gain": gain}, {"stock": gain * _NOISE >= 1}


def libraries(rows: list[Row], blocks: int) -> Table:
    """A library that does not import is left out. Each may lag behind the newest JAX."""
    table = Table("Other libraries, unedited, under `patch`")
    for row in tqdm(rows, leave=False):
        try:
            importlib.import_module(row.library)
        except (ImportError, AttributeError) as error:
            tqdm.write(f"Left out {row.label!r}: {error}")
        else:
            table.add(*_measure(row.label, row.make(), blocks))
    return table


def limits(rows: list[Row], blocks: int) -> Table:
    table = Table("Scans at the limits of what `patch` takes")
    for row in tqdm(rows, leave=False):
        function, data = row.make()
        cells, met = _measure(row.label, (function, data), blocks)
        # With no kernel, the row would say nothing of its limit. Some gradients rightly have none.
        table.add(cells, met | {"kernel": cells["kernels"] > 0})
        table.add(*_measure(f"{row.label}, gradient", (gradient(function, data), data), blocks))
    return table
