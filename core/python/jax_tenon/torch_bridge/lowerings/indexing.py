"""Gathers and scatters. JAX would clamp or drop an index that is out of range, so each is checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from jax_tenon.torch_bridge.lowerings.shapes import along
from jax_tenon.torch_bridge.lowerings.table import Site, cast, lowers

_UPDATES = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _checked(site: Site, index: Array, size: int, error: type[Exception], wraps: bool = False) -> Array:
    is_inside = (index >= (-size if wraps else 0)) & (index < size)
    site.require(is_inside, error, f"an index is out of bounds for a dimension of size {size}")
    return index


def _has_elements(x: Any, *_: Any, **__: Any) -> bool:
    """PyTorch indexes scalars and empty arrays, and JAX does not."""
    return bool(x.dim()) and not any(isinstance(n, int) and n == 0 for n in x.shape)


def _are_positions(x: Any, indices: Sequence[Any], *_: Any, **__: Any) -> bool:
    """A mask would make the result's shape depend on data."""
    return _has_elements(x) and all(i is None or i.dtype in (torch.int32, torch.int64) for i in indices)


def _is_masked_fill(indices: Sequence[Any], values: Any, accumulate: bool) -> bool:
    is_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype in (torch.bool, jnp.bool_)
    return is_mask and not accumulate and all(isinstance(n, int) and n == 1 for n in values.shape)


def _advanced(site: Site, x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    pairs = zip(indices, x.shape, strict=False)
    return tuple(slice(None) if i is None else _checked(site, i, n, IndexError, wraps=True) for i, n in pairs)


@lowers("index.Tensor", takes_complex=True, when=_are_positions)
def index(site: Site, x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_advanced(site, x, indices)]


def _can_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> bool:
    return _are_positions(x, indices) or _is_masked_fill(indices, values, accumulate)


@lowers("index_put", takes_complex=True, when=_can_put)
def index_put(site: Site, x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    values = values.astype(x.dtype)
    if _is_masked_fill(indices, values, accumulate):
        return jnp.where(jnp.expand_dims(indices[0], range(indices[0].ndim, x.ndim)), values.reshape(()), x)
    places = x.at[_advanced(site, x, indices)]
    return (places.max if x.dtype == bool else places.add)(values) if accumulate else places.set(values)


@lowers("index_select", takes_complex=True, when=_has_elements)
def index_select(site: Site, x: Array, dim: int, index: Array) -> Array:
    return jnp.take(x, _checked(site, index.reshape(-1), x.shape[dim], IndexError), dim, mode="clip")


@lowers("embedding", when=_has_elements)
def embedding(site: Site, weight: Array, index: Array, padding_idx: int = -1, *_: Any, **__: Any) -> Array:
    rows = jnp.take(weight, _checked(site, index, len(weight), IndexError), 0, mode="clip")
    # This matters only where JAX differentiates the function.
    return jnp.where((index == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def _is_along_an_axis(x: Any, dim: int, index: Any, *_: Any, **__: Any) -> bool:
    return _has_elements(x) and x.dim() == index.dim()


@lowers("gather", takes_complex=True, when=_is_along_an_axis)
def gather(site: Site, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    part = x[tuple(slice(None if d == dim % x.ndim else n) for d, n in enumerate(index.shape))]
    return jnp.take_along_axis(part, _checked(site, index, x.shape[dim], RuntimeError), dim, mode="clip")


def _places(site: Site, x: Array, dim: int, index: Array) -> tuple[Array, ...]:
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = _checked(site, index, x.shape[dim], RuntimeError)
    return tuple(places)


def _updates(x: Array, index: Array, source: Any) -> Array:
    values = cast(source, x.dtype)
    return values[tuple(map(slice, index.shape[: values.ndim]))]


@lowers("scatter.src scatter.value", takes_complex=True, when=_is_along_an_axis)
def scatter(site: Site, x: Array, dim: int, index: Array, source: Any) -> Array:
    return x.at[_places(site, x, dim, index)].set(_updates(x, index, source))


def _can_reduce(
    x: Any, dim: int, index: Any, _: Any, reduce: str = "sum", *, include_self: bool = True
) -> bool:
    return _is_along_an_axis(x, dim, index) and x.dtype != torch.bool and reduce in _UPDATES


@lowers("scatter_add scatter_reduce.two", when=_can_reduce)
def scatter_reduce(
    site: Site,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Any:
    places, x = _places(site, x, dim, index), x.astype(site.wide)
    updates = _updates(x, index, source)
    if not include_self:
        x = x.at[places].set(cast(reduce == "prod", x.dtype) if reduce in ("sum", "prod") else updates)
    return getattr(x.at[places], _UPDATES[reduce])(updates)


@lowers("index_add", when=lambda x, dim, index, source, **_: _has_elements(x) and x.dtype != torch.bool)
def index_add(site: Site, x: Array, dim: int, index: Array, source: Array, *, alpha: Any = 1) -> Array:
    places = along(x, dim, _checked(site, index.reshape(-1), x.shape[dim], IndexError))
    return x.astype(site.wide).at[places].add(source.astype(site.wide) * cast(alpha, site.wide))
