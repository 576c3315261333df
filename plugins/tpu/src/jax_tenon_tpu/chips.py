"""The chips, by what one JAX device has. An Ironwood chip is two devices."""

from __future__ import annotations

import os
from dataclasses import dataclass

from jax_tenon import TenonError


@dataclass(frozen=True)
class Chip:
    name: str
    device_kind: str
    pci_device: int
    vmem_bytes: int
    hbm_bytes_per_second: float
    bf16_flops: float


IRONWOOD = Chip("7x", "TPU7x", 0x76, 64 << 20, 3.7e12, 1.155e15)
V6E = Chip("v6e", "TPU v6 lite", 0x6F, 128 << 20, 1.64e12, 9.2e14)
V5E = Chip("v5e", "TPU v5 lite", 0x63, 128 << 20, 8.2e11, 1.97e14)
CHIPS = (IRONWOOD, V6E, V5E)

_OTHER_KINDS = {"TPU7": IRONWOOD, "TPU v6e": V6E, "TPU v5e": V5E}


def chip_of(device_kind: str) -> Chip | None:
    return ({chip.device_kind: chip for chip in CHIPS} | _OTHER_KINDS).get(device_kind)


def standin_chip() -> Chip | None:
    """The chip that `tools/emulate tpu` poses as."""
    name, known = os.environ.get("STANDIN_TPU", ""), {chip.name: chip for chip in CHIPS}
    if name and name not in known:
        raise TenonError(f"STANDIN_TPU must be one of {', '.join(known)}, not {name!r}.")
    return known.get(name)
