"""Compares a platform's results with an oracle's."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from jax_tenon.tools.conformance.case import Case, Tolerance
from jax_tenon.tools.conformance.elements import Array, Element, widened

_FLUSHING = ("bf16", "f32", "f64", "c64", "c128", "f8E8M0FNU")


def difference(case: Case, actual: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """Describes the first wrong element, if there is one."""
    for number, (type, found, wanted) in enumerate(zip(case.results, actual, expected, strict=True)):
        if found.dtype != type.element.dtype or found.shape != tuple(type.shape):
            return f"result {number} is {found.dtype}{list(found.shape)}, not {type}"
        is_open, wanted = np.ma.getmaskarray(wanted), np.ma.getdata(wanted)
        with np.errstate(all="ignore"):
            found = widened(found)
            wrong = np.argwhere(~(_agrees(found, wanted, type.element, case.tolerance) | is_open))
            if len(wrong):
                place = tuple(wrong[0].tolist())
                given = [str(widened(x)[place]) for x in case.operands if x.shape == found.shape]
                return (
                    f"{len(wrong)} of {found.size} elements of result {number} are wrong. "
                    f"At {list(place)} it has {found[place]}, not {wanted[place]}"
                    + f", where the operands have {', '.join(given)}"
                    * bool(given)
                )
    return None


def _agrees(found: Array, wanted: Array, element: Element, tolerance: Tolerance) -> Array:
    if not element.is_inexact:
        return found == wanted
    info = ml_dtypes.finfo(element.dtype)
    size = np.max(np.abs(wanted), initial=0) if tolerance.normwise else np.abs(wanted)
    allowed = tolerance.ulps * np.maximum(float(info.eps) * size, float(info.smallest_subnormal))
    close = (
        (np.abs(found - wanted) <= allowed) & np.isfinite(wanted) & (wanted != 0) if tolerance.ulps else False
    )
    if tolerance.normwise:
        return np.abs(found - wanted) <= allowed

    def same(x: Array, y: Array) -> Array:
        flushed = (x == 0) & (np.abs(y) < float(info.tiny)) & (element.name in _FLUSHING)
        signs_match = (np.signbit(x) == np.signbit(y)) | (not tolerance.signed_zeros)
        return (np.isnan(x) & np.isnan(y)) | (((x == y) | flushed) & signs_match)

    return close | (same(found.real, wanted.real) & same(found.imag, wanted.imag))
