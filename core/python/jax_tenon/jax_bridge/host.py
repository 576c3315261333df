"""What the C++ core calls in Python."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
import numpy as np

from jax_tenon.backend import Backend
from jax_tenon.errors import InvalidProgramError, TenonError, UnsupportedError
from jax_tenon.jax_bridge.ffi import UnknownTargetError, find_handler

__all__ = ["BACKENDS", "compile_program", "describe_error", "find_handler", "run_callback"]

BACKENDS: dict[str, Backend] = {}

_INTERNAL = 13
_PJRT_CODES: dict[type[BaseException], int] = {
    KeyboardInterrupt: 1,
    InvalidProgramError: 3,
    UnknownTargetError: 5,
    MemoryError: 8,
    UnsupportedError: 12,
}

# An element type's name, a shape, and the memory, which is valid only during the call.
_Buffer: TypeAlias = tuple[str, list[int], memoryview]


class _CallbackError(TenonError):
    pass


def compile_program(backend: str, code: bytes, target: str) -> bytes:
    # Imported late, so that a run from the cache loads neither the compiler nor LLVM.
    from jax_tenon import compiler

    return compiler.compile_program(BACKENDS[backend], code, target)


def run_callback(
    callback: Callable[..., Sequence[Any]], operands: Sequence[_Buffer], results: Sequence[_Buffer]
) -> None:
    try:
        # Copies, because a callback may keep its arguments and the arena will be reused.
        values = callback(
            *(
                None if element == "token" else np.ndarray(shape, element, bytes(memory))
                for element, shape, memory in operands
            )
        )
        for (element, shape, memory), value in zip(results, values, strict=True):
            if element != "token":
                np.ndarray(shape, element, memory)[...] = value
    except Exception as error:
        raise _CallbackError(f"CpuCallback error calling callback: {_traceback(error)}") from None


def describe_error(error: BaseException) -> tuple[int, bytes]:
    """The PJRT code and the message for an exception. Only an unexpected one shows its traceback."""
    code = next((code for kind, code in _PJRT_CODES.items() if isinstance(error, kind)), _INTERNAL)
    message = str(error) if isinstance(error, TenonError) else _traceback(error)
    return code, message.replace("\0", "\\0").encode(errors="backslashreplace")


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
