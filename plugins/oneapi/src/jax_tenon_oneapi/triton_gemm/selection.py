"""The third stage: checks and times candidates on the device, and keeps the fastest that is right."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from jax_tenon import TenonError
from jax_tenon.codegen import MatrixProduct
from jax_tenon.tuning import Bench
from jax_tenon_oneapi.triton_gemm.compilation import Compiled, Dropped

# A search with nothing to show may overrun its time, but only until it has dropped this many.
_MOST_FAILURES = 6


@dataclass
class Selection:
    winner: Compiled | None = None
    seconds: float = math.inf
    timed: int = 0
    dropped: list[Dropped] = field(default_factory=list)


def select_fastest(
    entrants: Iterable[Compiled | Dropped], product: MatrixProduct, bench: Bench, budget_seconds: float
) -> Selection:
    deadline = time.monotonic() + budget_seconds
    selection = Selection()
    for entrant in entrants:
        if isinstance(entrant, Dropped):
            selection.dropped.append(entrant)
        else:
            _measure(entrant, product, bench, selection)
        if time.monotonic() >= deadline and (selection.winner or len(selection.dropped) >= _MOST_FAILURES):
            break
    return selection


def _measure(entrant: Compiled, product: MatrixProduct, bench: Bench, selection: Selection) -> None:
    try:
        seconds = bench.check_and_time(entrant.kernel, product)
    except TenonError as error:
        selection.dropped.append(Dropped(entrant.candidate, f"it fails on the device: {error}"))
        return
    selection.timed += 1
    if seconds < selection.seconds:
        selection.winner, selection.seconds = entrant, seconds
