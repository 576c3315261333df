"""Inputs on which a kernel has exactly one right answer, and that answer."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.api.kernel_library import MatrixProduct, Pattern

# Whole numbers this small are exact in bfloat16, and their products sum exactly in float32, in any
# order. The sums still outgrow what a 16-bit total could hold.
_MAX_INPUT = 15
_FLOATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


class Case(NamedTuple):
    operands: tuple[NDArray[Any], ...]
    expected: NDArray[Any]


@functools.lru_cache(maxsize=1)
def exact_case(pattern: Pattern) -> Case:
    if not isinstance(pattern, MatrixProduct) or not _FLOATS.keys() >= {
        pattern.left_type,
        pattern.right_type,
        pattern.result_type,
    }:
        raise TenonError(f"There is no reference for {pattern}.")
    random = np.random.default_rng(0)

    def matrices(*shape: int) -> NDArray[np.float32]:
        size = (pattern.batch, *shape)
        return random.integers(-_MAX_INPUT, _MAX_INPUT + 1, size, np.int8).astype(np.float32)

    def stored(values: NDArray[Any], type_name: str, transposed: bool = False) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values.swapaxes(1, 2) if transposed else values, _FLOATS[type_name])

    left, right = matrices(pattern.rows, pattern.depth), matrices(pattern.depth, pattern.columns)
    operands = (
        stored(left, pattern.left_type, pattern.left_transposed),
        stored(right, pattern.right_type, pattern.right_transposed),
    )
    return Case(operands, stored(left @ right, pattern.result_type))
