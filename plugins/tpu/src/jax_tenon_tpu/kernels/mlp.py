"""The operands of a fused MLP."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

# Elementwise on float32 tiles, after scale and bias: combine(up), or combine(up, gate) if gated.
# It need not map 0 to 0. Its result is rounded to the input's type before the down product.
Combine: TypeAlias = Callable[..., jax.Array]


class Weight(NamedTuple):
    """One projection: `(x @ values) * scale + bias`. Grouped weights have a leading axis of experts."""

    values: jax.Array  # [in, out]
    scale: jax.Array | None = None  # [out]
    bias: jax.Array | None = None  # [out]


class Mlp(NamedTuple):
    """`down(combine(up(x)))`, or `down(combine(up(x), gate(x)))`."""

    up: Weight
    down: Weight
    gate: Weight | None = None
