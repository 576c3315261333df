"""Convolutions and pooling, in any number of dimensions. Most gradients are JAX's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_tenon.torch_bridge.lowerings.table import Site, cast, lowers

Sizes = Sequence[int]


def _each(sizes: int | Sizes, rank: int) -> tuple[int, ...]:
    """One size stands for all the axes."""
    return tuple(np.broadcast_to(sizes, rank).tolist())


def _pull_back(site: Site, function: Callable[..., Array], gradient: Array, *operands: Array) -> Any:
    return jax.vjp(function, *(x.astype(site.wide) for x in operands))[1](gradient.astype(site.wide))


def _convolve(site: Site, options: Sequence[Any], x: Array, weight: Array) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = x.ndim - 2
    stride, padding, dilation, extra = (_each(n, rank) for n in (stride, padding, dilation, output_padding))
    pads, spacing = [(n, n) for n in padding], (1,) * rank
    if transposed:
        inputs, outputs, *taps = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *taps).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(groups * outputs, inputs // groups, *taps), range(2, x.ndim))
        lows = (d * (k - 1) - p for d, k, p in zip(dilation, taps, padding, strict=True))
        pads, stride, spacing = [(low, low + n) for low, n in zip(lows, extra, strict=True)], spacing, stride
    return lax.conv_general_dilated(
        x, weight, stride, pads, spacing, dilation, None, groups, 1, lax.Precision.HIGHEST, site.wide
    )


def _has_channels(*arguments: Any) -> bool:
    return not any(isinstance(n, int) and n == 0 for x in arguments[:2] for n in x.shape)


@lowers("convolution", when=_has_channels)
def convolution(site: Site, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    y = _convolve(site, options, x, weight)
    return y if bias is None else y + bias.astype(site.wide).reshape(-1, *[1] * (x.ndim - 2))


@lowers("convolution_backward", when=_has_channels)
def convolution_gradient(site: Site, gradient: Array, x: Array, weight: Array, _: Any, *options: Any) -> Any:
    of_operands = _pull_back(site, partial(_convolve, site, options[:-1]), gradient, x, weight)
    return *of_operands, gradient.astype(site.wide).sum((0, *range(2, x.ndim)))


class _Window(NamedTuple):
    """Over the last axes. The padding after them includes what `ceil_mode` adds."""

    sizes: Sizes
    strides: Sizes
    pads: Sequence[tuple[int, int]]
    dilations: Sizes

    def reduce(self, operands: Any, initial: Any, function: Callable[..., Any]) -> Any:
        ones = (1,) * (jax.tree.leaves(operands)[0].ndim - len(self.sizes))
        sizes, strides, dilations = ((*ones, *x) for x in (self.sizes, self.strides, self.dilations))
        pads = [(0, 0)] * len(ones) + list(self.pads)
        return lax.reduce_window(operands, initial, function, sizes, strides, pads, None, dilations)


def _window(
    x: Array, rank: int, size: Sizes, stride: Sizes, padding: Any, dilation: Any, ceil: bool
) -> _Window:
    sizes, strides, lows, dilations = (_each(n, rank) for n in (size, stride or size, padding, dilation))
    pads = []
    for n, k, s, low, d in zip(x.shape[-rank:], sizes, strides, lows, dilations, strict=True):
        reach = d * (k - 1) + 1
        steps = (n + 2 * low - reach + (s - 1) * ceil) // s
        steps -= ceil and steps * s >= n + low  # no window starts in the last padding
        pads.append((low, steps * s + reach - n - low))
    return _Window(sizes, strides, pads, dilations)


def _earlier_maximum(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """PyTorch keeps the first of equal values, and the last NaN."""
    (x, i), (y, j) = a, b
    keeps = jnp.where(x != x, (y == y) | (i > j), (x > y) | ((x == y) & (i < j)))
    return jnp.where(keeps, x, y), jnp.where(keeps, i, j)


def _max_pool(
    rank: int,
    _: Site,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    window, plane = _window(x, rank, size, stride, padding, dilation, ceil_mode), x.shape[-rank:]
    lowest = np.array(-math.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min, x.dtype)
    positions = jnp.broadcast_to(jnp.arange(math.prod(plane), dtype=jnp.int32).reshape(plane), x.shape)
    chosen = window.reduce((x, positions), (lowest, np.int32(math.prod(plane))), _earlier_maximum)[1]
    return window.reduce(x, lowest, lax.max), chosen


def _max_pool_gradient(rank: int, site: Site, gradient: Array, x: Array, *arguments: Any) -> Any:
    planes = math.prod(x.shape[:-rank])
    updates, positions = (y.reshape(planes, math.prod(y.shape[-rank:])) for y in (gradient, arguments[-1]))
    zeros = jnp.zeros((planes, math.prod(x.shape[-rank:])), site.wide)
    sums = jax.vmap(lambda row, at, values: row.at[at].add(values))(
        zeros, positions, updates.astype(site.wide)
    )
    return sums.reshape(x.shape)


def _average_pool(
    rank: int,
    site: Site,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    window = _window(x, rank, size, stride, padding, 1, ceil_mode)
    sums, counts = window.reduce(x.astype(site.wide), np.zeros((), site.wide), lax.add), np.ones((), int)
    for n, outputs, k, s, (low, _) in zip(x.shape[-rank:], sums.shape[-rank:], *window[:3], strict=True):
        starts, margin = np.arange(outputs) * s - low, low * count_include_pad
        counts = np.multiply.outer(counts, np.minimum(starts + k, n + margin) - np.maximum(starts, -margin))
    return sums / cast(divisor_override or counts, site.wide)


def _adaptive_pool(rank: int, site: Site, x: Array, output_size: Sizes) -> Array:
    x = x.astype(site.wide)
    for axis, count in enumerate(_each(output_size, rank), x.ndim - rank):
        n = x.shape[axis]
        if n % count == 0:
            x = x.reshape(*x.shape[:axis], count, n // count, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            parts = (
                lax.slice_in_dim(x, i * n // count, -(-(i + 1) * n // count), 1, axis) for i in range(count)
            )
            x = jnp.stack([part.mean(axis) for part in parts], axis)
    return x


def _average_pool_gradient(rank: int, site: Site, gradient: Array, x: Array, *options: Any) -> Any:
    return _pull_back(site, lambda x: _average_pool(rank, site, x, *options), gradient, x)[0]


def _adaptive_pool_gradient(rank: int, site: Site, gradient: Array, x: Array) -> Any:
    return _pull_back(site, lambda x: _adaptive_pool(rank, site, x, gradient.shape[-rank:]), gradient, x)[0]


def _is_float(x: Any, *_: Any) -> bool:
    return bool(x.is_floating_point())


for _rank in 2, 3:
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_gradient, _rank))
    lowers(f"avg_pool{_rank}d", when=_is_float)(partial(_average_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(_average_pool_gradient, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d", when=lambda _, size: 0 not in size)(partial(_adaptive_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_pool_gradient, _rank))
