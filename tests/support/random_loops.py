"""Seeded random loops, with shared carries, sums, indexing and nested `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The first axis has the problems, which are sometimes too many to couple, and the second the state.
_PROBLEM_COUNTS, _STATE_SIZES = (1, 3, 18, 40, 300), (1, 2, 3, 8, 9, 17)
_STEP_COUNTS = (1, 5, 33, 70)


def _take_argmax(a, b):
    """The states of a problem may converge, so offsets keep rounding from deciding between them."""
    a, b = jnp.broadcast_arrays(a, b)
    b = b + np.arange(b.shape[1])[None] / 7
    return jnp.take_along_axis(a, jnp.argmax(b, 1, keepdims=True), 1)


def _multiply_matrix(a, b):
    size = a.shape[1]
    return a @ np.cos(np.arange(size * size, dtype="f4")).reshape(size, size) / size + b


# Each takes two arrays, and an integer that counts the steps.
OPERATIONS = [
    lambda a, b, t: a + b,
    lambda a, b, t: a - b,
    lambda a, b, t: a * b,
    lambda a, b, t: a * b + a / 2,
    lambda a, b, t: jnp.maximum(a, b),
    lambda a, b, t: a / (2 + b * b),
    lambda a, b, t: jnp.where(a > 0.25, b, a / 2),
    lambda a, b, t: jnp.sin(a) * jax.nn.sigmoid(b),
    lambda a, b, t: jnp.exp(-a * a) + lax.stop_gradient(b),
    lambda a, b, t: jnp.logaddexp(a, b) / 2,
    lambda a, b, t: jnp.mean(a * b, 1, keepdims=True),
    lambda a, b, t: jnp.mean(a, 0, keepdims=True) / 2 + 0.25,
    lambda a, b, t: jnp.mean(a * b, keepdims=True) - b[:1],
    lambda a, b, t: jnp.cumsum(a, 1) / a.shape[1] - b,
    lambda a, b, t: a[:, ::-1] + b[:, :1],
    lambda a, b, t: jnp.max(a, 1, keepdims=True) * b,
    lambda a, b, t: jnp.roll(a, 1, 1),
    lambda a, b, t: _take_argmax(a, b),
    lambda a, b, t: _multiply_matrix(a, b),
    lambda a, b, t: lax.dynamic_slice_in_dim(a, t % (a.shape[1] + 1), 1, 1) * b,
    lambda a, b, t: a.at[:, t % 4].add(0.5),
    lambda a, b, t: a.at[:, t % 3].set(a[:, 0] / 2) + b,
    lambda a, b, t: jnp.take(a, t[None] % 5, 1, fill_value=-1) + b,
    lambda a, b, t: lax.cond(t % 3 == 0, lambda: a * b, lambda: jnp.cos(a - b)),
]


class RandomLoop:
    """Its carries, xs and parameters each have the problems or not, and the state or not."""

    def __init__(self, seed, state_sizes=_STATE_SIZES):
        self.random = random = np.random.default_rng(seed)
        self.step_count = int(random.choice(_STEP_COUNTS))
        self.full_shape = int(random.choice(_PROBLEM_COUNTS)), int(random.choice(state_sizes))
        self.shapes = [
            [self._draw_shape() for _ in range(random.integers(n, n + 3))] for n in (0, 1, 1)
        ]
        argument_count = sum(map(len, self.shapes))
        self.program = [
            (
                OPERATIONS[random.integers(len(OPERATIONS))],
                *random.integers(argument_count + i, size=2),
            )
            for i in range(random.integers(3, 10))
        ]
        self.output_order = random.permutation(2)
        self.reverse = bool(random.integers(2))
        self.mode = str(random.choice(["value", "jvp", "vjp", "vjp"]))
        # Each level of `vmap` has an extent, and an axis or None for each argument.
        self.levels = [
            (int(random.choice(extents)), self._draw_axes(argument_count))
            for extents in [(2, 3, 19), (2, 5)][: random.choice([0, 0, 1, 1, 2])]
        ]

    def _draw_shape(self):
        return tuple(n if self.random.random() < 0.65 else 1 for n in self.full_shape)

    def _draw_axes(self, count):
        axes = [[None, None, 0, 1, 2][i] for i in self.random.integers(5, size=count)]
        axes[self.random.integers(count)] = int(self.random.integers(3))
        return axes

    def make_arguments(self, has_special_values=False):
        parameters, carries, xs = self.shapes
        shapes = [*parameters, *carries, *((self.step_count, *shape) for shape in xs)]
        for extent, axes in self.levels:
            shapes = [
                shape if axis is None else np.insert(shape, axis, extent)
                for shape, axis in zip(shapes, axes, strict=True)
            ]
        arrays = [self.random.normal(size=shape).astype(np.float32) for shape in shapes]
        for x in arrays[-len(xs) :] if has_special_values else ():
            mask = self.random.random(x.shape) < 0.3 / self.step_count
            x[mask] = self.random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], mask.sum())
        return arrays

    def take_step(self, parameters, state, xs):
        carries, counter = state
        values = [*parameters, *carries, *xs]
        for operation, first, second in self.program:
            values.append(operation(values[first], values[second], counter))
        # A carry takes the last value that fits it, and is kept from growing or turning chaotic.
        updated = [
            old / 4 + jnp.tanh(next(x for x in values[::-1] if self._fits_shape(x, old))) / 8
            for old in carries
        ]
        outputs = values[-1].transpose(self.output_order), values[-2].mean(0)
        return (updated, counter + 1), outputs

    @staticmethod
    def _fits_shape(x, carry):
        return np.broadcast_shapes(x.shape, carry.shape) == carry.shape

    def __call__(self, scan, *arrays):
        first, second = np.cumsum([len(group) for group in self.shapes[:2]])

        def run_loop(*arrays):
            step = functools.partial(self.take_step, arrays[:first])
            return scan(step, (list(arrays[first:second]), jnp.int32(0)), list(arrays[second:]))

        for _, axes in self.levels:
            run_loop = jax.vmap(run_loop, tuple(axes))
        return run_loop(*arrays)
