"""Writes the compiler's intermediate forms to TENON_DUMP_DIR, if that is set."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

_numbers = itertools.count()


def dump(name: str, content: Callable[[], str | bytes]) -> None:
    """Writes `PID-NUMBER-name`, numbered in the order of writing. Calls `content` only if dumps are on."""
    folder = os.environ.get("TENON_DUMP_DIR")
    if not folder:
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        made = content()
        path = Path(folder, f"{os.getpid()}-{next(_numbers):04}-{name}")
        path.write_bytes(made.encode() if isinstance(made, str) else made)
    except OSError as error:
        warnings.warn(f"Cannot write to TENON_DUMP_DIR ({folder}): {error.strerror}", stacklevel=1)
