"""PyTorch's fused attention, written in the plain form that the compiler cuts into tiles."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_tenon.torch_bridge.lowerings.table import Site, cast, lowers, widened


def _attend(
    query: Array, key: Array, value: Array, is_causal: bool, attn_mask: Array | None, scale: float | None
) -> tuple[Array, Array]:
    """The result, and the logarithm of each row's sum."""
    wide, (batch, heads, rows, features), groups = widened(query.dtype), query.shape, key.shape[1]
    options: dict[str, Any] = {"precision": lax.Precision.HIGHEST, "preferred_element_type": wide}
    grouped = query.reshape(batch, groups, heads // groups, rows, features)
    scores = jnp.einsum("bghqd,bgkd->bghqk", grouped, key, **options).reshape(batch, heads, rows, -1)
    scores *= cast(features**-0.5 if scale is None else scale, wide)
    visible = jnp.tri(rows, key.shape[2], dtype=bool) if is_causal else None
    is_blind: Any = False
    if attn_mask is not None:
        bias = (
            attn_mask.astype(wide)
            if visible is None
            else jnp.where(visible, attn_mask.astype(wide), -math.inf)
        )
        is_blind = jnp.all(bias == -math.inf, -1, keepdims=True)  # such a row gives zeros
        scores += jnp.where(is_blind, cast(0, wide), bias)
    elif visible is not None:
        scores = jnp.where(visible, scores, cast(-math.inf, wide))
    weights = jax.nn.softmax(scores).reshape(*grouped.shape[:-1], -1)
    mixed = jnp.einsum("bghqk,bgkd->bghqd", weights, value.astype(wide), **options)
    result = jnp.where(is_blind, cast(0, wide), mixed.reshape(batch, heads, rows, -1))
    return result, jax.nn.logsumexp(scores, -1)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    _: Site,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0,  # PyTorch takes this op only for 0
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    return _attend(query, key, value, is_causal, attn_mask, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradient(
    site: Site, gradient: Array, *arguments: Any, attn_mask: Array | None = None, scale: float | None = None
) -> Any:
    *operands, _, _, _, is_causal = arguments
    _, pull_back = jax.vjp(
        lambda query, key, value: _attend(query, key, value, is_causal, attn_mask, scale)[0],
        *(x.astype(site.wide) for x in operands),
    )
    return pull_back(gradient.astype(site.wide))
