"""The primitives that `jax.random` comes down to, once decompositions.py has expanded the rest."""

from __future__ import annotations

import numpy as np

from jaxscan._compiler.kernel.arrays import Lazy
from jaxscan._compiler.rules.base import (
    Category,
    LoweringContext,
    PrimitiveRule,
    RuleContext,
    count_elements,
    link_alike,
    map_scalars,
)
from jaxscan._compiler.rules.elementwise import lower_elementwise
from jaxscan._compiler.scalar.complex import parts
from jaxscan._compiler.scalar.graph import Node
from jaxscan._compiler.scalar.keys import KEY, RandomKey
from jaxscan._compiler.tensor.batch_axes import Constraints
from jaxscan._compiler.tensor.ir import Equation

# These are the constants of Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random
# numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20
_THREEFRY_OPERATIONS = 120


def _encrypt_counter(first_key: Node, second_key: Node, x: Node, y: Node) -> RandomKey:
    """Mixes the counter (x, y), and adds the next two words of the key after every four rounds."""
    words = (first_key, second_key, first_key ^ second_key ^ _PARITY)
    x, y = x + words[0], y + words[1]
    for done in range(1, _ROUNDS + 1):
        bits = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        x = x + y
        y = x ^ (y.apply("shift_left", bits) | y.apply("shift_right", 32 - bits))
        if done % 4 == 0:
            turn = done // 4
            x, y = x + words[turn % 3], y + (words[(turn + 1) % 3] + turn)
    return RandomKey(x, y)


def _split_words(keys: np.ndarray) -> list[np.ndarray]:
    return [map_scalars(lambda key, i=i: parts(key)[i], keys) for i in range(2)]


def _link_key_data(constraints: Constraints, eqn: Equation) -> None:
    keys, data = sorted([eqn.inputs[0], eqn.output], key=lambda x: len(x.shape))
    dims = range(len(keys.shape))
    constraints.link_axes(keys, dims, data, dims)
    constraints.couple_axes(data, [len(dims)])


def _evaluate_threefry(_: RuleContext, *arrays: np.ndarray) -> list[np.ndarray]:
    return _split_words(map_scalars(_encrypt_counter, *arrays))


def _lower_wrap(ctx: LoweringContext, words: Lazy) -> Lazy:
    last = len(words.shape) - 1
    return Lazy(ctx.shape, KEY, RandomKey(*(words.take(last, i).scalar for i in range(2))))


def _lower_unwrap(ctx: LoweringContext, keys: Lazy) -> Lazy:
    keys = ctx.builder.store(keys).along(range(len(keys.shape)), ctx.shape)
    is_first = ctx.builder.indices(ctx.shape, len(ctx.shape) - 1).scalar.equals(0)
    return keys.holding(keys.parts[0].where(is_first, keys.parts[1]), ctx.dtype)


RULES = {
    "threefry2x32": PrimitiveRule(
        category=Category.ELEMENTWISE,
        constrain=link_alike,
        evaluate=_evaluate_threefry,
        lower=lower_elementwise,
        count_operations=lambda *arguments: _THREEFRY_OPERATIONS * count_elements(*arguments),
    ),
    "random_wrap": PrimitiveRule(
        category=Category.OTHER,
        constrain=_link_key_data,
        evaluate=lambda _, words: map_scalars(RandomKey, words[..., 0], words[..., 1]),
        lower=_lower_wrap,
    ),
    "random_unwrap": PrimitiveRule(
        category=Category.OTHER,
        constrain=_link_key_data,
        evaluate=lambda _, keys: np.stack(_split_words(keys), -1),
        lower=_lower_unwrap,
    ),
}
