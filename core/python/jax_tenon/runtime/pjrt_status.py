"""Turns Python's exceptions into PJRT's errors."""

from __future__ import annotations

import traceback

from jax_tenon.api.errors import InvalidProgramError, TenonError, UnsupportedError

INTERRUPTED = "Tenon was interrupted."


class UnknownTargetError(TenonError):
    """A custom call names a handler that nobody registered. PJRT reports NOT_FOUND."""


_CANCELLED, _INTERNAL = 1, 13
_CODES: dict[type[BaseException], int] = {
    InvalidProgramError: 3,
    UnknownTargetError: 5,
    MemoryError: 8,
    UnsupportedError: 12,
}


def describe_error(error: BaseException) -> tuple[int, bytes]:
    """The PJRT code and the message for an exception. Only an unexpected one shows its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return _CANCELLED, INTERRUPTED.encode()
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), _INTERNAL)
    message = str(error) if isinstance(error, TenonError) else format_traceback(error)
    return code, message.replace("\0", "\\0").encode(errors="backslashreplace")


def format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
