"""Checks and times kernels on a device, from a process of their own."""

from __future__ import annotations

import atexit
import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jax_tenon.driver import Device, Driver, Handle
from jax_tenon.errors import TenonError
from jax_tenon.kernel_library import LibraryKernel, Pattern
from jax_tenon.tuning.trials import trial_for
from jax_tenon.worker import Worker

_PATIENCE_SECONDS = 300.0
_GUARD_ELEMENTS = 4096
_UNWRITTEN = 0.5  # every right answer is a whole number
_BATCHES = 5
_BATCH_SECONDS = 0.01
_MOST_LAUNCHES = 200


class Bench:
    """A device of `driver` that has `target`. Whatever goes wrong there is a `TenonError` here."""

    def __init__(self, driver: Path, target: str) -> None:
        self._place, self._worker = (driver, target), Worker(patience=_PATIENCE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.stop()

    def device_name(self) -> str:
        return self._worker.call(_device_name, self._place)

    def spill_bytes(self, kernel: LibraryKernel) -> int:
        """Builds the kernel for the device, and says how much of its registers went to memory."""
        return self._worker.call(_spill_bytes, self._place, kernel)

    def check_and_time(self, kernel: LibraryKernel, pattern: Pattern) -> float:
        """Seconds for one launch. A wrong answer is an error."""
        try:
            return self._worker.call(_check_and_time, self._place, kernel, pattern)
        except TenonError:
            self._worker.stop()  # a bad kernel may have lost the device, or damaged its memory
            raise


@functools.cache
def _device(place: tuple[Path, str]) -> Device:
    library, target = place
    device = Driver(library).open(target)
    atexit.register(device.close)
    return device


@functools.cache
def _handle(place: tuple[Path, str], kernel: LibraryKernel) -> Handle:
    device = _device(place)
    return device.kernel(device.load(kernel.code), kernel.symbol)


def _device_name(place: tuple[Path, str]) -> str:
    return _device(place).name


def _spill_bytes(place: tuple[Path, str], kernel: LibraryKernel) -> int:
    return _device(place).spill_bytes(_handle(place, kernel))


def _check_and_time(place: tuple[Path, str], kernel: LibraryKernel, pattern: Pattern) -> float:
    device, handle, trial = _device(place), _handle(place, kernel), trial_for(pattern)
    result = np.full(trial.expected.size + _GUARD_ELEMENTS, _UNWRITTEN, trial.expected.dtype)
    scratch = [np.full(kernel.scratch_bytes, 0xFF, np.uint8)] if kernel.scratch_bytes else []
    with ExitStack() as stack:
        arrays = [*map(_guarded, trial.operands), result, *scratch]
        arguments = [stack.enter_context(device.holding(array)) for array in arrays]
        run = functools.partial(device.run, kernel, handle, arguments)
        run(1)
        device.read_into(result, arguments[len(trial.operands)])
        _compare(result, trial.expected.ravel())
        return _seconds_for_one(run)


def _guarded(array: NDArray[Any]) -> NDArray[Any]:
    """NaNs after its end spoil the answer of a kernel that reads too far."""
    return np.concatenate([array.ravel(), np.full(_GUARD_ELEMENTS, np.nan, array.dtype)])


def _compare(result: NDArray[Any], expected: NDArray[Any]) -> None:
    if wrong := np.count_nonzero(result[: expected.size] != expected):
        raise TenonError(f"{wrong} of {expected.size} elements are wrong")
    if np.any(result[expected.size :] != _UNWRITTEN):
        raise TenonError("it writes past the end of its result")


def _seconds_for_one(run: Callable[[int], None]) -> float:
    def batch(launches: int) -> float:
        start = time.perf_counter()
        run(launches)
        return (time.perf_counter() - start) / launches

    launches = min(1 + int(_BATCH_SECONDS / batch(1)), _MOST_LAUNCHES)
    return min(batch(launches) for _ in range(_BATCHES))
