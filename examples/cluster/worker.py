"""The far end of a call: runs one function, with its streams, logs and debugger turned into events."""

from __future__ import annotations

import bdb
import contextlib
import copyreg
import functools
import io
import linecache
import logging
import pdb
import pickle
import queue
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

Event = tuple[str, Any]


class Call(NamedTuple):
    work: bytes  # a function and its arguments, which are unpickled only once JAX has its settings
    jax_settings: dict[str, Any]
    sources: dict[str, list[str]]  # the worker may lack the files, which tracebacks and the debugger show
    log_levels: dict[str, int]  # by the logger's name
    post_mortem: bool


class Stream(io.TextIOBase):
    """Stands in for stdin, stdout or stderr."""

    def __init__(self, name: str, events: queue.Queue[Event], replies: queue.Queue[str]) -> None:
        self.name, self.events, self.replies = name, events, replies

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # some libraries tell a text stream from a binary one by this
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self.events.put((self.name, text))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self.events.put(("read", None))
        return self.replies.get()


class LogSender(logging.Handler):
    def __init__(self, events: queue.Queue[Event]) -> None:
        super().__init__()
        self.events = events

    def emit(self, record: logging.LogRecord) -> None:
        # The message is formatted here, since what went into it may not pickle.
        plain = {name: x for name, x in vars(record).items() if type(x) in (str, int, float, bool)}
        self.events.put(("log", plain | {"msg": self.format(record), "exc_text": None, "stack_info": None}))


def debugger() -> pdb.Pdb:
    return pdb.Pdb(stdin=sys.stdin, stdout=sys.stdout, nosigint=True, readrc=False)


def require_tenon() -> None:
    client = jax.devices()[0].client
    if "tenon" not in client.platform_version:
        raise RuntimeError(
            f"The worker's JAX runs on stock '{client.platform}', and not on Tenon. Run `tenon doctor` there."
        )


def reduce_array(array: jax.Array) -> tuple[Any, ...]:
    return np.array, (np.asarray(array),)


def reduce_key(key: jax.Array) -> tuple[Any, ...]:
    """NumPy has no type for a random key, so it is made again."""
    wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(key))
    return wrap, (jax.random.key_data(key),)


class Worker:
    """`run` takes one thread, while others serve `next_events` and `reply`."""

    def __init__(self, dumps: Callable[[Any], bytes]) -> None:
        self.dumps = dumps
        self.events: queue.Queue[Event] = queue.Queue()
        self.replies: queue.Queue[str] = queue.Queue()

    def started(self) -> None:
        pass

    def next_events(self) -> list[Event]:
        return [self.events.get(), *(self.events.get() for _ in range(self.events.qsize()))]

    def reply(self, line: str) -> None:
        self.replies.put(line)

    def run(self, call: Call) -> None:
        with contextlib.ExitStack() as patches:
            for name in ("stdin", "stdout", "stderr"):
                patches.enter_context(mock.patch.object(sys, name, Stream(name, self.events, self.replies)))
            patches.enter_context(
                mock.patch.object(sys, "breakpointhook", lambda: debugger().set_trace(sys._getframe(1)))
            )
            for path, lines in call.sources.items():
                linecache.cache[path] = (0, None, lines, path)
            try:
                self.events.put(("result", self.pack(self.evaluate(call))))
            except BaseException as error:  # even sys.exit must come back, or the caller would wait for ever
                self.events.put(("error", self.describe(error)))

    def evaluate(self, call: Call) -> Any:
        for name, setting in call.jax_settings.items():
            jax.config.update(name, setting)
        require_tenon()
        logging.root.handlers = [LogSender(self.events)]  # only now, as JAX logs each backend that is absent
        for name, level in call.log_levels.items():
            logging.getLogger(name).setLevel(level)
        function, arguments, keywords = pickle.loads(call.work)
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            if call.post_mortem and not isinstance(error, bdb.BdbQuit):
                print(*traceback.format_exception_only(error), end="")
                session = debugger()
                session.reset()
                session.interaction(None, error.__traceback__)
            raise
        finally:
            sys.settrace(None)  # a debugger that is still stepping would go on into this file
        jax.effects_barrier()
        return result

    def pack(self, result: Any) -> bytes:
        """JAX's arrays become NumPy's. `jax.device_get` would also sort dicts and strip tables."""
        reducers = {type(jax.device_put(0)): reduce_array, type(jax.random.key(0)): reduce_key}
        with mock.patch.dict(copyreg.dispatch_table, reducers):
            return self.dumps(result)

    def describe(self, error: BaseException) -> tuple[bytes | None, str]:
        try:
            pickled = self.dumps(error)
        except Exception:
            pickled = None
        return pickled, "".join(traceback.format_exception(error))
