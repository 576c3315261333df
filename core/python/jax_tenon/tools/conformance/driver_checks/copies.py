"""Copies, one at a time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jax_tenon.runtime.driver import ON_DEVICE, TO_DEVICE, TO_HOST
from jax_tenon.tools.conformance.driver_checks.check import check, require, require_equal
from jax_tenon.tools.conformance.driver_checks.rig import PAGE, Data, Rig

_SIZES = (1, 2, 3, 7, 8, 63, 64, 65, 255, 1000, PAGE, PAGE + 1, 65_537, (1 << 20) + 3, (9 << 20) + 5)
_OFFSETS = ((0, 0), (1, 0), (0, 3), (13, 62))  # of the source and of the destination


@check("copies.round_trip", "What is copied to the device can be copied back.", needs="device.description")
def _round_trip(rig: Rig) -> None:
    """Waits for the data and not only for an event, so that an early event is not blamed on copies."""
    sent, received = rig.data(), rig.blank()
    rig.device.read(rig.placed(sent), received)
    rig.wait_until(lambda: np.array_equal(received, sent))
    require_equal(received, sent, f"After a copy of {PAGE} bytes to the device and one back")


def _each_extent(rig: Rig, copy: Callable[[Data, int, Data, int, int], Data]) -> None:
    """`copy` returns what became of the destination. Only it moves anything but whole pages."""
    for size in _SIZES:
        whole = (size // PAGE + 3) * PAGE
        source = rig.random.integers(1, 128, whole, np.uint8)
        for source_offset, offset in _OFFSETS:
            start, before = PAGE + offset, source | 128  # so that no byte is right by chance
            found = copy(before.copy(), start, source, source_offset, size)
            what = f"copy of {size} bytes from offset {source_offset} to offset {start}"
            inside = slice(start, start + size)
            require_equal(found[inside], source[source_offset : source_offset + size], f"After a {what}")
            found[inside] = before[inside]
            stray = np.flatnonzero(found != before)
            require(not stray.size, f"A {what} also changed {stray.size} bytes outside its destination.")


@check("copies.to_device", "A copy to the device writes all its bytes and no others.", needs="events.wait")
def _to_device(rig: Rig) -> None:
    def copy(to: Data, start: int, source: Data, source_offset: int, size: int) -> Data:
        with device.holding(to) as memory:
            device.copy(TO_DEVICE, memory + start, source.ctypes.data + source_offset, size)
            device.wait()
            return device.get(memory, to)

    device = rig.device
    _each_extent(rig, copy)


@check("copies.to_host", "A copy to the host writes all its bytes and no others.", needs="events.wait")
def _to_host(rig: Rig) -> None:
    def copy(to: Data, start: int, source: Data, source_offset: int, size: int) -> Data:
        with device.holding(source) as memory:
            device.copy(TO_HOST, to.ctypes.data + start, memory + source_offset, size)
            device.wait()
            return to

    device = rig.device
    _each_extent(rig, copy)


@check("copies.on_device", "A copy on the device writes all its bytes and no others.", needs="events.wait")
def _on_device(rig: Rig) -> None:
    def copy(to: Data, start: int, source: Data, source_offset: int, size: int) -> Data:
        with device.holding(to) as memory, device.holding(source) as origin:
            device.copy(ON_DEVICE, memory + start, origin + source_offset, size)
            device.wait()
            return device.get(memory, to)

    device = rig.device
    _each_extent(rig, copy)
