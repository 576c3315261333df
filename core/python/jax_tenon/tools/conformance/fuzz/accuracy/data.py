"""The arguments of generated programs. None has a negative element, so no sum of them cancels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jax_tenon.tools.conformance.fuzz.program import Shape

SPREAD = ("uniform", "squares", "ramp")  # their variance is well-conditioned too
PATTERNS = (*SPREAD, "tenths", "tenths", "ones", "heavy", "sparse")
FACTORS = ("alternating", "alternating", "walk", "zeros")
_MAX_INEXACT_FACTORS = 8
_MAX_PHASE = 0.2  # so that products of several complex terms still point the same way


def terms(
    pattern: str, dtype: Any, shape: Shape, axes: Sequence[int], seed: int, shrink: int = 1
) -> np.ndarray:
    """`axes` are those to be reduced. Their sums are `shrink` times smaller, for a type of little range."""
    random, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    real = np.float64 if info.bits == 64 else np.float32
    x: np.ndarray
    if pattern in ("tenths", "ones"):
        x = np.full(shape, 0.1 if pattern == "tenths" else 1, real)
    elif pattern.startswith("heavy"):  # an accumulator drops the tail, even `block` terms at a time
        half_ulp = float(info.eps if shrink > 1 else np.finfo(real).eps) / 2
        block = random.choice([1, 1, 4, 16, 32, 32, 128])
        x = np.full(shape, 0.9 * half_ulp / block, real)
        first, reduced = -(pattern == "heavy last"), [d % len(shape) for d in axes]
        x[tuple(first if d in reduced else slice(None) for d in range(len(shape)))] = 1
    elif pattern == "ramp":
        lengths = [n if d - len(shape) in axes else 1 for d, n in enumerate(shape)]
        ramp = np.linspace(0.01, 1, math.prod(lengths), dtype=real)[:: -1 if seed % 2 else 1]
        x = np.broadcast_to(ramp.reshape(lengths), shape).copy()
    elif pattern == "squares":
        x = np.minimum(np.square(random.standard_normal(shape, real)), min(16, float(info.max) / 4))
    else:
        x = random.random(shape, real)
        if pattern == "sparse":
            x *= random.random(shape, np.float32) < random.choice([0.5, 0.05, 0.002])
    if shrink > 1:  # smaller terms while they stay normal, and then fewer
        divisor = min(shrink, 2 ** max(-info.minexp - 4, 0))
        x *= (random.random(shape, np.float32) < divisor / shrink) / real(divisor)
    if np.dtype(dtype).kind == "c":
        x = x * np.dtype(dtype).type(1 + 1j * random.uniform(0.02, _MAX_PHASE))
    return x.astype(dtype, copy=False)


def factors(pattern: str, dtype: Any, shape: Shape, axis: int, seed: int, reach: int) -> np.ndarray:
    """The products of the first n stay within 2^±reach, though those of every other factor do not.

    All but a few are powers of two, since each other factor costs a rounding in any order.
    """
    random, length = np.random.default_rng(seed), shape[axis]
    lines = math.prod(shape) // length
    if pattern == "walk":
        steps = np.diff(random.integers(-reach, reach + 1, (lines, length), np.int16), prepend=np.int16(0))
    else:
        run = int(random.choice([n for n in (1, 1, 1, 2, 4, 16) if n <= reach]))
        period = np.repeat(np.array([1, -1], np.int16), run) * np.int16(random.choice([1, reach // run]))
        steps = np.tile(period, (lines, -(-length // len(period))))[:, :length]
    x = np.ldexp(np.ones((), np.finfo(np.result_type(dtype, np.float32)).dtype), steps)
    if ml_dtypes.finfo(dtype).bits >= 32:
        x[:, random.integers(length, size=_MAX_INEXACT_FACTORS)] *= 1.1
    if pattern == "zeros":
        x[np.arange(0, lines, 2), random.integers(length, size=(lines + 1) // 2)] = 0
    others = np.delete(shape, axis)
    return np.ascontiguousarray(np.moveaxis(x.reshape(*others, length), -1, axis), dtype)


def indices(count: int, rows: int, used: int, ordered: bool, seed: int) -> np.ndarray:
    """They name only `used` of the rows."""
    random = np.random.default_rng(seed)
    chosen = random.choice(rows, used, replace=False)[random.integers(used, size=count)]
    return (np.sort(chosen) if ordered else chosen).astype(np.int32)


def group_sizes(total: int, groups: int, seed: int) -> np.ndarray:
    cuts = np.sort(np.random.default_rng(seed).integers(total + 1, size=groups - 1))
    return np.diff(cuts, prepend=0, append=total).astype(np.int32)
