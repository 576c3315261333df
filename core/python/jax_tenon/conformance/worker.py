"""Runs functions in a child process, which may crash or hang without ending the run."""

from __future__ import annotations

import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from jax_tenon.errors import TenonError

T = TypeVar("T")

_PATIENCE_SECONDS = 120.0


class WorkerError(Exception):
    """The call gave no result. `kind` is "crashed", "hung" or "raised"."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Worker:
    """The process starts at the first call, and again at the next call after it has died."""

    def __init__(self, settings: Mapping[str, str], patience: float = _PATIENCE_SECONDS) -> None:
        self._settings = settings
        self._patience = patience
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def on(cls, platform: str, settings: Mapping[str, str] | None = None) -> Self:
        """A cached executable would hide a fault in the compiler, so the cache is off."""
        return cls(
            {"JAX_PLATFORMS": platform, "JAX_ENABLE_X64": "1", "TENON_CACHE": "off", **(settings or {})}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        process = self._process or self._start()
        logged = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(self._patience):
                process.send_signal(signal.SIGABRT)  # it then prints where it is
                self._connection.poll(5)
                raise self._lost("hung", f"no answer in {self._patience:g} seconds", logged)
            returned, result = self._connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise self._lost("crashed", cause, logged) from None
        if not returned:
            raise WorkerError("raised", result)
        value: T = result
        return value

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._process = None

    def _lost(self, kind: str, cause: str | None, logged: int) -> WorkerError:
        said = os.pread(self._log.fileno(), 2000, logged).decode(errors="replace")
        self.stop()
        return WorkerError(kind, f"{cause}\n{said}".strip())

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **self._settings},
            )
        return self._process


def describe_platform(worker: Worker, platform: str) -> str:
    """One line about the worker's device. Raises `TenonError` if it has none."""
    try:
        return worker.call(_describe, platform)
    except WorkerError as error:
        cause = str(error).splitlines()[0]
        raise TenonError(f"the platform {platform!r} is not available: {cause}") from None


def _describe(platform: str) -> str:
    import jax

    device = jax.devices(platform)[0]
    return f"{platform} ({device.device_kind}), jax {jax.__version__}"


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, "".join(traceback.format_exception_only(error)).strip()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
