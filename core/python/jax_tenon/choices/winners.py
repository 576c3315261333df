"""The tuned choices that compiles apply. `runtime/winners.py` loads them from the records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from jax_tenon.api.backend import BaseBackend
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.records import Record

Winners: TypeAlias = dict[str, dict[str, Candidate]]  # by target, and then by the kernel's name

LOADED: dict[BaseBackend, Winners] = {}


def kernel_record(platform: str, kernel: str, device: str, target: str) -> Record:
    return Record(platform, {"kernel": kernel}, device, target)


def winners_in_use(backend: BaseBackend, target: str) -> Mapping[str, Candidate]:
    """The winners that the backend's cache keys were made from. It never reads the records itself."""
    return LOADED.get(backend, {}).get(target, {})
