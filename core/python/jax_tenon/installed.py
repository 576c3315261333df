"""Finds the installed backends, and says which devices each has or why it has none. Not public."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from jax_tenon.backend import BACKEND_GROUP, Backend
from jax_tenon.errors import TenonError
from jax_tenon.forwarding import ForwardingBackend


@dataclass(frozen=True)
class DeviceReport:
    kind: str
    target: str
    memory_bytes: int


@dataclass(frozen=True)
class BackendReport:
    name: str
    distribution: str
    version: str
    driver_library: Path | None
    devices: tuple[DeviceReport, ...]
    problem: str | None
    failed_stage: str | None  # "import", "core", "library", "driver", "compiler", "forwarding" or "hardware"


def report_backends() -> list[BackendReport]:
    """Opens each installed backend's devices, without JAX. A failure goes in that backend's report."""
    return [
        report_backend(entry) for entry in sorted(entry_points(group=BACKEND_GROUP), key=lambda e: e.name)
    ]


def report_backend(entry: EntryPoint) -> BackendReport:
    package = (entry.dist.name, entry.dist.version) if entry.dist else ("", "")
    library, stage = None, "import"
    try:
        backend = entry.load()()
        stage = "core"
        from jax_tenon import _core

        if isinstance(backend, ForwardingBackend):  # whose library may be opened by only one process
            stage = "hardware"
            if (missing := backend.missing_hardware()) is not None:
                raise TenonError(missing)
            stage = "forwarding"
            inner = backend.library()
            library = inner.driver_library() if isinstance(inner, Backend) else inner
            return BackendReport(entry.name, *package, library, (), None, None)
        stage = "library"
        library = backend.driver_library()
        stage = "driver"
        if (missing := _core.missing_hardware(os.fsencode(library))) is not None:
            stage = "hardware"
            raise TenonError(missing)
        devices = tuple(DeviceReport(*fields) for fields in _core.describe_devices(os.fsencode(library), 0))
        if not devices:
            raise TenonError(f"The {entry.name} driver found no device.")
        stage = "compiler"
        backend.cache_key()  # JAX needs this to start the platform, and it may run the backend's compiler
    except Exception as error:
        problem = str(error) if isinstance(error, TenonError | RuntimeError) else repr(error)
        return BackendReport(entry.name, *package, library, (), problem, stage)
    return BackendReport(entry.name, *package, library, devices, None, None)


def load_backend(name: str) -> Backend:
    """`name` is a backend's name or its platform: `cpu` or `tenon_cpu`."""
    installed = {entry.name: entry for entry in entry_points(group=BACKEND_GROUP)}
    entry = installed.get(name.removeprefix("tenon_"))
    if entry is None:
        platforms = ", ".join(f"tenon_{known}" for known in sorted(installed)) or "none"
        raise TenonError(f"No backend named {name!r} is installed. Installed: {platforms}.")
    backend: Backend = entry.load()()
    return backend
