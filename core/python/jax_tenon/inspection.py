"""What Tenon's own tools read from the core: memory plans, measured times and devices. Not public."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import NamedTuple

from jax_tenon.backend import Backend
from jax_tenon.errors import TenonError
from jax_tenon.forwarding import ForwardingBackend

_BACKEND_GROUP = "jax_tenon.backends"


@dataclass(frozen=True)
class Temporary:
    """Live from `first_step` to `last_step`, both included. They are positions in `program.walk`."""

    slot: int
    offset: int
    size: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class MemoryPlan:
    arena_bytes: int
    peak_live_bytes: int  # with each size rounded up to 64
    temporaries: tuple[Temporary, ...]


def memory_plan(encoded_program: bytes) -> MemoryPlan:
    from jax_tenon import _core

    arena_bytes, peak_live_bytes, temporaries = _core.memory_plan(encoded_program)
    return MemoryPlan(arena_bytes, peak_live_bytes, tuple(Temporary(*fields) for fields in temporaries))


@dataclass(frozen=True)
class StepTime:
    count: int
    nanoseconds: int  # in all; a loop's or branch's includes the steps inside it


class Recipe(NamedTuple):
    """All that is needed to compile a program again."""

    backend: str
    target: str
    source: bytes


@dataclass(frozen=True)
class Run:
    encoded_program: bytes
    recipe: Recipe
    device: int
    nanoseconds: int
    steps: tuple[StepTime, ...]  # in the order of `program.walk`


@contextmanager
def record_runs() -> Iterator[list[Run]]:
    """Times every step of every execution in the process. The list is filled when the block ends."""
    from jax_tenon import _core

    runs: list[Run] = []
    recording = _core.Recording()
    try:
        yield runs
    finally:
        for (program, backend, target, source), device, nanoseconds, steps in recording.finish():
            times = tuple(StepTime(*step) for step in steps)
            runs.append(Run(program, Recipe(backend, target, source), device, nanoseconds, times))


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
    return [_report(entry) for entry in sorted(entry_points(group=_BACKEND_GROUP), key=lambda e: e.name)]


def _report(entry: EntryPoint) -> BackendReport:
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
    installed = {entry.name: entry for entry in entry_points(group=_BACKEND_GROUP)}
    entry = installed.get(name.removeprefix("tenon_"))
    if entry is None:
        platforms = ", ".join(f"tenon_{known}" for known in sorted(installed)) or "none"
        raise TenonError(f"No backend named {name!r} is installed. Installed: {platforms}.")
    backend: Backend = entry.load()()
    return backend
