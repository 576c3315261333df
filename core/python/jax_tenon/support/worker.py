"""Runs functions in a child process, which may crash or hang without ending this one."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from jax_tenon.api.errors import TenonError

T = TypeVar("T")

_PATIENCE_SECONDS = 120.0
_SECONDS_TO_EXIT = 5.0
# `multiprocessing` would either fork a process full of threads, or run the user's script again.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"


class WorkerError(TenonError):
    """The call gave no result. `kind` is "crashed", "hung" or "raised"."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Worker:
    """The process starts at the first call, and again at the next call after it has died."""

    def __init__(
        self, settings: Mapping[str, str] | None = None, patience: float = _PATIENCE_SECONDS
    ) -> None:
        self._settings = settings or {}
        self.patience = patience  # seconds for one call
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """The function must be importable by name. What it leaves in its process lasts until `stop`."""
        process = self._process or self._start()
        logged = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(self.patience):
                process.send_signal(signal.SIGABRT)  # it then prints where it is
                self._connection.poll(5)
                raise self._lost("hung", f"no answer in {self.patience:g} seconds", logged)
            returned, result = self._connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise self._lost("crashed", cause, logged) from None
        except KeyboardInterrupt:
            process.kill()
            self.stop()
            raise
        if not returned:
            raise WorkerError("raised", result)
        value: T = result
        return value

    def stop(self) -> None:
        if self._process is not None:
            self._connection.close()  # it then exits by itself, and so gives its device back in order
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT)
            self._process.kill()
            self._process.wait()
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
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **self._settings},
            )
        return self._process


def _serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    faulthandler.enable()
    # A terminal sends Ctrl-C here too, and the parent must not take that for a crash.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, describe_error(error)))


def _end_with_parent(parent: int) -> None:
    """Otherwise a call that hangs would outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def describe_error(error: BaseException) -> str:
    """With its causes: a compiler may wrap the reason in errors that only say where."""
    if isinstance(error, TenonError):
        return str(error)
    text = "".join(traceback.format_exception_only(error)).strip()
    return text if error.__cause__ is None else f"{text}\n{describe_error(error.__cause__)}"
