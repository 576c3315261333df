"""Loads the tuner's winners for this machine's devices: once a process, so that cache keys match them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from jax_tenon.api.backend import BaseBackend
from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.records import digest, is_on, read_stored, record_files
from jax_tenon.choices.winners import LOADED, Winners
from jax_tenon.runtime.devices import visible_devices


def winners_for(backend: BaseBackend, target: str) -> Mapping[str, Candidate]:
    return _load(backend).get(target, {})


def tuned_version(backend: BaseBackend, compiler_version: str) -> str:
    """A hash of the compiler's version and the winners. With no winners it is the compiler's version."""
    if not (winners := _load(backend)):
        return compiler_version
    return hashlib.blake2b((compiler_version + digest(winners)).encode(), digest_size=32).hexdigest()


def ignore_winners(backend: BaseBackend) -> None:
    LOADED[backend] = {}


def read_again() -> bool:
    """Returns whether any winner has changed."""
    before = dict(LOADED)
    LOADED.update({backend: _from_disk(backend) for backend in before})
    return before != LOADED


def _load(backend: BaseBackend) -> Winners:
    if backend not in LOADED:
        LOADED[backend] = _from_disk(backend) if is_on() else {}
    return LOADED[backend]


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
    """Records are matched by name, since an emulator has the same target as the hardware."""
    try:
        return {device.kind for device in visible_devices(backend)}
    except (RuntimeError, TenonError):  # compiling for a device that is not here
        return set()
