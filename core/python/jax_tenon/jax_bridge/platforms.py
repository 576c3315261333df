"""The platforms that report a name of Tenon's own, for which JAX itself provides nothing."""

from __future__ import annotations

from typing import Any

OWN_NAMES: set[str] = set()


class Disguised:
    """An object with some attributes replaced, to pass one of JAX's checks of a platform's name."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        self._original = original
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
