"""JAX's primitives in NumPy, as far as generated programs use them. Each keeps its operands' precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_tenon.tools.conformance.numpy_lax.exact import Array
from jax_tenon.tools.conformance.numpy_lax.indexing import (
    Ints,
    broadcast_in_dim,
    pad,
    scattered_sizes,
    slice_,
    slice_places,
)
from jax_tenon.tools.conformance.numpy_lax.reductions import grouped

# Long double has only 11 bits more than float64, so the oracle must avoid long runs too.
_MAX_LONG_DOUBLE_RUN = 512


def _is_too_long(x: Array, length: int) -> bool:
    return length > _MAX_LONG_DOUBLE_RUN and x.dtype in (np.longdouble, np.clongdouble)


def _others(x: Array, *axes: int) -> list[int]:
    return [d for d in range(x.ndim) if d not in axes]


def _sum(x: Array, axes: Ints, **_: Any) -> Array:
    if not _is_too_long(x, x.size):
        return np.sum(x, tuple(axes))
    kept = _others(x, *axes)
    # NumPy adds pairwise, but only along a contiguous axis.
    return np.ascontiguousarray(grouped(x, kept, axes)).sum(1).reshape([x.shape[d] for d in kept])


def _running_sum(x: Array) -> Array:
    if not _is_too_long(x, len(x)):
        return np.cumsum(x, 0)
    first, second = map(_running_sum, np.array_split(x, 2))
    return np.concatenate([first, first[-1] + second])


def _cumulative(along_first_axis: Callable[[Array], Array]) -> Callable[..., Array]:
    def rule(x: Array, axis: int, reverse: bool) -> Array:
        step = -1 if reverse else 1
        return np.moveaxis(along_first_axis(np.moveaxis(x, axis, 0)[::step])[::step], 0, axis)

    return rule


def _matmul(lhs: Array, rhs: Array) -> Array:
    if not _is_too_long(lhs, lhs.shape[-1]):
        return lhs @ rhs
    half = lhs.shape[-1] // 2
    return _matmul(lhs[..., :half], rhs[..., :half, :]) + _matmul(lhs[..., half:], rhs[..., half:, :])


def _dot_general(lhs: Array, rhs: Array, dimension_numbers: Any, **_: Any) -> Array:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = dimension_numbers
    m, n = _others(lhs, *lhs_k, *lhs_batch), _others(rhs, *rhs_k, *rhs_batch)
    product = _matmul(grouped(lhs, lhs_batch, m, lhs_k), grouped(rhs, rhs_batch, rhs_k, n))
    return product.reshape([lhs.shape[d] for d in (*lhs_batch, *m)] + [rhs.shape[d] for d in n])


def _ragged_dot(lhs: Array, rhs: Array, sizes: Array, ragged_dot_dimension_numbers: Any, **_: Any) -> Array:
    """The rows of lhs are ragged. The gradient of the weights contracts them."""
    numbers, cuts = ragged_dot_dimension_numbers.dot_dimension_numbers, np.cumsum(sizes)[:-1]
    if numbers[0][0] == (0,):
        return np.stack([_matmul(x.T, y) for x, y in zip(np.split(lhs, cuts), np.split(rhs, cuts))])
    matrices = np.moveaxis(rhs, numbers[0][1][0], 1)
    return np.concatenate([_matmul(x, matrix) for x, matrix in zip(np.split(lhs, cuts), matrices)])


def _windows(x: Array, window: Ints, strides: Ints, padding: Any, spacing: Ints, dilation: Ints) -> Array:
    """A view with the windows of the last axes as further axes."""
    leading = x.ndim - len(window)
    x = pad(x, 0, [(0, 0, 0)] * leading + [(*edges, d - 1) for edges, d in zip(padding, spacing)])
    spans = tuple((n - 1) * d + 1 for n, d in zip(window, dilation))
    view: Array = sliding_window_view(x, (*[1] * leading, *spans))
    return view[(..., *(np.s_[::s] for s in strides), *[0] * leading, *(np.s_[::d] for d in dilation))]


def _window_sum(x: Array, **p: Any) -> Array:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    return _sum(_windows(x, *(p[name] for name in names)), range(x.ndim, 2 * x.ndim))


def _convolution(lhs: Array, rhs: Array, dimension_numbers: Any, **p: Any) -> Array:
    lhs, rhs = np.transpose(lhs, dimension_numbers[0]), np.transpose(rhs, dimension_numbers[1])
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    windows = _windows(lhs, rhs.shape[2:], *(p[name] for name in names))
    groups = p["feature_group_count"] * p["batch_group_count"]
    numbers = ((range(1, rhs.ndim), (1, *range(lhs.ndim, windows.ndim))), ((), ()))
    pairs = zip(np.split(rhs, groups), np.split(windows, groups, int(p["feature_group_count"] > 1)))
    result = np.concatenate([_dot_general(kernel, part, numbers) for kernel, part in pairs])
    return np.transpose(np.swapaxes(result, 0, 1), np.argsort(dimension_numbers[2]))


def _gather(x: Array, indices: Array, dimension_numbers: Any, slice_sizes: Ints, **_: Any) -> Array:
    return np.ravel(x)[slice_places(x.shape, indices, dimension_numbers, slice_sizes)[0]]


def _scatter_add(x: Array, indices: Array, updates: Array, dimension_numbers: Any, **_: Any) -> Array:
    sizes = scattered_sizes(x, updates, dimension_numbers)
    result = x.flatten()
    np.add.at(result, slice_places(x.shape, indices, dimension_numbers, sizes)[0], updates)
    return result.reshape(x.shape)


def _reshape(x: Array, new_sizes: Ints, dimensions: Ints | None, **_: Any) -> Array:
    return np.reshape(x if dimensions is None else np.transpose(x, dimensions), new_sizes)


def _plain(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands, **_: function(*operands)


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{x: getattr(np, x) for x in ("abs", "conj", "exp", "imag", "log", "log1p", "real", "sign", "sqrt")},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), lambda x: x),
    "add": np.add,
    "add_any": np.add,
    "and": np.logical_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "complex": lambda x, y: x + 1j * y,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "or": np.logical_or,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, x, y: np.where(which, y, x),
    "square": np.square,
    "sub": np.subtract,
}

PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _ELEMENTWISE.items()},
    "broadcast_in_dim": lambda x, **p: broadcast_in_dim(x, p["shape"], p["broadcast_dimensions"]),
    "conv_general_dilated": _convolution,
    "cumlogsumexp": _cumulative(lambda x: np.log(_running_sum(np.exp(x)))),
    "cumprod": _cumulative(lambda x: np.cumprod(x, 0)),
    "cumsum": _cumulative(_running_sum),
    "dot_general": _dot_general,
    "empty2": lambda **_: np.zeros(()),
    "gather": _gather,
    "integer_pow": lambda x, y: x**y,
    "pad": lambda x, value, padding_config: pad(x, value, padding_config),
    "ragged_dot_general": _ragged_dot,
    "reduce_max": lambda x, axes, **_: np.max(x, axes),
    "reduce_prod": lambda x, axes, **_: np.prod(x, axes),
    "reduce_sum": _sum,
    "reduce_window_sum": _window_sum,
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "scatter-add": _scatter_add,
    "slice": lambda x, **p: slice_(x, p["start_indices"], p["limit_indices"], p["strides"]),
    "squeeze": lambda x, dimensions: np.squeeze(x, dimensions),
    "transpose": lambda x, permutation: np.transpose(x, permutation),
}
