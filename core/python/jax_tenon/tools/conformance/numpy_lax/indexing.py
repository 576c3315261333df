"""Functions that move elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_tenon.tools.conformance.numpy_lax.exact import (
    AmbiguousError,
    Array,
    lax,
    magnitude,
    narrowed,
    provides,
    widened,
)

Ints: TypeAlias = Sequence[int]

vars(lax).update(reshape=np.reshape, transpose=np.transpose, rev=np.flip, concatenate=np.concatenate)
vars(lax).update(full=np.full, GatherDimensionNumbers=lambda *x: x, ScatterDimensionNumbers=lambda *x: x)


@provides
def broadcast_in_dim(x: Array, shape: Ints, dimensions: Ints) -> Array:
    sizes = dict(zip(dimensions, x.shape))
    return np.broadcast_to(np.reshape(x, [sizes.get(d, 1) for d in range(len(shape))]), shape)


@provides
def broadcasted_iota(dtype: Any, shape: Ints, dimension: int) -> Array:
    return broadcast_in_dim(narrowed(np.arange(shape[dimension]), dtype), shape, [dimension])


@provides
def slice_(x: Array, starts: Ints, limits: Ints, strides: Ints | None = None) -> Array:
    return x[tuple(map(slice, starts, limits, strides or [1] * x.ndim))]


@provides
def pad(x: Array, value: Array, config: Sequence[Ints]) -> Array:
    for axis, (low, high, interior) in enumerate(config):
        x = np.moveaxis(x, axis, 0)
        places = low + np.arange(len(x)) * (interior + 1)
        padded = np.full((low + high + len(x) + max(len(x) - 1, 0) * interior, *x.shape[1:]), value, x.dtype)
        inside = (places >= 0) & (places < len(padded))
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _window(shape: Ints, starts: Sequence[Array], sizes: Ints) -> tuple[slice, ...]:
    wrapped = [int(start) + extent * bool(start < 0) for start, extent in zip(starts, shape)]
    clamped = [min(max(start, 0), extent - size) for start, extent, size in zip(wrapped, shape, sizes)]
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes))


@provides
def dynamic_slice(x: Array, starts: Sequence[Array], sizes: Ints) -> Array:
    return x[_window(x.shape, starts, sizes)]


@provides
def dynamic_update_slice(x: Array, update: Array, starts: Sequence[Array]) -> Array:
    x = np.array(x)
    x[_window(x.shape, starts, update.shape)] = update
    return x


def slice_places(shape: Ints, indices: Array, numbers: Sequence[Ints], sizes: Ints) -> tuple[Array, Array]:
    """For each element of the windows: its clamped place in the flat operand, and whether its window fits."""
    window_axes, collapsed, indexed, batching, index_batching = numbers
    spanned = [d for d in range(len(shape)) if d not in collapsed and d not in batching]
    batch = indices.shape[:-1]
    grid = np.indices((*batch, *(sizes[d] for d in spanned)), sparse=True)
    places = np.zeros(np.broadcast_shapes(*(x.shape for x in grid)), np.int64)
    fits = np.ones(places.shape, bool)
    for d, extent in enumerate(shape):
        place = grid[len(batch) + spanned.index(d)] if d in spanned else 0
        if d in batching:
            place = grid[index_batching[batching.index(d)]]
        elif d in indexed:
            start = indices[..., indexed.index(d)].astype(np.int64).reshape(batch + (1,) * len(spanned))
            fits = fits & (start >= 0) & (start <= extent - sizes[d])
            place = place + np.clip(start, 0, extent - sizes[d])
        places = places * extent + place
    last = range(len(batch), places.ndim)
    return np.moveaxis(places, last, window_axes), np.moveaxis(fits, last, window_axes)


@provides
def gather(x: Array, indices: Array, numbers: Any, sizes: Ints, mode: str, fill_value: int = 0) -> Array:
    places, fits = slice_places(x.shape, indices, numbers, sizes)
    return np.where(fits | (mode == "clip"), np.ravel(x)[places], np.array(fill_value).astype(x.dtype))


def scattered_sizes(x: Array, updates: Array, numbers: Any) -> list[int]:
    window = (updates.shape[d] for d in numbers[0])
    return [1 if d in numbers[1] or d in numbers[3] else next(window) for d in range(x.ndim)]


def _scatter(combine: np.ufunc | None) -> Callable[..., Array]:
    def scatter(x: Array, indices: Array, updates: Array, numbers: Any, mode: str) -> Array:
        places, fits = slice_places(x.shape, indices, numbers, scattered_sizes(x, updates, numbers))
        kept = np.asarray(fits | (mode == "clip"))
        places, values = np.asarray(places)[kept], widened(updates)[kept]
        result, bound = widened(x).flatten(), magnitude(x).flatten()
        if combine is None:
            result[places] = values
            if np.any(result[places] != values):
                raise AmbiguousError("two updates of one element differ")
        else:
            combine.at(result, places, values)
        if combine is np.add:
            np.add.at(bound, places, magnitude(values))
        return narrowed(result.reshape(x.shape), x.dtype, lambda: bound)

    return scatter


vars(lax).update(scatter=_scatter(None), scatter_add=_scatter(np.add))
vars(lax).update(scatter_min=_scatter(np.minimum), scatter_max=_scatter(np.maximum))


@provides
def sort(xs: Sequence[Array], dimension: int, num_keys: int) -> tuple[Array, ...]:
    order = np.lexsort([widened(x) for x in reversed(xs[:num_keys])], dimension)
    return tuple(np.take_along_axis(x, order, dimension) for x in xs)


@provides
def top_k(x: Array, k: int) -> tuple[Array, Array]:
    rising = np.argsort(widened(x)[..., ::-1], axis=-1, kind="stable")
    order = (x.shape[-1] - 1 - rising)[..., ::-1][..., :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)
