"""Names where a kernel runs, so that an interpreter's or emulator's times never count for a device."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.backend import backends

from jax_tenon.api.errors import TenonError
from jax_tenon.runtime.registry import BACKENDS

_EMULATOR_MARK = "stand-in"  # in an emulated device's name, which is part of a stored record's key


class Place(NamedTuple):
    platform: str  # the name under which JAX knows the backend
    ordinal: int
    device: str
    interpreter: str | None = None

    @property
    def name(self) -> str:
        return self.device if self.interpreter is None else f"{self.interpreter} on {self.device}"

    @property
    def is_hardware(self) -> bool:
        return self.interpreter is None and _EMULATOR_MARK not in self.device

    def open(self) -> Any:
        """JAX's device, in a process other than the one that named it."""
        try:
            device = jax.local_devices(backend=self.platform)[self.ordinal]
        except (RuntimeError, IndexError) as error:
            raise TenonError(
                f"The child process that runs candidates cannot open {self.device}: {error}\n"
                "A TPU serves one process, so there call tune_kernel with NumPy arrays before JAX starts."
            ) from None
        if (found := place_of(device).device) != self.device:
            raise TenonError(f"The child process that runs candidates finds {found}, not {self.device}.")
        return device


def place_of(device: Any = None) -> Place:
    """Where `device` is, or JAX's default device if none is given."""
    device = device or jax.config.values["jax_default_device"]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    # A backend that replaces a stock one has that one's name too.
    names = [name for name, client in backends().items() if client is device.client]
    known_as = max(names or [device.platform], key=len)
    name = _processor() if device.device_kind == "cpu" else device.device_kind
    own = next((x for x in BACKENDS.values() if x.platform == known_as), None)
    is_simulated = own is not None and (own.simulated or os.environ.get("STANDIN_BACKEND") == own.name)
    if is_simulated and _EMULATOR_MARK not in name:
        name = f"the {_EMULATOR_MARK} for {known_as} ({name})"
    return Place(known_as, device.client.local_devices().index(device), name)


def _processor() -> str:
    """The CPU's model and core count, since JAX calls every CPU "cpu"."""
    model = None
    with contextlib.suppress(OSError):
        model = re.search(r"^(?:model name|CPU part)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} core{'s' * (cores != 1)}"
