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
        """Runs a step that the winners depend on, and runs it again if the first Ctrl-C interrupts it."""
        try:
            return step()
        except KeyboardInterrupt:
            if self.has_come:
                raise
            self.has_come = True
            return step()
