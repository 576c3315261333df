"""A status line that is written over and over in one place."""

from __future__ import annotations

import shutil
import sys

_ERASE = "\r\033[K"


def show_status(text: str) -> None:
    """Standard error must be a terminal. The text is cut to fit, since a wrapped line cannot be erased."""
    print(_ERASE + text[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
