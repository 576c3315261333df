"""The records that compiles use. A process reads them once, so that they agree with its cache keys."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from typing import TypeAlias

from jax_tenon.backend import Backend
from jax_tenon.choices import Candidate
from jax_tenon.forwarding import ForwardingBackend
from jax_tenon.tuning.records import Record, digest, is_on, read_stored, record_files

Winners: TypeAlias = dict[str, dict[str, Candidate]]  # by target, and then by the kernel's name

_read: dict[Backend, Winners] = {}


def kernel_record(platform: str, kernel: str, device: str, target: str) -> Record:
    return Record(platform, {"kernel": kernel}, device, target)


def winners_for(backend: Backend, target: str) -> Mapping[str, Candidate]:
    return _winners(backend).get(target, {})


def tuned_version(backend: Backend, compiler_version: str) -> str:
    """With no winners it is the compiler's own version."""
    if not (winners := _winners(backend)):
        return compiler_version
    return hashlib.blake2b((compiler_version + digest(winners)).encode(), digest_size=32).hexdigest()


def ignore_winners(backend: Backend) -> None:
    _read[backend] = {}


def read_again() -> bool:
    """Returns whether any winner has changed."""
    before = dict(_read)
    _read.update({backend: _from_disk(backend) for backend in before})
    return before != _read


def _winners(backend: Backend) -> Winners:
    if backend not in _read:
        _read[backend] = _from_disk(backend) if is_on() else {}
    return _read[backend]


def _from_disk(backend: Backend) -> Winners:
    stored = [x for x in map(read_stored, record_files(backend.platform)) if x and x.choice]
    # A forwarding backend's target is its device's name, and so needs no look at the devices.
    here = _device_names(backend) if stored and not isinstance(backend, ForwardingBackend) else None
    winners: Winners = {}
    for x in stored:
        is_here = x.record.device in (here if here is not None else [x.record.target])
        if is_here and x.choice and isinstance(kernel := x.record.problem.get("kernel"), str):
            winners.setdefault(x.record.target, {})[kernel] = x.choice
    return winners


def _device_names(backend: Backend) -> set[str]:
    """A stand-in has the hardware's target, but never its name."""
    from jax_tenon import _core

    try:
        return {name for name, _, _ in _core.describe_devices(os.fsencode(backend.driver_library()), 0)}
    except RuntimeError:  # compiling for a device that is not here
        return set()
