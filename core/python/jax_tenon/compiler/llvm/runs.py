"""Verifies, on the loops as they are emitted, that no accumulator sums more than MAX_RUN terms."""

from __future__ import annotations

import math

from jax_tenon.compiler.graph.rounding import MAX_RUN


class LongRunError(AssertionError):
    """A fault of the compiler: the code would give an inaccurate result."""


class Run:
    """Counts the terms that one accumulator can take, from the point where it starts."""

    def __init__(self, trips: list[float], limit: int = MAX_RUN) -> None:
        """`trips` is the function's live list of the maximum trip count of each open loop."""
        self._trips, self._outside = trips, len(trips)
        self._limit, self._terms = limit, 0.0

    def add(self, terms: int = 1) -> None:
        if terms:
            self._terms += terms * math.prod(self._trips[self._outside :])
        if self._terms > self._limit:
            raise LongRunError(f"an accumulator would take {self._terms:.0f} terms, past {self._limit}")
