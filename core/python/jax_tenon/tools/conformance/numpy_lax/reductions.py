"""Reductions, windows and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_tenon.tools.conformance.numpy_lax.exact import (
    AmbiguousError,
    Array,
    is_inexact,
    lax,
    magnitude,
    narrowed,
    provides,
    widened,
)
from jax_tenon.tools.conformance.numpy_lax.indexing import Ints, pad


def _folded(combine: np.ufunc, x: Array, fold: Callable[[Array], Array]) -> Array:
    def bound() -> Array:
        return fold(np.maximum(magnitude(x), 1) if combine is np.multiply else magnitude(x))

    return narrowed(fold(widened(x)), x.dtype, bound if combine in (np.add, np.multiply) else None)


def _reduction(combine: np.ufunc) -> Callable[..., Array]:
    def reduction(x: Array, axes: Ints) -> Array:
        if combine.identity is None and any(x.shape[d] == 0 for d in axes):
            raise AmbiguousError("the extreme of nothing is no small number")
        return _folded(combine, x, lambda y: combine.reduce(y, tuple(axes)))

    return reduction


def _cumulative(combine: np.ufunc) -> Callable[..., Array]:
    def cumulative(x: Array, axis: int, reverse: bool) -> Array:
        flipped = (axis,) * reverse
        return _folded(combine, x, lambda y: np.flip(combine.accumulate(np.flip(y, flipped), axis), flipped))

    return cumulative


_ARITHMETIC = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
vars(lax).update({f"reduce_{name}": _reduction(x) for name, x in (_ARITHMETIC | _BITWISE).items()})
vars(lax).update({f"cum{name}": _cumulative(x) for name, x in _ARITHMETIC.items()})
lax.argmax = lambda x, axis, dtype: np.argmax(widened(x), axis).astype(dtype)
lax.argmin = lambda x, axis, dtype: np.argmin(widened(x), axis).astype(dtype)


def grouped(x: Array, *groups: Ints) -> Array:
    """The array with one axis for each group of its axes."""
    moved = np.transpose(x, [d for group in groups for d in group])
    return moved.reshape([math.prod(x.shape[d] for d in group) for group in groups])


@provides
def reduce(xs: Sequence[Array], identities: Sequence[Array], combine: Any, axes: Ints) -> tuple[Array, ...]:
    kept = [d for d in range(xs[0].ndim) if d not in axes]
    parts = [grouped(x, axes, kept) for x in xs]
    while (length := len(parts[0])) != 1:
        padding = [(0, length % 2 if length else 2, 0), (0, 0, 0)]
        parts = [pad(x, identity, padding) for x, identity in zip(parts, identities)]
        parts = combine([x[::2] for x in parts], [x[1::2] for x in parts])
    return tuple(x.reshape([xs[0].shape[d] for d in kept]) for x in parts)


def _taps(x: Array, window: Ints, strides: Ints, dilation: Ints) -> Iterator[tuple[Ints, Array]]:
    """For each place in the window, the element that every window has there."""
    counts = [(n - (w - 1) * d - 1) // s + 1 for n, w, s, d in zip(x.shape, window, strides, dilation)]
    for tap in np.ndindex(*window):
        ranges = zip(tap, dilation, strides, counts)
        yield tap, x[tuple(slice(t * d, t * d + max(n, 0) * s, s) for t, d, s, n in ranges)]


@provides
def reduce_window(
    x: Array, identity: Array, combine: Any, window: Ints, strides: Ints, padding: Any, *dilations: Ints
) -> Array:
    padded = pad(widened(x), identity, [(*edges, d - 1) for edges, d in zip(padding, dilations[0])])
    ufunc = {lax.add: np.add, lax.max: np.maximum, lax.min: np.minimum}[combine]

    def fold(y: Array) -> Array:
        return ufunc.reduce([tap for _, tap in _taps(y, window, strides, dilations[1])])

    return narrowed(fold(padded), x.dtype, (lambda: fold(magnitude(padded))) if ufunc is np.add else None)


def _bilinear(product: Callable[[Array, Array], Array], x: Array, y: Array, dtype: Any) -> Array:
    bound = product(magnitude(x), magnitude(y))
    if is_inexact(x.dtype):
        return narrowed(product(widened(x), widened(y)), dtype or x.dtype, lambda: bound)
    exact = narrowed(product(x.astype(np.float64), y.astype(np.float64)), np.float64, lambda: bound)
    return exact.astype(np.int64).astype(dtype or x.dtype)


@provides
def dot_general(x: Array, y: Array, numbers: Any, preferred_element_type: Any = None) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = numbers
    rows = [d for d in range(x.ndim) if d not in (*x_summed, *x_batch)]
    columns = [d for d in range(y.ndim) if d not in (*y_summed, *y_batch)]
    left, right = grouped(x, x_batch, rows, x_summed), grouped(y, y_batch, y_summed, columns)
    shape = [x.shape[d] for d in (*x_batch, *rows)] + [y.shape[d] for d in columns]
    return _bilinear(np.matmul, left, right, preferred_element_type).reshape(shape)


@provides
def ragged_dot(x: Array, y: Array, sizes: Array) -> Array:
    def product(left: Array, right: Array) -> Array:
        result = np.zeros((len(left), right.shape[2]), left.dtype)
        for matrix, size, end in zip(right, sizes, np.cumsum(sizes)):
            result[end - size : end] = left[end - size : end] @ matrix
        return result

    if np.any(sizes < 0) or sizes.sum() > len(x):
        raise AmbiguousError("the groups do not fit")
    return _bilinear(product, x, y, None)


lax.ConvDimensionNumbers = lambda *x: x


@provides
def conv_general_dilated(
    x: Array,
    kernel: Array,
    strides: Ints,
    padding: Any,
    spacing: Ints,
    dilation: Ints,
    numbers: Sequence[Ints],
    feature_groups: int,
    batch_groups: int,
) -> Array:
    def product(images: Array, weights: Array) -> Array:
        images = pad(images, 0, [(0, 0, 0)] * 2 + [(*edges, d - 1) for edges, d in zip(padding, spacing)])
        groups = feature_groups * batch_groups
        total: Array = 0
        for tap, seen in _taps(images, (1, 1, *weights.shape[2:]), (1, 1, *strides), (1, 1, *dilation)):
            pairs = zip(
                np.split(seen, groups, int(feature_groups > 1)), np.split(weights[..., *tap[2:]], groups)
            )
            total = total + np.concatenate([np.tensordot(w, part, (1, 1)) for part, w in pairs])
        return np.swapaxes(total, 0, 1)

    result = _bilinear(product, np.transpose(x, numbers[0]), np.transpose(kernel, numbers[1]), None)
    return np.transpose(result, np.argsort(numbers[2]))
