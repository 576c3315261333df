"""Runs checks in a child process, so that a crash or a hang costs only one."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from jax_tenon.api.backend import Backend
from jax_tenon.api.errors import TenonError
from jax_tenon.runtime.devices import DeviceReport
from jax_tenon.runtime.driver import DriverError, Status
from jax_tenon.runtime.installed import NoDriverError, load_backend
from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.conformance.driver_checks import CHECKS
from jax_tenon.tools.conformance.driver_checks.errors import BrokenPromiseError, NotApplicableError
from jax_tenon.tools.conformance.driver_checks.rig import TRACE_BYTES, Rig
from jax_tenon.tools.conformance.worker import ONE_BLAS_THREAD

_PATIENCE_SECONDS = 120.0
_GROUPS = (
    "table",
    "device",
    "memory",
    "copies",
    "events",
    "stream",
    "modules",
    "launch",
    "threads",
    "errors",
)
NAMES = sorted(CHECKS, key=lambda name: _GROUPS.index(name.partition(".")[0]))
_abandoned: list[Rig] = []  # a driver that has failed may still be using their arrays


class Standing(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    BLOCKED = "blocked"  # by the failure of a check that it relies on
    SKIPPED = "skipped"  # it does not apply


class Result(NamedTuple):
    name: str
    standing: Standing
    detail: str = ""

    @property
    def promise(self) -> str:
        return CHECKS[self.name].promise

    @property
    def failed(self) -> bool:
        return self.standing is Standing.FAILED

    @property
    def explanation(self) -> str:
        return f"The promise: {self.promise}\nWhat happened: {self.detail}"


class DriverChecker:
    """`subject` is a platform, or the path of a driver library."""

    def __init__(self, subject: str | Path, patience: float = _PATIENCE_SECONDS) -> None:
        if isinstance(subject, str):
            _require_driver(subject)
        self._subject = subject
        self._worker = Worker(ONE_BLAS_THREAD, patience)
        self._results: dict[str, Result] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.stop()

    def result(self, name: str) -> Result:
        """Each check runs once, after those that it relies on."""
        if name not in self._results:
            self._results[name] = self._held_back(name) or self._run(name)
        return self._results[name]

    def describe_device(self) -> DeviceReport | None:
        """None if the driver cannot get that far. Raises `TenonError` if it works and finds no hardware."""
        found = self._first_device
        if isinstance(found, str):
            raise TenonError(f"the platform {str(self._subject)!r} is not available: {found}")
        return found

    @functools.cached_property
    def _first_device(self) -> DeviceReport | str | None:
        if self.result("table.entries").failed:
            return None
        with _new_trace() as trace, suppress(WorkerError):
            return self._worker.call(_find_device, self._subject, trace)
        return None

    def _held_back(self, name: str) -> Result | None:
        needed = [self.result(x) for x in CHECKS[name].needs]
        for x in needed:
            if x.failed:
                return Result(name, Standing.BLOCKED, f"It relies on {x.name}.")
        return next((x._replace(name=name) for x in needed if x.standing is not Standing.PASSED), None)

    def _run(self, name: str) -> Result:
        with _new_trace() as trace:
            try:
                result = self._worker.call(_perform, name, self._subject, trace)
            except WorkerError as error:
                result = Result(name, Standing.FAILED, _explain(error, trace.read_text().strip()))
        if result.failed:
            self._worker.stop()  # the next check must not inherit the damage
        return result


@contextmanager
def _new_trace() -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(b" " * TRACE_BYTES)
        yield Path(file.name)


def _require_driver(platform: str) -> None:
    if not platform.startswith("tenon_"):
        raise NoDriverError(f"{platform} is not one of Tenon's platforms, so it has no driver to check.")
    try:
        load_backend(platform)
    except NoDriverError:
        raise NoDriverError(
            f"{platform} forwards to another PJRT library, so it has no driver to check."
        ) from None
    except Exception as error:
        raise TenonError(f"the platform {platform!r} is not available: {error}") from None


def _explain(error: WorkerError, entry: str) -> str:
    if error.kind == "raised":
        return str(error)
    cause, _, said = str(error).partition("Fatal Python error")[0].partition("\n")
    last = f"The last entry called was {entry}." if entry else "No entry had been called."
    return f"The driver {error.kind}: {cause}. {last}\n{said}".strip()


_backend = functools.cache(load_backend)


def _rig(subject: str | Path, trace: Path) -> Rig:
    backend: Backend | None = None
    if isinstance(subject, str):
        backend = _backend(subject)
        subject = backend.driver_library()
    return Rig(subject, backend, trace)


def _find_device(subject: str | Path, trace: Path) -> DeviceReport | str:
    """Or why there is none."""
    rig = _rig(subject, trace)
    try:
        if rig.driver.device_count() < 1:
            return "its driver finds no device"
    except DriverError as error:
        if error.status == Status.UNAVAILABLE:
            return str(error)
        raise
    report = DeviceReport(rig.device.name, rig.device.target, rig.device.info.memory_bytes)
    rig.close()
    return report


def _perform(name: str, subject: str | Path, trace: Path) -> Result:
    _abandoned.append(rig := _rig(subject, trace))
    try:
        try:
            CHECKS[name].body(rig)
            result = Result(name, Standing.PASSED)
        except NotApplicableError as reason:
            result = Result(name, Standing.SKIPPED, str(reason))
        rig.close()
    except BrokenPromiseError as error:
        return Result(name, Standing.FAILED, str(error))
    except DriverError as error:
        return Result(name, Standing.FAILED, f"{error.entry} returned {error.status_name}: {error}")
    _abandoned.remove(rig)
    return result
