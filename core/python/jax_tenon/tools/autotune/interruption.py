"""The first Ctrl-C ends tuning and keeps what it has found. Only a second raises."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Interruption:
    has_come: bool = False

    def finish(self, step: Callable[[], T]) -> T:
        """For a step on which winners depend: the first Ctrl-C starts it again."""
        try:
            return step()
        except KeyboardInterrupt:
            if self.has_come:
                raise
            self.has_come = True
            return step()
