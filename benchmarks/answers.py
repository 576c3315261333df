"""Checks one side's outputs against another's."""

from collections.abc import Sequence

import numpy as np

from sides import Failure

# Errors are measured against the largest magnitude in an output.
TOLERANCE = 1e-4
# Long recurrences and the gradient of a maximum amplify rounding.
LOOSE_TOLERANCE, LOOSE_PROGRAMS = 3e-3, ("loops/", "dense/convnet_step")


def tolerance_of(program: str) -> float:
    return LOOSE_TOLERANCE if program.startswith(LOOSE_PROGRAMS) else TOLERANCE


def check(
    side: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float = TOLERANCE
) -> None:
    if len(actual) != len(expected):
        raise Failure(f"{side}: wrong answer: {len(actual)} outputs for {len(expected)}")
    for index, (a, e) in enumerate(zip(actual, expected)):
        if a.shape != e.shape or a.dtype != e.dtype:
            raise Failure(f"{side}: wrong answer: {a.dtype}{a.shape} for {e.dtype}{e.shape}")
        if e.dtype.kind in "biu":
            if not np.array_equal(a, e):
                raise Failure(f"{side}: wrong answer: output {index} differs in {np.sum(a != e)} places")
            continue
        wide = e.astype(np.complex128 if e.dtype.kind == "c" else np.float64)
        error, scale = np.abs(a.astype(wide.dtype) - wide).max(initial=0), np.abs(wide).max(initial=0)
        if not error <= tolerance * scale:  # also if it is NaN
            raise Failure(f"{side}: wrong answer: output {index} is off by {error:.3g} in {scale:.3g}")
