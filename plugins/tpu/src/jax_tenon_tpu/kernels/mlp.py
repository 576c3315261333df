"""The operands of a fused MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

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


class Order(NamedTuple):
    """Which weights are the transposes of arrays `[out, in]`. It changes no result, but saves a copy."""

    up: bool = False  # and gate
    down: bool = False


IN_OUT = Order()


def check_operands(x: Any, mlp: Mlp, out_dtype: DTypeLike, experts: tuple[int, ...] = ()) -> None:
    """Raises ValueError unless the kernels take these shapes and types. `experts` leads every weight."""
    floats = jnp.bfloat16, jnp.float32
    if x.dtype not in floats or jnp.dtype(out_dtype) not in floats:
        raise ValueError(f"A fused MLP maps bfloat16 or float32, not {x.dtype} to {jnp.dtype(out_dtype)}")
    if x.ndim != 2 or any(weight.values.ndim != len(experts) + 2 for weight in (mlp.up, mlp.down)):
        raise ValueError(f"A fused MLP needs an input of rank 2 and weights of rank {len(experts) + 2}")
    tokens, hidden = x.shape
    inner, out = mlp.up.values.shape[-1], mlp.down.values.shape[-1]
    if 0 in (tokens, hidden, inner, out):
        raise ValueError("A fused MLP cannot have an empty dimension")
    for name, depth, width in ("up", hidden, inner), ("gate", hidden, inner), ("down", inner, out):
        weight = getattr(mlp, name)
        if weight is None:
            continue
        if weight.values.dtype not in (x.dtype, jnp.bfloat16, jnp.float8_e4m3fn):
            raise ValueError(f"{name}.values of {weight.values.dtype} cannot multiply an input of {x.dtype}")
        for field, shape in ("values", (depth, width)), ("scale", (width,)), ("bias", (width,)):
            array = getattr(weight, field)
            if array is not None and array.shape != experts + shape:
                raise ValueError(f"{name}.{field} must have shape {experts + shape}, not {array.shape}")
        if any(vector is not None and vector.dtype not in floats for vector in (weight.scale, weight.bias)):
            raise ValueError(f"The scale and bias of {name} must be bfloat16 or float32")
