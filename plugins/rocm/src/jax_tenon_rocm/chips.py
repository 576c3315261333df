"""A GPU, as the driver describes it."""

from __future__ import annotations

from dataclasses import dataclass

from jax_tenon import target_fields

WAVE = 64


@dataclass(frozen=True)
class Chip:
    name: str  # gfx942 or gfx950
    units: int
    shared_bytes: int  # of LDS, for one group

    @property
    def target(self) -> str:
        return f"chip={self.name};units={self.units};shared={self.shared_bytes}"


MI300X = Chip("gfx942", 304, 64 << 10)
MI355X = Chip("gfx950", 256, 160 << 10)


def parse_chip(target: str) -> Chip:
    fields = target_fields(target)
    return Chip(fields["chip"], int(fields["units"]), int(fields["shared"]))
