"""Fits a Kalman filter to the weekly CO2 record of Mauna Loa, and plots it to kalman.png.

The data are Keeling and Whorf's, from the Scripps Institution of Oceanography, as statsmodels ships
them. Some weeks are missing. The state is a level, its slope, and a yearly cycle. It needs the
`examples` extra.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
from jax import Array, lax
from matplotlib.figure import Figure
from statsmodels.datasets import co2
from statsmodels.tsa.statespace.structural import UnobservedComponents
from stopwatch import race

import jaxscan

jax.config.update("jax_enable_x64", True)

YEAR = 365.25 / 7
COS, SIN = np.cos(2 * np.pi / YEAR), np.sin(2 * np.pi / YEAR)
TRANSITION = scipy.linalg.block_diag([[1, 1], [0, 1]], [[COS, SIN], [-SIN, COS]])
OBSERVED = np.array([1.0, 0, 1, 0])
FIRST_MEAN, FIRST_COVARIANCE = np.array([315.0, 0, 0, 0]), np.diag([25, 0.01, 25, 25])


@jax.vmap
def join(earlier: Any, later: Any) -> Any:
    """A stretch of weeks is two functions of the state x before it.

    The state after it is N(a x + b, c), and its data have log-likelihood z + eta x - x j x / 2.
    """
    (a1, b1, c1, eta1, j1, z1), (a2, b2, c2, eta2, j2, z2) = earlier, later
    mixed = jnp.eye(4) + c1 @ j2
    inverse = jnp.linalg.inv(mixed)
    onward, back, residual = a2 @ inverse, (inverse @ a1).T, eta2 - j2 @ b1
    evidence = b1 @ (eta2 + residual) + residual @ inverse @ c1 @ residual
    return (
        onward @ a1,
        onward @ (b1 + c1 @ eta2) + b2,
        onward @ c1 @ a2.T + c2,
        back @ residual + eta1,
        back @ j2 @ a1 + j1,
        z1 + z2 + (evidence - jnp.linalg.slogdet(mixed)[1]) / 2,
    )


def week(variances: Array, y: Array, is_first: Array) -> Any:
    """One week as a stretch. Levels are measured from FIRST_MEAN, to keep z small."""
    noise, slope, cycle = variances
    a = jnp.where(is_first, 0, TRANSITION)
    c = jnp.where(is_first, FIRST_COVARIANCE, jnp.diag(jnp.array([0, slope, cycle, cycle])))
    spread, seen = OBSERVED @ c @ OBSERVED + noise, ~jnp.isnan(y)
    y, weight = jnp.where(seen, y - FIRST_MEAN[0], 0), seen / spread
    gain, h = weight * c @ OBSERVED, jnp.matmul(OBSERVED, a)
    kept = jnp.eye(4) - gain[:, None] * OBSERVED
    z = -(weight * y**2 + seen * jnp.log(2 * np.pi * spread)) / 2
    return kept @ a, gain * y, kept @ c, weight * y * h, weight * jnp.outer(h, h), z


@jax.jit
def run_filter(variances: Array, data: Array) -> tuple[Array, ...]:
    """The filtered means and covariances, and the log-likelihood."""
    weeks = jax.vmap(week, (None, 0, 0))(variances, data, jnp.arange(len(data)) == 0)
    _, means, covariances, _, _, z = jaxscan.associative_scan(join, weeks)
    return means + FIRST_MEAN, covariances, z[-1]


def textbook_filter(variances: Array, data: Array) -> tuple[Array, ...]:
    """The same results from the usual loop, which does far less arithmetic for each week."""
    noise, slope, cycle = variances
    drift = jnp.diag(jnp.array([0, slope, cycle, cycle]))

    def step(belief: Any, y: Array) -> tuple[Any, tuple[Array, Array, Array]]:
        (mean, covariance), seen = belief, ~jnp.isnan(y)
        spread = OBSERVED @ covariance @ OBSERVED + noise
        error, gain = jnp.where(seen, y - OBSERVED @ mean, 0), seen * covariance @ OBSERVED / spread
        mean, covariance = mean + gain * error, covariance - spread * jnp.outer(gain, gain)
        z = -seen.astype(y.dtype) * (error**2 / spread + jnp.log(2 * np.pi * spread)) / 2
        predicted = TRANSITION @ mean, TRANSITION @ covariance @ TRANSITION.T + drift
        return predicted, (mean, covariance, z)

    means, covariances, z = lax.scan(step, (FIRST_MEAN, FIRST_COVARIANCE), data)[1]
    return means, covariances, z.sum()


def fit(run: Callable[..., Any], data: Array) -> Callable[[], np.ndarray]:
    """Returns a function that searches for the variances of the greatest likelihood."""
    surprise = jax.jit(lambda logs, data: -run(jnp.exp(logs), data)[2])
    start = np.log([0.1, 1e-5, 1e-2])
    return lambda: np.exp(
        scipy.optimize.minimize(surprise, start, (data,), "Nelder-Mead", tol=1e-2).x
    )


def likelihood_by_statsmodels(variances: np.ndarray, data: np.ndarray) -> float:
    cycle = [{"period": YEAR, "harmonics": 1}]
    model = UnobservedComponents(data, "smooth trend", freq_seasonal=cycle)
    model.ssm.initialize_known(FIRST_MEAN, FIRST_COVARIANCE)
    model.ssm.tolerance = 0  # Or it stops updating a covariance that has nearly settled.
    return model.loglikeobs(variances, loglikelihood_burn=0).sum()


def plot(series: Any, means: Array, covariances: Array) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    level, error = means[:, 0], 2 * np.sqrt(covariances[:, 0, 0])
    axes.plot(series.index, series, ".", color="grey", markersize=2, label="weekly mean")
    axes.plot(series.index, level, label="filtered level, with two standard deviations")
    axes.fill_between(series.index, level - error, level + error, alpha=0.3)
    axes.set(title="CO2 at Mauna Loa", ylabel="parts per million")
    axes.legend()
    figure.savefig("kalman.png", dpi=120)


def main() -> None:
    series = co2.load_pandas().data["co2"]
    data = jnp.asarray(series.to_numpy())
    print(f"Fitting three variances to {len(series)} weeks, {series.isna().sum()} of them missing")
    variances, stock = race(
        fit(run_filter, data), {"a textbook lax.scan": fit(textbook_filter, data)}
    )
    np.testing.assert_allclose(variances, stock, rtol=0.05)

    means, covariances, likelihood = run_filter(variances, data)
    expected = likelihood_by_statsmodels(variances, series.to_numpy())
    np.testing.assert_allclose(likelihood, expected, rtol=1e-8)
    print(f"The log-likelihood is {likelihood:.4f}, and statsmodels agrees: {expected:.4f}.")
    plot(series, means, covariances)
    print("Saved kalman.png.")


if __name__ == "__main__":
    main()
