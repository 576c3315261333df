"""Remembers what searches have found, one small JSON file for each. docs/tuning.md gives the format."""

from __future__ import annotations

import hashlib
import json
import math
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_tenon.errors import TenonError

_FORMAT = 1
_DEFAULT_SECONDS = 30.0


def search_seconds() -> float | None:
    """How long one search may go on trying new candidates. None if tuning is off."""
    switch = os.environ.get("TENON_TUNING") or "on"
    if switch not in ("on", "off"):
        raise TenonError(f"TENON_TUNING must be 'on' or 'off', not {switch!r}.")
    if switch == "off":
        return None
    text = os.environ.get("TENON_TUNING_SECONDS")
    try:
        seconds = float(text or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise TenonError(f"TENON_TUNING_SECONDS must be a number of seconds from 0 up, not {text!r}.")
    return seconds


def records_folder() -> Path:
    """Not in the cache: users clear that freely, and measurements are dear."""
    if folder := os.environ.get("TENON_TUNING_DIR"):
        return Path(folder)
    data = os.environ.get("XDG_DATA_HOME", "")
    return Path(data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "tenon", "tuning")


@dataclass(frozen=True)
class Record:
    """The place of one search's winner. A change in any field makes it another place."""

    tuner: str  # its name, and the version of all that gives a choice its meaning
    problem: Mapping[str, Any]
    device: str  # the name too, since an emulator shares its target with the hardware
    target: str

    def read(self) -> dict[str, Any] | None:
        """The stored choice, if there is one, it is undamaged, and tuning is on."""
        if search_seconds() is None:
            return None
        try:
            stored = json.loads(self._path().read_bytes())
            choice = stored["choice"]
            if stored["key"] == self._key() and stored["format"] == _FORMAT and isinstance(choice, dict):
                return choice if stored["checksum"] == _digest(choice) else None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            pass
        return None

    def write(self, choice: Mapping[str, Any], seconds: float) -> None:
        """Replaces the file in one step, so that readers and other writers never see a part."""
        if search_seconds() is None:
            return
        content = {
            "format": _FORMAT,
            "key": self._key(),
            "choice": dict(choice),
            "checksum": _digest(dict(choice)),
            "seconds": seconds,
        }
        path = self._path()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as staging:
                draft = Path(staging, "draft")
                draft.write_text(json.dumps(content, indent=2) + "\n")
                draft.replace(path)
        except OSError as error:
            message = f"Cannot keep a tuning record in {path.parent}: {error.strerror}. Set TENON_TUNING_DIR."
            warnings.warn(message, stacklevel=1)

    def _key(self) -> Any:
        """As it is after a trip through JSON, where tuples become lists."""
        return json.loads(json.dumps(vars(self) | {"problem": dict(self.problem)}))

    def _path(self) -> Path:
        return records_folder() / f"{_digest([_FORMAT, self._key()])}.json"


def _digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()
