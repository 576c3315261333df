"""The relative error of a result, element by element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax_tenon.tools.conformance.numpy_lax.exact import Array

_MAX_COMPARED_AT_ONCE = 1 << 16  # so that the temporaries stay in cache


class Error(NamedTuple):
    size: float
    where: str


def worst(actual: Array, wanted: Array) -> Error:
    info = ml_dtypes.finfo(actual.dtype)
    # Near the least normal number an error is absolute. Types with float32's range flush what lies below it.
    floor = float(info.tiny) / (float(info.eps) if info.maxexp >= 128 else 1)
    size, place, flat = 0.0, 0, (actual.reshape(-1), wanted.reshape(-1))
    for start in range(0, actual.size, _MAX_COMPARED_AT_ONCE):
        x, y = (z[start : start + _MAX_COMPARED_AT_ONCE].astype(wanted.dtype) for z in flat)
        with np.errstate(all="ignore"):
            errors = abs(x - y) / np.maximum(abs(y), floor)
        errors[np.isnan(errors)] = np.inf
        if errors.max() > size:
            size, place = float(errors.max()), start + int(errors.argmax())
    index = [*map(int, np.unravel_index(place, actual.shape))]
    return Error(
        size, f"{actual.dtype}{list(actual.shape)} has {flat[0][place]!s} at {index}, not {flat[1][place]}"
    )


def excess(errors: Sequence[Error], limits: Sequence[float]) -> str:
    """A line for each result whose error is above its limit."""
    return "\n".join(
        f"result {number} has a relative error of {error.size:.1e}, above {limit:.1e}: {error.where}"
        for number, (error, limit) in enumerate(zip(errors, limits, strict=True))
        if error.size > limit
    )
