"""Generalised advantage estimation over rollouts in which episodes end."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from stopwatch import race

import jaxscan

STEPS, ENVIRONMENTS, ROLLOUTS = 8192, 256, 200
DISCOUNT, DECAY = 0.99, 0.95


@jaxscan.fuse
def estimate(rewards: Array, values: Array, done: Array) -> tuple[Array, Array]:
    """The advantages and the returns. `done` marks an episode's last step.

    `values` has one step more than the others, for the state in which the rollout stops.
    """
    errors = rewards + DISCOUNT * jnp.where(done, 0, values[1:]) - values[:-1]
    advantages = jaxscan.linear_recurrence(DISCOUNT * DECAY, errors, 0, reverse=True, resets=done)
    return advantages, advantages + values[:-1]


@jax.jit
def stock_estimate(rewards: Array, values: Array, done: Array) -> tuple[Array, Array]:
    def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = inputs[0] + DISCOUNT * DECAY * jnp.where(inputs[1], 0, later)
        return advantage, advantage

    errors = rewards + DISCOUNT * jnp.where(done, 0, values[1:]) - values[:-1]
    _, advantages = lax.scan(step, jnp.zeros_like(errors[0]), (errors, done), reverse=True)
    return advantages, advantages + values[:-1]


def main() -> None:
    random = np.random.default_rng(0)
    rewards = random.standard_normal((STEPS, ENVIRONMENTS), np.float32)
    values = random.standard_normal((STEPS + 1, ENVIRONMENTS), np.float32)
    rollout = jax.device_put((rewards, values, random.random(rewards.shape) < 1 / 200))

    def run(function: Callable[..., tuple[Array, Array]]) -> tuple[Array, Array]:
        for _ in range(ROLLOUTS):
            results = jax.block_until_ready(function(*rollout))
        return results

    print(f"{ROLLOUTS} rollouts of {STEPS} steps in {ENVIRONMENTS} environments")
    ours, stock = race(lambda: run(estimate), {"lax.scan": lambda: run(stock_estimate)})
    np.testing.assert_allclose(ours, stock, atol=1e-4)
    print("The advantages and returns agree.")


if __name__ == "__main__":
    main()
