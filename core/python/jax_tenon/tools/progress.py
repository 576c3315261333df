"""A tqdm progress bar on standard error: one line on a terminal, and whole lines in a log."""

from __future__ import annotations

import io
import shutil
import sys
from typing import NoReturn

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 10


class _LogLines(io.StringIO):
    """Turns each of tqdm's redraws, which start with a carriage return, into a line."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def progress_bar(layout: str, title: str, total: int | None = None, shown: bool = True) -> tqdm[NoReturn]:
    """`layout` is tqdm's `bar_format`. A terminal's line is erased at the end, and a log gets the total."""
    on_terminal = shown and sys.stderr.isatty()
    return tqdm(
        desc=title,
        total=total,
        bar_format=layout,
        disable=not shown,
        file=sys.stderr if on_terminal else _LogLines(),
        leave=total is not None and not on_terminal,
        mininterval=0 if on_terminal else _SECONDS_BETWEEN_LOG_LINES,
        miniters=1,
        # Both are given, since tqdm draws nothing on a terminal that reports no size.
        ncols=shutil.get_terminal_size().columns - 1 if on_terminal else None,
        nrows=shutil.get_terminal_size().lines,
    )
