"""The table of functions, and the test that a value has only one right answer."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

Array: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])

lax = SimpleNamespace()


class AmbiguousError(Exception):
    """The result depends on rounding, or on an order that StableHLO leaves open."""


def provides(function: F) -> F:
    setattr(lax, function.__name__.rstrip("_"), function)
    return function


def is_inexact(dtype: Any) -> bool:
    return np.dtype(dtype).kind not in "biu"


def widened(x: Array) -> Array:
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) if is_inexact(x.dtype) else x


def magnitude(x: Array) -> Array:
    """A bound that holds for both parts of a complex number, and for those of a product."""
    x = np.asarray(x)
    return np.abs(x.real) + np.abs(x.imag) if x.dtype.kind == "c" else np.abs(x.astype(np.float64))


def narrowed(x: Array, dtype: Any, bound: Callable[[], Array] | None = None) -> Array:
    """Converts a result. `bound` gives the greatest partial result in any order, if that is not x itself."""
    if is_inexact(dtype):
        largest = np.max(magnitude(x) if bound is None else bound(), initial=0)
        if not largest < 2.0 ** (ml_dtypes.finfo(dtype).nmant + 1):
            raise AmbiguousError(f"{largest} may be rounded in {np.dtype(dtype)}")
    return np.asarray(x).astype(dtype)
