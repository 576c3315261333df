"""Runs a Python script in this process, as `python` would."""

from __future__ import annotations

import signal
import sys
import threading
import types
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def run_script(path: Path, code: bytes, arguments: Sequence[str]) -> int:
    """Returns the exit status. JAX is left for the script to import, after it has made its settings."""
    main = types.ModuleType("__main__")
    main.__file__ = str(path.absolute())
    sys.modules["__main__"], sys.argv = main, [str(path), *arguments]
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(path.resolve().parent)]
    status = 0
    try:
        exec(compile(code, main.__file__, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        status = _status(request.code)
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if status == 0:
        _wait_for_work()
    return status


def _status(code: object) -> int:
    if code is None or isinstance(code, int):
        return int(code or 0)
    print(code, file=sys.stderr)
    return 1


def _wait_for_work() -> None:
    for thread in threading.enumerate():
        # A pool's idle threads end only when the interpreter does, and they are known by their target.
        pooled = getattr(getattr(thread, "_target", None), "__module__", "").startswith("concurrent.futures")
        pooled |= type(thread).__module__.startswith("concurrent.futures")
        if not (thread.daemon or pooled or thread in (threading.current_thread(), threading.main_thread())):
            thread.join()
    if jax := sys.modules.get("jax"):
        with suppress(RuntimeError):  # a failure that the script never looked at
            jax.block_until_ready(jax.live_arrays())
