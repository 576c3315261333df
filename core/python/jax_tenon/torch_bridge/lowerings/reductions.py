"""Reductions, scans, sorts, norms and matmuls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_tenon.torch_bridge.lowerings.table import Site, cast, lowers, widened

Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> Any:
    """To PyTorch no axes mean all, and a scalar has an axis 0."""
    return None if not x.ndim or (not isinstance(dim, int) and not dim) else dim


def _has_axes(x: Any, *_: Any, **__: Any) -> bool:
    return bool(x.dim())


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def lower(site: Site, x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        return function(x.astype(site.dtype).astype(site.wide), _axes(x, dim), keepdims=keepdim)

    return lower


lowers("sum sum.dim_IntList", takes_complex=True)(_reduction(jnp.sum))
lowers("mean mean.dim", takes_complex=True)(_reduction(jnp.mean))
lowers("prod prod.dim_int")(_reduction(jnp.prod))
lowers("amax max")(_reduction(jnp.max))
lowers("amin min")(_reduction(jnp.min))


@lowers("any any.dim any.dims")
def any_of(_: Site, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.any(x, dim if x.ndim else None, keepdims=keepdim)


@lowers("var_mean.correction")
def variance_and_mean(
    site: Site, x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    x, axes = x.astype(site.wide), _axes(x, dim)
    mean = jnp.mean(x, axes, keepdims=True)
    squares = jnp.sum(jnp.square(x - mean), axes, keepdims=keepdim)
    freedom = x.size // max(mean.size, 1) - (1 if correction is None else correction)
    return squares / cast(max(freedom, 0), site.wide), mean.reshape(squares.shape)


@lowers("var.correction")
def variance(site: Site, *arguments: Any, **options: Any) -> Array:
    return variance_and_mean(site, *arguments, **options)[0]


def _position(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda _, x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _with_position(value: Callable[..., Array], position: Callable[..., Array]) -> Callable[..., Any]:
    return lambda *arguments: (_position(value)(*arguments), _position(position)(*arguments))


lowers("argmax")(_position(jnp.argmax))
lowers("argmin")(_position(jnp.argmin))
lowers("max.dim")(_with_position(jnp.max, jnp.argmax))
lowers("min.dim")(_with_position(jnp.min, jnp.argmin))


def _scan(function: Callable[..., Array]) -> Callable[..., Array]:
    def lower(site: Site, x: Array, dim: int, *, dtype: Any = None) -> Array:
        return function(x.astype(site.dtype).astype(site.wide), dim) if x.ndim else x

    return lower


lowers("cumsum")(_scan(jnp.cumsum))
lowers("cumprod")(_scan(jnp.cumprod))


@lowers("sort sort.stable", when=_has_axes)
def sort(
    _: Site, x: Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Array, Array]:
    order = jnp.argsort(x, dim, descending=descending, stable=True)
    return jnp.take_along_axis(x, order, dim), order


@lowers("topk", when=_has_axes)
def top_k(
    _: Site, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    keys = x if largest else -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x
    if jnp.issubdtype(x.dtype, jnp.floating):  # every NaN counts as largest, whatever its sign
        keys = jnp.where(jnp.isnan(x), cast(math.nan if largest else -math.nan, x.dtype), keys)
    order = jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, dim, -1), k)[1], -1, dim)
    return jnp.take_along_axis(x, order, dim), order


def _along_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    def lower(site: Site, x: Array, dim: int, half_to_float: bool) -> Array:
        return function(x.astype(site.wide), _axes(x, dim)) if x.size else x

    return lower


lowers("_softmax")(_along_rows(jax.nn.softmax))
lowers("_log_softmax")(_along_rows(jax.nn.log_softmax))


@lowers("native_layer_norm")
def layer_norm(
    site: Site, x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    x = x.astype(site.wide)
    spread, mean = variance_and_mean(site, x, tuple(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = lax.rsqrt(spread + cast(eps, site.wide))
    y = (x - mean) * scale
    y = y if weight is None else y * weight.astype(site.wide)
    return y if bias is None else y + bias.astype(site.wide), mean, scale


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    site: Site,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    spread: Array,
    _: float,
    eps: float,
) -> tuple[Array, Array, Array]:
    def by_channel(values: Array) -> Array:
        return values.astype(site.wide).reshape(-1, *[1] * (x.ndim - 2))

    scale = lax.rsqrt(by_channel(spread) + cast(eps, site.wide))
    y = (x.astype(site.wide) - by_channel(mean)) * (scale if weight is None else scale * by_channel(weight))
    return y if bias is None else y + by_channel(bias), jnp.zeros(0, x.dtype), jnp.zeros(0, x.dtype)


@lowers("mm bmm _int_mm", takes_complex=True)
def matmul(site: Site, x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=lax.Precision.HIGHEST, preferred_element_type=widened(site.dtype))


@lowers("addmm", takes_complex=True)
def add_matmul(site: Site, bias: Array, x: Array, y: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    product = matmul(site, x, y)
    product = product if alpha == 1 else product * cast(alpha, site.wide)
    if beta == 0:  # even a NaN is then ignored
        return product
    return product + (bias.astype(site.wide) if beta == 1 else bias.astype(site.wide) * cast(beta, site.wide))
