"""Whether a candidate's results are the expected ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# Of the largest magnitude in an array: what summing in another order may change.
_REORDERING = {True: 1e-12, False: 2e-5}
_ROUNDINGS = 2
_MIN_FILL = 9e3  # masks use -1e4, -1e9 or a type's lowest value
_FILL_GAP = 100


def disagreement(actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
    if len(actual) != len(expected):
        return f"it gives {len(actual)} results, not {len(expected)}"
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return (
                f"result {number} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            )
        wrong = ~_agrees(found, wanted)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
            return (
                f"{np.count_nonzero(wrong)} of the {wrong.size} elements of result {number} are wrong: "
                f"at {list(at)} it has {found[at]}, not {wanted[at]}"
            )
    return None


def precision(dtype: np.dtype[Any]) -> float | None:
    """None for a type that is not a float. NumPy does not know ml_dtypes' floats as such."""
    try:
        return float(ml_dtypes.finfo(dtype).eps)
    except ValueError:
        return None


def scale_of(wanted: NDArray[Any]) -> NDArray[Any]:
    """The largest finite magnitude. A mask's fill counts only for itself, or it would excuse any error."""
    size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    largest = size.max(initial=0)
    if largest >= _MIN_FILL:
        is_fill = size >= largest * (1 - 1 / _FILL_GAP)
        rest = size.max(initial=0, where=~is_fill)
        if np.count_nonzero(is_fill) > 1 and 0 < rest < largest / _FILL_GAP:
            largest = np.where(is_fill, largest, rest)
    return np.asarray(largest)


def _agrees(found: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.bool_]:
    equal: NDArray[np.bool_] = np.asarray(found == wanted)
    eps = precision(wanted.dtype)
    if eps is None or equal.all():
        return equal
    wide = np.promote_types(wanted.dtype, np.float32) if wanted.dtype.itemsize >= 4 else np.dtype(np.float32)
    with np.errstate(all="ignore"):
        found, wanted = found.astype(wide, copy=False), wanted.astype(wide, copy=False)
        size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        room = _ROUNDINGS * eps * size + _REORDERING[eps < 1e-10] * scale_of(wanted)
        return np.asarray(equal | (np.abs(found - wanted) <= room) | (np.isnan(found) & np.isnan(wanted)))
