"""Calls functions in a child process, so that a crash or a hang there is only an error here."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Self, TypeVar, cast

from jax_tenon.errors import TenonError

_Result = TypeVar("_Result")
_PATIENCE_SECONDS = 300.0
_SECONDS_TO_EXIT = 5.0
_LONGEST_CAUSE = 600
# `multiprocessing` would either fork a process full of threads, or run the user's script again.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class Worker:
    """The child starts at the first call, keeps its state between calls, and is replaced if it dies."""

    def __init__(self, patience_seconds: float = _PATIENCE_SECONDS) -> None:
        self._patience = patience_seconds
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """The function must be importable by name. Every failure is a `TenonError`."""
        child = self._child = self._child or _Child()
        try:
            succeeded, answer = child.ask((function, arguments), self._patience)
        except BaseException:
            child.process.kill()
            self.close()
            raise
        if not succeeded:
            raise TenonError(answer)
        return cast(_Result, answer)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.stop()


class _Child:
    def __init__(self) -> None:
        self._connection, far_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(far_end.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
            )

    def ask(self, request: object, patience: float) -> tuple[bool, object]:
        try:
            self._connection.send(request)
            if not self._connection.poll(patience):
                raise TenonError(f"it gave no answer in {patience:g} seconds")
            return cast(tuple[bool, object], self._connection.recv())
        except (EOFError, OSError):
            raise TenonError(self._cause_of_death()) from None

    def stop(self) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_EXIT)
        self.process.kill()
        self.process.wait()
        self._log.close()

    def _cause_of_death(self) -> str:
        code = self.process.wait()
        size = os.fstat(self._log.fileno()).st_size
        last = os.pread(self._log.fileno(), _LONGEST_CAUSE, max(0, size - _LONGEST_CAUSE))
        end = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return f"its process {end}. {last.decode(errors='replace')}".strip()


def serve(descriptor: int) -> None:
    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        while True:
            request = connection.recv_bytes()
            try:
                function, arguments = pickle.loads(request)
                connection.send((True, function(*arguments)))
            except TenonError as error:
                connection.send((False, str(error)))
            except Exception as error:
                connection.send((False, f"{type(error).__name__}: {str(error)[-_LONGEST_CAUSE:]}"))
