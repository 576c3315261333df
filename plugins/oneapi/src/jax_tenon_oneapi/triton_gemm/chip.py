"""The device's own limits. Those in target.py are the narrower ones that suit Tenon's schedules."""

from __future__ import annotations

from dataclasses import dataclass

from jax_tenon import target_fields


@dataclass(frozen=True)
class Chip:
    units: int
    threads: int  # in a group
    subgroup: int
    shared_bytes: int
    dpas: bool


def parse_chip(target: str) -> Chip:
    fields = target_fields(target)
    units, threads, subgroup, shared = (
        int(fields[key]) for key in ("units", "threads", "subgroup", "shared")
    )
    return Chip(units, threads, subgroup, shared, dpas=fields["dpas"] == "1")
