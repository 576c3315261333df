"""Finds the TPU and libtpu without loading it, since it then queries a cloud metadata server."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from jax_tenon import TenonError
from jax_tenon_tpu.chips import CHIPS

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0


def missing_hardware() -> str | None:
    known = {chip.pci_device for chip in CHIPS}
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError, ValueError):
            if _number(device / "vendor") == _GOOGLE and _number(device / "device") in known:
                return None
    return f"The PCI bus has no TPU {', '.join(chip.name for chip in CHIPS[:-1])} or {CHIPS[-1].name}."


def libtpu() -> Path:
    """With no TPU, only a library that the user names is loaded, to compile ahead of time."""
    if named := os.environ.get("TPU_LIBRARY_PATH"):
        return Path(named)
    if missing := missing_hardware():
        raise TenonError(f"{missing} To compile for one all the same, name libtpu.so in TPU_LIBRARY_PATH.")
    package = find_spec("libtpu")
    if package is None or package.origin is None:
        raise TenonError("libtpu is not installed: pip install 'jax[tpu]'")
    return Path(package.origin).with_name("libtpu.so")


def _number(path: Path) -> int:
    return int(path.read_text(), 16)
