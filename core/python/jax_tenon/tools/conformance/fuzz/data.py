"""The element types and the arguments of generated programs, under the names that their source uses."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

TYPES: dict[str, Any] = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "u8": np.uint8,
    "u32": np.uint32,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "c64": np.complex64,
    "c128": np.complex128,
}
TYPE_NAMES = {np.dtype(dtype): name for name, dtype in TYPES.items()}


def whole(dtype: Any, shape: tuple[int, ...], low: int, high: int, seed: int) -> Any:
    """Whole numbers from low to high, both included."""
    real, imaginary = np.random.default_rng(seed).integers(low, high + 1, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def distinct(dtype: Any, shape: tuple[int, ...], low: int, high: int, seed: int) -> Any:
    """Like `whole`, but no number comes twice."""
    chosen = np.random.default_rng(seed).permutation(max(high + 1 - low, math.prod(shape)))
    return (low + chosen[: math.prod(shape)]).reshape(shape).astype(dtype)


NAMES: dict[str, Any] = {**TYPES, "whole": whole, "distinct": distinct, "inf": math.inf}
