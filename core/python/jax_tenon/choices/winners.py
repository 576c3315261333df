"""The records that compiles use. A process reads them once, so that they agree with its cache keys."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import TypeAlias

from jax_tenon.api.backend import BaseBackend
from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.records import Record, digest, is_on, read_stored, record_files

Winners: TypeAlias = dict[str, dict[str, Candidate]]  # by target, and then by the kernel's name

_read: dict[BaseBackend, Winners] = {}


def kernel_record(platform: str, kernel: str, device: str, target: str) -> Record:
    return Record(platform, {"kernel": kernel}, device, target)


def winners_for(backend: BaseBackend, target: str) -> Mapping[str, Candidate]:
    return _winners(backend).get(target, {})


def tuned_version(backend: BaseBackend, compiler_version: str) -> str:
    """With no winners it is the compiler's own version."""
    if not (winners := _winners(backend)):
        return compiler_version
    return hashlib.blake2b((compiler_version + digest(winners)).encode(), digest_size=32).hexdigest()


def ignore_winners(backend: BaseBackend) -> None:
    _read[backend] = {}


def read_again() -> bool:
    """Returns whether any winner has changed."""
    before = dict(_read)
    _read.update({backend: _from_disk(backend) for backend in before})
    return before != _read


def _winners(backend: BaseBackend) -> Winners:
    if backend not in _read:
        _read[backend] = _from_disk(backend) if is_on() else {}
    return _read[backend]


def _from_disk(backend: BaseBackend) -> Winners:
    stored = [x for x in map(read_stored, record_files(backend.platform)) if x and x.choice]
    here = _device_names(backend) if stored else set()
    winners: Winners = {}
    for x in stored:
        # A forwarded kernel's target is its device's name, and so needs no look at the devices.
        is_here = x.record.device in here or x.record.device == x.record.target
        if is_here and x.choice and isinstance(kernel := x.record.problem.get("kernel"), str):
            winners.setdefault(x.record.target, {})[kernel] = x.choice
    return winners


def _device_names(backend: BaseBackend) -> set[str]:
    """A stand-in has the hardware's target, but never its name."""
    try:
        return {device.kind for device in backend._tenon_devices()}
    except (RuntimeError, TenonError):  # compiling for a device that is not here
        return set()
