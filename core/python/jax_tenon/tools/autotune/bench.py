"""A search among a library's kernels for one pattern."""

from __future__ import annotations

import abc
import atexit
import functools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.api.kernel_library import LibraryKernel, Pattern
from jax_tenon.choices.options import Candidate
from jax_tenon.runtime.devices import visible_with_target
from jax_tenon.runtime.driver import TO_DEVICE, Device, Driver, Handle
from jax_tenon.support.worker import Worker
from jax_tenon.tools.autotune.exact import exact_case
from jax_tenon.tools.autotune.subject import Contender, Subject

_GUARD_ELEMENTS = 4096
_UNWRITTEN = 0.5  # every right answer is a whole number


class Bench(Subject):
    """Runs kernels on a device of `driver` that has `target`. One that spills, or is not exact, fails."""

    def __init__(self, driver: Path, target: str, pattern: Pattern) -> None:
        self._place, self._pattern = (driver, target, visible_with_target(driver, target)), pattern

    @abc.abstractmethod
    def kernel(self, candidate: Candidate) -> LibraryKernel:
        """Compiles the candidate, in the search's child process."""

    def device_name(self) -> str:
        """For the search's `Record`."""
        return _name_from_afar(*self._place)

    def expected(self) -> Sequence[NDArray[Any]]:
        _device(*self._place)  # so that no candidate is blamed for a device that does not open
        return [_guarded(exact_case(self._pattern).expected, _UNWRITTEN)]

    def build(self, candidate: Candidate) -> Contender:
        return _Loaded(_device(*self._place), self.kernel(candidate), self._pattern)

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        is_wrong = actual[0] != expected[0]
        if wrong := np.count_nonzero(is_wrong[:-_GUARD_ELEMENTS]):
            return f"{wrong} of {is_wrong.size - _GUARD_ELEMENTS} elements are wrong"
        return "it writes past the end of its result" if is_wrong.any() else None


class _Loaded(Contender):
    def __init__(self, device: Device, kernel: LibraryKernel, pattern: Pattern) -> None:
        if any(kernel.arrangements):
            raise TenonError("a bench does not arrange operands")
        self._device, self.code, case = device, kernel, exact_case(pattern)
        self._blank = np.full(case.expected.size + _GUARD_ELEMENTS, _UNWRITTEN, case.expected.dtype)
        # NaNs after an operand's end spoil the answer of a kernel that reads too far.
        operands = [_guarded(x, np.nan) for x in case.operands]
        scratch = [np.full(kernel.scratch_bytes, 0xFF, np.uint8)] if kernel.scratch_bytes else []
        with ExitStack() as held:
            module = device.load(kernel.code)
            held.callback(device.unload, module)
            handle = device.kernel(module, kernel.symbol)
            if spilled := device.spill_bytes(handle):
                raise TenonError(f"it spills {spilled} bytes")
            arguments = [held.enter_context(device.holding(x)) for x in (*operands, self._blank, *scratch)]
            self._held = held.pop_all()
        self._result: Handle = arguments[len(operands)]
        self._run = functools.partial(device.run, kernel, handle, arguments)

    def results(self) -> Sequence[NDArray[Any]]:
        self._device.copy(TO_DEVICE, self._result, self._blank.ctypes.data, self._blank.nbytes)
        self._run(1)
        return [self._device.get(self._result, self._blank)]

    def time(self, runs: int) -> float:
        start = time.perf_counter()
        self._run(runs)
        return time.perf_counter() - start

    def close(self) -> None:
        self._held.close()


@functools.cache
def _device(driver: Path, target: str, ordinal: int | None) -> Device:
    device = Driver(driver).open(target) if ordinal is None else Device(Driver(driver), ordinal)
    atexit.register(device.close)
    return device


def _name(driver: Path, target: str, ordinal: int | None) -> str:
    return _device(driver, target, ordinal).name


@functools.cache
def _name_from_afar(driver: Path, target: str, ordinal: int | None) -> str:
    with Worker() as worker:
        return worker.call(_name, driver, target, ordinal)


def _guarded(array: NDArray[Any], filler: float) -> NDArray[Any]:
    return np.concatenate([array.ravel(), np.full(_GUARD_ELEMENTS, filler, array.dtype)])
