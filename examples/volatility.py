"""Samples a GJR-GARCH model of the S&P 500's daily returns with NumPyro's NUTS.

The prices are those of 1999 to 2018, as the `arch` package ships them, and its estimates of the
greatest likelihood check the posterior. It needs the `examples` extra.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arch import arch_model
from arch.data import sp500
from jax import Array, lax
from numpyro.infer import MCMC, NUTS, init_to_value
from stopwatch import race

import jaxscan

DRAWS = 300
# The names are those of `arch`.
START = {"mu": 0.0, "omega": 0.05, "alpha[1]": 0.02, "gamma[1]": 0.1, "beta[1]": 0.85}


def model(scan: Callable[..., Any], returns: Array) -> None:
    mean = numpyro.sample("mu", dist.Normal(0, 1))
    floor, shock, leverage, memory = (numpyro.sample(x, dist.Uniform()) for x in list(START)[1:])

    def step(variance: Array, change: Array) -> tuple[Array, Array]:
        square = jnp.square(change - mean)
        weight = shock + jnp.where(change < mean, leverage, 0)  # A fall unsettles more than a rise.
        return floor + weight * square + memory * variance, variance

    _, variances = scan(step, returns.var(), returns)
    numpyro.sample("returns", dist.Normal(mean, jnp.sqrt(variances)), obs=returns)


@functools.partial(jax.jit, static_argnums=0)
def sample(scan: Callable[..., Any], returns: Array) -> dict[str, Array]:
    start = init_to_value(values=START)
    sampler = NUTS(functools.partial(model, scan), dense_mass=True, init_strategy=start)
    chain = MCMC(sampler, num_warmup=DRAWS, num_samples=DRAWS, progress_bar=False)
    chain.run(jax.random.key(0), returns)
    return chain.get_samples()


def main() -> None:
    returns = 100 * sp500.load()["Adj Close"].pct_change().dropna().to_numpy()
    print(f"{DRAWS} draws after as many of warm-up, given {len(returns)} days")
    stock = {"lax.scan": lax.scan, "unrolled lax.scan": functools.partial(lax.scan, unroll=4)}
    draws, _ = race(
        functools.partial(sample, jaxscan.scan, jnp.asarray(returns)),
        {name: functools.partial(sample, x, jnp.asarray(returns)) for name, x in stock.items()},
    )
    best = arch_model(returns, o=1).fit(disp="off").params
    for name in START:
        mean, deviation = np.mean(draws[name]), np.std(draws[name])
        print(f"{name:>9} is {mean:.4f} +- {deviation:.4f}, and most likely {best[name]:.4f}")
        assert abs(mean - best[name]) < 3 * deviation
    print("The posterior agrees with arch.")


if __name__ == "__main__":
    main()
