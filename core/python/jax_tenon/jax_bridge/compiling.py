"""Makes Ctrl-C, and compiling in a forked child, end as a Python user expects."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jaxlib.version
from jax._src import compiler
from jaxlib import _jax

from jax_tenon.api.errors import TenonError
from jax_tenon.runtime.pjrt_status import INTERRUPTED

# Earlier versions compile on a pool of threads.
_FIRST_JAXLIB_WITHOUT_POOL = (0, 12)

_compiling_threads: list[int] = []
_this_thread = threading.local()


@functools.cache
def install() -> None:
    compiler.register_xla_runtime_error_handler(_as_interrupt)
    if jaxlib.version.__version_info__ < _FIRST_JAXLIB_WITHOUT_POOL:
        vars(compiler)["backend_compile_and_load"] = _PooledCompile(compiler.backend_compile_and_load)


def _as_interrupt(error: Exception) -> Any:
    """The compiler's KeyboardInterrupt crossed PJRT as an error, which `except Exception` would catch."""
    blamed = vars(_this_thread).pop("interrupted", False)
    return KeyboardInterrupt() if blamed or str(error).startswith(f"CANCELLED: {INTERRUPTED}") else None


def blame_next_error_on_interrupt() -> None:
    """Reports this thread's next error as Ctrl-C. A forwarded library fails with a message of its own."""
    _this_thread.interrupted = True


@contextmanager
def _listed_in(threads: list[int]) -> Iterator[None]:
    try:
        threads.append(threading.get_ident())
        yield
    finally:
        threads.remove(threading.get_ident())


def cancellable() -> AbstractContextManager[None]:
    """Marks the calling thread as one that runs the compiler."""
    return _listed_in(_compiling_threads)


class _PooledCompile:
    """Wraps jaxlib's compile on a thread pool: refuses a forked child, and passes Ctrl-C to the pool."""

    def __init__(self, compile_and_load: Callable[..., Any]) -> None:
        functools.update_wrapper(self, compile_and_load)
        self._compile_and_load = compile_and_load
        self._pool_owner: int | None = None
        self._waiting_threads: list[int] = []

    def __call__(self, backend: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(backend, _jax.CompileOnlyPyClient) and "tenon" in backend.platform_version:
            # It waits for the pool without releasing the GIL, which the compiler needs.
            raise TenonError("Compiling for a topology needs jax 0.12 or later.")
        self._pool_owner = self._pool_owner or os.getpid()
        if self._pool_owner != os.getpid() and "tenon" in backend.platform_version:
            raise TenonError(
                f"jaxlib {jaxlib.version.__version__} cannot compile in a child forked after its parent has "
                'compiled. Use multiprocessing\'s "spawn" method, or jax 0.12 or later.'
            )
        try:
            with _listed_in(self._waiting_threads):
                return self._compile_and_load(backend, *arguments, **options)
        except KeyboardInterrupt:
            self._cancel_abandoned()
            atexit.register(self._wait_for_abandoned)
            raise

    def _cancel_abandoned(self) -> None:
        # Nothing says which compile is whose, so they end only if nobody wants any of them.
        for thread in () if self._waiting_threads else tuple(_compiling_threads):
            interrupt = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), interrupt)

    def _wait_for_abandoned(self) -> None:
        """jaxlib joins the pool at exit, by when a thread that needs the GIL can no longer finish."""
        from jax_tenon import _core

        while _core.foreign_threads() and not self._waiting_threads:
            self._cancel_abandoned()
            time.sleep(0.05)
