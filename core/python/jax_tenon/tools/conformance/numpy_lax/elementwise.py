"""Elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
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

_SAME_TYPE = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "rem": np.fmod,
    "conj": np.conj,
    "floor": np.floor,
    "round": np.rint,  # the fuzzer rounds no ties
    "exp": np.exp,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
    "shift_left": np.left_shift,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _keeping_type(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *xs: narrowed(function(*map(widened, xs)), xs[0].dtype)


vars(lax).update({name: _keeping_type(function) for name, function in _SAME_TYPE.items()}, **_COMPARISONS)
vars(lax).update(real=np.real, imag=np.imag, select=np.where, optimization_barrier=lambda x: x)


@provides
def mul(x: Array, y: Array) -> Array:
    return narrowed(widened(x) * widened(y), x.dtype, lambda: magnitude(x) * magnitude(y))


@provides
def div(x: Array, y: Array) -> Array:
    return narrowed(widened(x) / widened(y), x.dtype) if is_inexact(x.dtype) else (x - np.fmod(x, y)) // y


@provides
def clamp(low: Array, x: Array, high: Array) -> Array:
    return lax.min(lax.max(x, low), high)


@provides
def complex_(real: Array, imaginary: Array) -> Array:
    return narrowed(real + 1j * imaginary, np.result_type(real, np.complex64))


@provides
def convert_element_type(x: Array, dtype: Any) -> Array:
    if is_inexact(x.dtype) and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        if np.any((widened(x) < limits.min) | (widened(x) > limits.max)):
            raise AmbiguousError("a platform saturates, but JAX wraps a constant as it traces")
    return narrowed(widened(x), dtype)
