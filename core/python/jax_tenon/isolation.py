"""Calls a function in a process that has done nothing else, at the price of one `fork`.

Forking the user's process is unsafe, as it has threads. So a worker with none is kept, and forks itself.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import TypeVar, cast

from jax_tenon.errors import TenonError
from jax_tenon.worker import Worker, describe_end, outcome_of

_Result = TypeVar("_Result")
# By process id: after a `fork`, the worker and its lock are the parent's.
_servers: dict[int, tuple[threading.Lock, Worker]] = {}


def call_in_isolation(function: Callable[..., _Result], *arguments: object) -> _Result:
    """The function's module is imported only once. Every failure is a `TenonError`."""
    lock, worker = _servers.setdefault(os.getpid(), (threading.Lock(), Worker(patience_seconds=None)))
    with lock:
        return cast(_Result, worker.call(_call_in_fork, function, arguments))


@atexit.register
def _stop_server() -> None:
    server = _servers.get(os.getpid())
    if server and server[0].acquire(blocking=False):  # else a daemon thread is using it
        server[1].close()
        server[0].release()


def _call_in_fork(function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    reader, writer = Pipe(duplex=False)
    with reader:
        with writer:
            if (child := os.fork()) == 0:
                try:
                    writer.send(outcome_of(lambda: function(*arguments)))
                finally:
                    os._exit(0)
        try:
            succeeded, answer = reader.recv()
        except (EOFError, OSError):
            succeeded, answer = False, None
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not succeeded:
        raise TenonError(answer or describe_end(code, log=2))
    return answer
