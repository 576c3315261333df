"""Allocation, and running out."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import re
from functools import partial
from pathlib import Path

import numpy as np

from jax_tenon.runtime.driver import HOST_MEMORY, Device, DriverError, Handle, Status
from jax_tenon.tools.conformance.driver_checks.check import check, require, require_equal
from jax_tenon.tools.conformance.driver_checks.errors import NotApplicableError
from jax_tenon.tools.conformance.driver_checks.rig import PAGE, Rig, refusal

_SIZES = (1, 3, 8, 63, 64, 65, 1000, 4097, 70_001, (1 << 20) + 1)
_MAX_RESIDENT_BYTES = 512 << 20


@check(
    "memory.alignment", "Allocations are aligned to 64 bytes, and do not overlap.", needs="device.description"
)
def _alignment(rig: Rig) -> None:
    live: list[tuple[Handle, int]] = []
    for size in _SIZES * 6:
        memory = rig.device.allocate(size)
        require(memory, f"allocate returned TENON_OK and a null pointer for {size} bytes.")
        require(memory % 64 == 0, f"An allocation of {size} bytes is {memory % 64} past a multiple of 64.")
        live.append((memory, size))
        for (low, length), (high, _) in itertools.pairwise(sorted(live)):
            require(
                low + length <= high, f"An allocation starts {high - low} bytes into a live one of {length}."
            )
        if rig.random.random() < 0.4:
            rig.device.release(*live.pop(rig.random.integers(len(live))))


@check(
    "memory.too_large",
    "An allocation that no device could hold fails with TENON_RESOURCE_EXHAUSTED and a message.",
    needs="device.description",
)
def _too_large(rig: Rig) -> None:
    for size in (1 << 62, (1 << 64) - 63, (1 << 64) - 1):  # the last two wrap if they are rounded up
        what = f"an allocation of {size} bytes"
        _require_exhausted(refusal(partial(rig.device.allocate, size), what), what)
    rig.device.allocate(PAGE)


@check(
    "memory.exhaustion",
    "A full device says TENON_RESOURCE_EXHAUSTED and goes on working, and released memory can be had again.",
    needs="memory.too_large stream.order",
)
def _exhaustion(rig: Rig) -> None:
    device, array = rig.device, rig.data()
    if not device.info.memory_bytes:
        raise NotApplicableError("The device does not say how much memory it has.")
    memory = rig.placed(array)
    first = _fill_and_release(device)
    require_equal(device.get(memory, array), array, "Running out of memory damaged an earlier allocation")
    second = _fill_and_release(device)
    # Other processes may take some in between.
    require(2 * second >= first, f"It gave {first} bytes, but only {second} once those had been released.")
    require_equal(device.get(device.put(array), array), array, "After running out of memory, a copy failed")


def _fill_and_release(device: Device) -> int:
    """Touches none of the memory, and gives up if the host's is being spent all the same."""
    total = device.info.memory_bytes
    blocks: list[tuple[Handle, int]] = []
    size, held, resident, available = PAGE, 0, _resident_bytes(), _available_bytes()
    while True:
        try:
            blocks.append((device.allocate(size), size))
        except DriverError as error:
            what = f"an allocation of {size} bytes, with {held} of {total} in use"
            require(str(error).strip(), f"After {what} failed, last_error gave no message.")
            _require_exhausted(error, what)
            break
        held, size = held + size, max(PAGE, min(2 * size, total // 16))
        if _resident_bytes() - resident > _MAX_RESIDENT_BYTES or _available_bytes() < available // 2:
            raise NotApplicableError("Filling this device would use up the host's memory.")
        if held > 2 * total:
            raise NotApplicableError("The device grants more than twice its memory, so it never fills.")
    for block in blocks:
        device.release(*block)
    return held


def _require_exhausted(error: DriverError, what: str) -> None:
    require(
        error.status == Status.RESOURCE_EXHAUSTED,
        f"It returned {error.status_name} for {what}. The core frees its cache and tries again only after "
        "TENON_RESOURCE_EXHAUSTED.",
    )


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _available_bytes() -> int:
    return int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) << 10


@check(
    "memory.pinned",
    "Pinned memory is aligned to 64 bytes, does not overlap, and serves as the host side of any copy.",
    needs="copies.round_trip",
)
def _pinned(rig: Rig) -> None:
    rig.need("allocate_pinned")
    device = rig.device
    refusal(partial(device.pinned, 1 << 62), "a request to pin 2^62 bytes")
    blocks = [(device.pinned(size), rig.data(size)) for size in _SIZES]
    for block, data in blocks:
        past = block.ctypes.data % 64
        require(not past, f"A pinned block of {block.size} bytes is {past} past a multiple of 64.")
        block[:] = data
    for block, data in blocks:
        require_equal(block, data, "Writing one pinned block changed another")
        half = block.size // 2
        memory = device.put(block[half:])
        device.wait()
        block[:] = 0
        device.read_into(block[half:], memory)
        require_equal(block[half:], data[half:], "After a copy from pinned memory and one back")


@check("memory.trim", "trim leaves live memory alone, and allocating goes on after it.", needs="stream.order")
def _trim(rig: Rig) -> None:
    rig.need("trim")
    device = rig.device
    live = []
    for epoch, keep_from in ((1, 0), (2, 2), (3, (1 << 64) - 1), (4, 4)):
        for size in _SIZES:
            live.append((rig.placed(data := rig.data(size)), data))
            device.release(device.allocate(size), size)
        rig.driver.call("trim", device.handle, epoch, keep_from)
        for memory, data in live:
            require_equal(device.get(memory, data), data, "After trim, live memory held other data")


@check(
    "memory.host_access",
    "With TENON_DEVICE_HOST_MEMORY, the host reads and writes device memory directly.",
    needs="events.wait",
)
def _host_access(rig: Rig) -> None:
    if not rig.device.info.flags & HOST_MEMORY:
        raise NotApplicableError("The device does not have that flag.")
    copied, stored = rig.data(), rig.data()
    memory = rig.placed(copied)
    require_equal(np.frombuffer(ctypes.string_at(memory, PAGE), np.uint8), copied, "The host read other data")
    ctypes.memmove(memory, stored.ctypes.data, PAGE)
    require_equal(rig.device.get(memory, stored), stored, "A copy did not see what the host had stored")
