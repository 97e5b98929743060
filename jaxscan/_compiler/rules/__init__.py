"""What the compiler knows of each primitive: one `PrimitiveRule`, which base.py describes."""

from jaxscan._compiler.rules import (
    elementwise,
    indexing,
    linalg,
    movement,
    random,
    reductions,
    sorting,
)
from jaxscan._compiler.rules.base import PrimitiveRule

RULES: dict[str, PrimitiveRule] = {
    name: rule
    for module in (elementwise, indexing, linalg, movement, random, reductions, sorting)
    for name, rule in module.RULES.items()
}
