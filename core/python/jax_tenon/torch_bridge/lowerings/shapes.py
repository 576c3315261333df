"""Views, and ops that make, join or move arrays. A JAX array has no strides, so a view is just a value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_tenon.torch_bridge.lowerings.table import Site, cast, lowers

view = partial(lowers, kind="view", takes_complex=True)
moves = partial(lowers, takes_complex=True)


def along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


@view("detach")
def detach(_: Site, x: Array) -> Array:
    return lax.stop_gradient(x)


@view("alias")
def alias(_: Site, x: Array) -> Array:
    return x


@view("view _unsafe_view")
def reshape(_: Site, x: Array, size: Sequence[int]) -> Array:
    return x.reshape(size)


@view("permute")
def permute(_: Site, x: Array, dims: Sequence[int]) -> Array:
    return lax.transpose(x, [d % x.ndim for d in dims])


@view("transpose.int t")
def transpose(_: Site, x: Array, dim0: int = 0, dim1: int = -1) -> Array:
    return jnp.swapaxes(x, dim0, dim1) if x.ndim else x


@view("expand")
def expand(_: Site, x: Array, size: Sequence[int], *, implicit: bool = False) -> Array:
    return jnp.broadcast_to(x, [x.shape[d - len(size)] if n == -1 else n for d, n in enumerate(size)])


@view("prims:broadcast_in_dim")
def broadcast_in_dim(_: Site, x: Array, shape: Sequence[int], dims: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(x, shape, dims)


@view("unsqueeze")
def unsqueeze(_: Site, x: Array, dim: int) -> Array:
    return jnp.expand_dims(x, dim)


@view("squeeze squeeze.dim squeeze.dims")
def squeeze(_: Site, x: Array, dim: int | Sequence[int] | None = None) -> Array:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return jnp.squeeze(x, [d for d in dims if x.ndim and x.shape[d] == 1])


@view("select.int")
def select(_: Site, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@view("slice.Tensor")
def take_slice(
    _: Site, x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@view("split_with_sizes")
def split(site: Site, x: Array, split_sizes: Sequence[int], dim: int = 0) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [take_slice(site, x, dim, start, end) for start, end in bounds]


def _diagonal_places(x: Array, offset: int) -> tuple[Any, ...]:
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(x.shape[-2] - row, x.shape[-1] - column))
    return ..., steps + row, steps + column


@moves("diagonal_scatter")
def diagonal_scatter(
    _: Site, x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return jnp.moveaxis(x.at[_diagonal_places(x, offset)].set(source.astype(x.dtype)), (-2, -1), (dim1, dim2))


@view("diagonal")
def diagonal(_: Site, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    return x[_diagonal_places(x, offset)]


@view("unfold", when=lambda x, *_: x.dim() > 0)
def unfold(_: Site, x: Array, dimension: int, size: int, step: int) -> Array:
    starts = jnp.arange(0, x.shape[dimension] - size + 1, step)
    return jnp.moveaxis(
        x[along(x, dimension, starts[:, None] + jnp.arange(size))], dimension % x.ndim + 1, -1
    )


@view("view_as_real")
def view_as_real(_: Site, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@view("view_as_complex")
def view_as_complex(_: Site, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@moves("empty.memory_format empty_strided empty_permuted")
def empty(site: Site, size: Sequence[int], *_: Any, **__: Any) -> Array:
    return jnp.zeros(size, site.dtype)


@moves("full")
def full(site: Site, size: Sequence[int], fill_value: Any, **_: Any) -> Array:
    return jnp.full(size, cast(fill_value, site.dtype))


@moves("full_like", kind="elementwise")
def full_like(site: Site, x: Array, fill_value: Any, **_: Any) -> Array:
    return full(site, x.shape, fill_value)


@moves("scalar_tensor", kind="elementwise")
def scalar_tensor(site: Site, value: Any, **_: Any) -> Array:
    return cast(value, site.dtype)


@lowers("prims:iota")
def iota(site: Site, length: int, *, start: int, step: int, **_: Any) -> Array:
    return lax.iota(site.dtype, length) * cast(step, site.dtype) + cast(start, site.dtype)


@lowers("arange.start_step")
def arange(site: Site, start: float, end: float, step: float = 1, **_: Any) -> Array:
    if site.dtype == np.int64:
        start, end, step = int(start), int(end), int(step)
    count = math.ceil((end - start) / step)
    if isinstance(start, int) and isinstance(step, int):
        return (jnp.arange(count) * step + start).astype(site.dtype)
    return cast(
        start + step * np.arange(count), site.dtype
    )  # PyTorch steps in float64, which a device may lack


@moves("cat")
def concatenate(site: Site, tensors: Sequence[Array], dim: int = 0) -> Array:
    parts = [x.astype(site.dtype) for x in tensors if x.shape != (0,)]  # which may join any shape
    return jnp.concatenate(parts, dim) if parts else tensors[0]


@moves("repeat")
def repeat(_: Site, x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


@moves("flip")
def flip(_: Site, x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@moves("constant_pad_nd")
def pad(site: Site, x: Array, widths: Sequence[int], value: Any = 0) -> Array:
    last = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2], strict=True)]
    return lax.pad(x, cast(value, site.dtype), [(0, 0, 0)] * (x.ndim - len(last)) + last[::-1])


@moves("slice_scatter")
def slice_scatter(
    _: Site,
    x: Array,
    source: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    if step == 1 and source.size:
        return lax.dynamic_update_slice_in_dim(x, source.astype(x.dtype), start, dim % x.ndim)
    return x.at[along(x, dim, slice(start, end, step))].set(source.astype(x.dtype))


@moves("select_scatter")
def select_scatter(site: Site, x: Array, source: Array, dim: int, index: int) -> Array:
    return slice_scatter(site, x, jnp.expand_dims(source, dim), dim, index, index + 1 or None)
