"""What a generated script imports. Run by hand, such a script repeats its failure."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import jax
import numpy as np

from jax_tenon.tools.conformance import numpy_lax
from jax_tenon.tools.conformance.fuzz.data import NAMES

lax = jax.lax
globals().update(NAMES)
__all__ = ["check", "lax", *NAMES]


class WrongAnswerError(AssertionError):
    """The platform ran the program, and did not do what the oracle did."""


def expected_results(program: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return FunctionType(program.__code__, {**program.__globals__, "lax": numpy_lax.lax})(*arguments)


def check(program: Callable[..., Any], arguments: Sequence[Any], donated: Sequence[int] = ()) -> None:
    """Runs the program twice on the default device, and raises unless it agrees with NumPy."""
    expected = expected_results(program, arguments)
    compiled = jax.jit(program, donate_argnums=donated, keep_unused=True)
    runs = []
    for _ in range(2):
        on_device = [jax.device_put(x.copy()) for x in arguments]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            runs.append([np.array(x) for x in compiled(*on_device)])
        for number, (actual, wanted) in enumerate(zip(runs[-1], expected, strict=True)):
            require_equal(f"result {number}", actual, wanted)
        for number, (actual, wanted) in enumerate(zip(on_device, arguments)):
            if number not in donated:
                require_equal(f"argument {number}, after the call,", np.array(actual), wanted)
    for number, (first, second) in enumerate(zip(*runs)):
        if first.tobytes() != second.tobytes():
            raise WrongAnswerError(f"result {number} has other bits in the second run")


def require_type(what: str, actual: Any, dtype: Any, shape: tuple[int, ...]) -> None:
    if (actual.dtype, actual.shape) != (dtype, shape):
        raise WrongAnswerError(f"{what} is {actual.dtype}{actual.shape}, not {dtype}{shape}")


def require_equal(what: str, actual: Any, wanted: Any) -> None:
    require_type(what, actual, wanted.dtype, wanted.shape)
    wrong = np.argwhere(actual != wanted)
    if len(wrong):
        first, last = tuple(wrong[0].tolist()), tuple(wrong[-1].tolist())
        raise WrongAnswerError(
            f"{what} {actual.dtype}{list(actual.shape)} differs in {len(wrong)} places, from {first} to "
            f"{last}. The first is {actual[first]}, not {np.asarray(wanted)[first]}"
        )
