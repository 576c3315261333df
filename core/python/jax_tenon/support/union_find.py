"""Groups things that are linked, directly or through others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def linked_groups(links: Iterable[tuple[T, T]]) -> dict[T, list[T]]:
    """Each thing's group. The members of a group share one list, so its first can stand for it."""
    groups: dict[T, list[T]] = {}
    for link in links:
        small, large = sorted((groups.setdefault(x, [x]) for x in link), key=len)
        if small is not large:
            large += small
            groups.update(dict.fromkeys(small, large))
    return groups
