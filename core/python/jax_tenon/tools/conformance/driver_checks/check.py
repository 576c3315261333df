"""A check is one promise, and a function that tries to catch the driver breaking it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_tenon.tools.conformance.driver_checks.errors import BrokenPromiseError
from jax_tenon.tools.conformance.driver_checks.rig import Rig

Body: TypeAlias = Callable[[Rig], None]


class Check(NamedTuple):
    promise: str
    needs: tuple[str, ...]  # what it relies on. It is not run if one of them fails
    body: Body


CHECKS: dict[str, Check] = {}


def check(name: str, promise: str, *, needs: str = "") -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        CHECKS[name] = Check(promise, tuple(needs.split()), body)
        return body

    return register


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise BrokenPromiseError(otherwise)


def require_equal(found: NDArray[Any], expected: NDArray[Any], situation: str) -> None:
    wrong = np.flatnonzero(found != expected)
    if wrong.size:
        unit = "bytes" if expected.itemsize == 1 else "elements"
        place = f"from offset {wrong[0]} to {wrong[-1]}"
        if wrong.size == expected.size:
            place = "which is all of them"
        elif wrong[0] == expected.size - wrong.size:
            place = "all at the end"
        raise BrokenPromiseError(f"{situation}: {wrong.size} of {expected.size} {unit} are wrong, {place}.")
