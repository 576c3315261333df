"""What a check works with: the driver, a device, data, and a way to keep a stream busy."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from jax_tenon.api.backend import Backend
from jax_tenon.runtime.driver import ON_DEVICE, SYNCHRONOUS, TO_DEVICE, Device, Driver, DriverError, Handle
from jax_tenon.tools.conformance.driver_checks.errors import BrokenPromiseError, NotApplicableError

Data: TypeAlias = NDArray[np.uint8]

PAGE = 4096  # the size of copy that other checks rely on
TRACE_BYTES = 32
THREADS = 4
_SECONDS_TO_ARRIVE = 10.0
_BACKLOG_COPIES = 32
_FIRST_BACKLOG_BYTES, _MAX_BACKLOG_BYTES = 4 << 20, 64 << 20
_BUSY_ROUNDS, _MAX_ROUNDS = 4, 8


class _TracedDriver(Driver):
    """Notes each entry in a file before it calls it, so that a crash or a hang has a name."""

    def __init__(self, library: Path, trace: Path) -> None:
        with trace.open("r+b") as file:
            self._trace = mmap.mmap(file.fileno(), TRACE_BYTES)
        self._note("TenonGetDriver")
        super().__init__(library)

    def call(self, entry: str, *arguments: object) -> None:
        self._note(entry)
        super().call(entry, *arguments)

    def _note(self, entry: str) -> None:
        self._trace[:] = entry.encode().ljust(TRACE_BYTES)


class Rig:
    def __init__(self, library: Path, backend: Backend | None, trace: Path) -> None:
        self.driver: Driver = _TracedDriver(library, trace)
        self.backend = backend
        self.random = np.random.default_rng(0)
        self.kept: list[object] = []  # what a faulty driver may still point to
        self._busy_rounds = self._idle_backlogs = 0
        self._backlogs: dict[int, tuple[Handle, Handle, Data]] = {}

    @cached_property
    def device(self) -> Device:
        return Device(self.driver)

    def close(self) -> None:
        if "device" in vars(self):
            self.device.close()

    def data(self, size: int = PAGE) -> Data:
        """No byte is zero, so none looks as if it had arrived in an array from `blank`."""
        self.kept.append(array := self.random.integers(1, 256, size, np.uint8))
        return array

    def blank(self, size: int = PAGE) -> Data:
        self.kept.append(array := np.zeros(size, np.uint8))
        return array

    def pinned_blank(self, size: int = PAGE) -> Data:
        """A copy with ordinary memory may wait for its stream, which would hide a fault of order."""
        if self.driver.has("allocate_pinned"):
            with suppress(DriverError):
                array = self.device.pinned(size)
                array[:] = 0
                return array
        return self.blank(size)

    def need(self, entry: str) -> None:
        if not self.driver.has(entry):
            raise NotApplicableError(f"The driver has no {entry}.")

    def placed(self, array: NDArray[np.generic]) -> Handle:
        memory = self.device.put(array)
        self.device.wait()
        return memory

    def wait_until(self, holds: Callable[[], object]) -> None:
        """Does not trust events to be late enough. It gives up in the end."""
        deadline = time.monotonic() + _SECONDS_TO_ARRIVE
        while not holds() and time.monotonic() < deadline:
            self.device.wait()
            time.sleep(0.01)

    def rounds(self) -> Iterator[int]:
        """Goes on until `behind_backlog` has held work back several times, or plainly cannot."""
        self._busy_rounds = 0
        for number in range(_MAX_ROUNDS):
            if self._busy_rounds < _BUSY_ROUNDS:
                yield number

    @contextmanager
    def behind_backlog(self, stream: Handle | None = None) -> Iterator[None]:
        """What the block submits finds the stream busy, so work that jumps the queue is seen to.

        If the backlog was over too soon, the next is of the other kind of copy, and longer.
        """
        device = self.device
        room = max(PAGE, device.info.memory_bytes // 16 or _MAX_BACKLOG_BYTES)
        size = min(_FIRST_BACKLOG_BYTES << self._idle_backlogs, _MAX_BACKLOG_BYTES, room) // PAGE * PAGE
        if size not in self._backlogs:
            self._backlogs[size] = device.allocate(size), device.allocate(size), self.pinned_blank(size)
        to, on_device, on_host = self._backlogs[size]
        kind, source = (TO_DEVICE, on_host.ctypes.data) if self._idle_backlogs % 2 else (ON_DEVICE, on_device)
        for _ in range(_BACKLOG_COPIES):
            device.copy(kind, to, source, size, stream)
        end = device.record(stream)
        yield
        if device.info.flags & SYNCHRONOUS or not device.is_complete(end):
            self._busy_rounds += 1
        else:
            self._idle_backlogs += 1


def refusal(attempt: Callable[[], object], what: str) -> DriverError:
    """The error of a call that must fail, and say why."""
    try:
        attempt()
    except DriverError as error:
        if not str(error).strip():
            raise BrokenPromiseError(f"After {what} failed, last_error gave no message.") from None
        return error
    raise BrokenPromiseError(f"The driver returned TENON_OK for {what}.")


def on_threads(work: Callable[[int], None], count: int = THREADS) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))
