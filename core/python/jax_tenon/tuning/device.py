"""A device, reached through its driver's table with no PJRT client. It mirrors tenon/driver.h."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jax_tenon.errors import TenonError
from jax_tenon.kernel_library import LibraryKernel

_ABI_VERSION = 1
_TO_DEVICE, _TO_HOST = 0, 1


class _Info(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kind", c_char_p),
        ("target", c_char_p),
        ("memory_bytes", c_uint64),
        ("flags", c_uint32),
    )


class _Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kernel", c_void_p),
        ("arguments", POINTER(c_void_p)),
        ("argument_count", c_size_t),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stop", POINTER(c_int32)),
    )


def _with_status(*parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(c_int, *parameters)


def _without_status(*parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(None, *parameters)


class DriverTable(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("abi_version", c_uint32),
        ("last_error", ctypes.CFUNCTYPE(c_char_p)),
        ("device_count", _with_status(c_int32, c_void_p)),
        ("device_open", _with_status(c_int32, c_void_p)),
        ("device_close", _without_status(c_void_p)),
        ("device_describe", _with_status(c_void_p, c_void_p)),
        ("allocate", _with_status(c_void_p, c_size_t, c_void_p)),
        ("release", _without_status(c_void_p, c_void_p, c_size_t)),
        ("stream_create", _with_status(c_void_p, c_void_p)),
        ("stream_destroy", _without_status(c_void_p)),
        ("copy", _with_status(c_void_p, c_int, c_void_p, c_void_p, c_size_t)),
        ("launch", _with_status(c_void_p, c_void_p)),
        ("event_record", _with_status(c_void_p, c_void_p)),
        ("event_query", _with_status(c_void_p, c_void_p)),
        ("event_wait", _with_status(c_void_p)),
        ("stream_wait", _with_status(c_void_p, c_void_p)),
        ("event_destroy", _without_status(c_void_p)),
        ("module_load", _with_status(c_void_p, c_void_p, c_size_t, c_void_p)),
        ("module_kernel", _with_status(c_void_p, c_char_p, c_void_p)),
        ("module_unload", _without_status(c_void_p)),
        ("kernel_spill_bytes", _with_status(c_void_p, c_void_p)),
    )


class Device:
    """The first of a driver's devices that has the given target, with one stream."""

    def __init__(self, driver: Path, target: str) -> None:
        get_driver = ctypes.CDLL(str(driver)).TenonGetDriver
        get_driver.restype = POINTER(DriverTable)
        self._table = get_driver().contents
        if self._table.abi_version != _ABI_VERSION:
            raise TenonError(f"{driver} was built for another version of Tenon.")
        self._device, self.name = self._open(target)
        self._stream = self._create(self._table.stream_create, self._device)
        self._modules: list[c_void_p] = []

    def close(self) -> None:
        self._table.stream_destroy(self._stream)
        for module in self._modules:
            self._table.module_unload(module)
        self._table.device_close(self._device)

    def load(self, kernel: LibraryKernel) -> c_void_p:
        """The handle lives as long as the device."""
        code = _Bytes(kernel.code, len(kernel.code))
        self._modules.append(self._create(self._table.module_load, self._device, byref(code), 1))
        return self._create(self._table.module_kernel, self._modules[-1], kernel.symbol.encode())

    def spill_bytes(self, handle: c_void_p) -> int:
        """Zero if the driver cannot tell."""
        spilled = c_uint64()
        if self._table.struct_size > DriverTable.kernel_spill_bytes.offset and self._table.kernel_spill_bytes:
            self._check(self._table.kernel_spill_bytes(handle, byref(spilled)))
        return spilled.value

    @contextmanager
    def holding(self, array: NDArray[Any]) -> Iterator[c_void_p]:
        """Device memory with a copy of a contiguous array."""
        memory = self._create(self._table.allocate, self._device, array.nbytes)
        try:
            self._copy(_TO_DEVICE, memory, array.ctypes.data, array.nbytes)
            yield memory
        finally:
            self._table.release(self._device, memory, array.nbytes)

    def read_into(self, array: NDArray[Any], memory: c_void_p) -> None:
        self._copy(_TO_HOST, array.ctypes.data, memory, array.nbytes)

    def run(self, kernel: LibraryKernel, handle: c_void_p, arguments: Sequence[c_void_p], times: int) -> None:
        launch = _Launch(
            ctypes.sizeof(_Launch),
            handle,
            (c_void_p * len(arguments))(*arguments),
            len(arguments),
            kernel.grid,
            kernel.block,
            kernel.shared_bytes,
            ctypes.pointer(c_int32(0)),
        )
        try:
            for _ in range(times):
                self._check(self._table.launch(self._stream, byref(launch)))
        finally:
            self._wait()

    def _open(self, target: str) -> tuple[c_void_p, str]:
        count = c_int32()
        self._check(self._table.device_count(0, byref(count)))
        for ordinal in range(count.value):
            device = self._create(self._table.device_open, ordinal)
            info = _Info(ctypes.sizeof(_Info))
            self._check(self._table.device_describe(device, byref(info)))
            if info.target.decode() == target:
                return device, info.kind.decode()
            self._table.device_close(device)
        raise TenonError(f"No device here has the target {target}.")

    def _copy(self, kind: int, to: c_void_p | int, source: c_void_p | int, size: int) -> None:
        self._check(self._table.copy(self._stream, kind, to, source, size))
        self._wait()

    def _wait(self) -> None:
        event = self._create(self._table.event_record, self._stream)
        try:
            self._check(self._table.event_wait(event))
        finally:
            self._table.event_destroy(event)

    def _create(self, entry: Any, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._check(entry(*arguments, byref(handle)))
        return handle

    def _check(self, status: int) -> None:
        if status:
            raise TenonError(self._table.last_error().decode(errors="replace"))
