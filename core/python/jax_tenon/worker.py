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

    def __init__(self, patience_seconds: float | None = _PATIENCE_SECONDS) -> None:
        self._patience = patience_seconds
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """The function must be importable by name. Every failure is a `TenonError`."""
        if self._child is not None and self._child.process.poll() is not None:
            self.close()
        child = self._child = self._child or _Child()
        try:
            succeeded, answer = child.ask((function, arguments), self._patience)
        except BaseException:
            child.kill()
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
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(far_end.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # out of reach of Ctrl-C, which is for the caller to handle
            )

    def ask(self, request: object, patience: float | None) -> tuple[bool, object]:
        try:
            self._log.truncate(0)
            self._connection.send(request)
            if not self._connection.poll(patience):
                raise TenonError(f"it gave no answer in {patience:g} seconds")
            return cast(tuple[bool, object], self._connection.recv())
        except (EOFError, OSError):
            raise TenonError(describe_end(self.process.wait(), self._log.fileno())) from None

    def kill(self) -> None:
        """Also ends whatever it has started."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        # Closing is not enough if a fork of this process has the connection too.
        with self._connection, contextlib.suppress(OSError):
            self._connection.send_bytes(b"")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_EXIT)
        self.kill()
        self.process.wait()
        self._log.close()


def describe_end(code: int, log: int) -> str:
    """`log` is the descriptor of the file to which the process wrote."""
    last = os.pread(log, _LONGEST_CAUSE, max(0, os.fstat(log).st_size - _LONGEST_CAUSE))
    end = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    return f"its process {end}. {last.decode(errors='replace')}".strip()


def outcome_of(function: Callable[[], object]) -> tuple[bool, object]:
    """Whether it succeeded, and its result or else a message."""
    try:
        return True, function()
    except TenonError as error:
        return False, str(error)
    except Exception as error:
        return False, f"{type(error).__name__}: {str(error)[-_LONGEST_CAUSE:]}"


def serve(descriptor: int) -> None:
    def answer() -> object:
        function, arguments = pickle.loads(request)
        return function(*arguments)

    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        while request := connection.recv_bytes():
            connection.send(outcome_of(answer))
