"""Formats times, sizes, rates and counts."""

from __future__ import annotations

from collections.abc import Sequence


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.3g} {units[power]}" if value < 999.5 else f"{value:,.0f} {units[power]}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def metric(value: float, unit: str) -> str:
    return _scaled(value, 1000, [prefix + unit for prefix in ("", "k", "M", "G", "T", "P")])


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
