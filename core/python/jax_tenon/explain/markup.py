"""Builds HTML as a tree, so that no string can become markup, and words quantities."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

Child: TypeAlias = "Element | str | Iterable[Child] | None"


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """`name` is a tag and its classes, as in "td.number". An attribute's underscores become hyphens."""
    kind, *classes = name.split(".")
    element = Element(kind, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), value if isinstance(value, str) else f"{round(value, 2):g}")
    _append(element, children)
    return element


def _append(parent: Element, child: Child) -> None:
    if isinstance(child, Element):
        parent.append(child)
    elif isinstance(child, str):
        if len(parent):
            parent[-1].tail = (parent[-1].tail or "") + child
        else:
            parent.text = (parent.text or "") + child
    elif child is not None:
        for inner in child:
            _append(parent, inner)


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
