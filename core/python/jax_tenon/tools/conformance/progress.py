"""Shows how far a run has got."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from jax_tenon.support.terminal import show_status

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30.0


def with_progress(
    results: Iterable[T], labels: Sequence[str], unit: str, failed: Callable[[T], bool]
) -> Iterator[T]:
    """A terminal gets one line that names what is running. A log gets each tenth, and signs of life."""
    start = logged = time.monotonic()
    total, failures, on_terminal = len(labels), 0, sys.stderr.isatty()

    def status(done: int) -> str:
        return f"{done} of {total} {unit}, {failures} failed, {time.monotonic() - start:.0f} s"

    def show(done: int) -> None:
        show_status(f"{status(done)}: {labels[done]}" if done < total else "")

    if on_terminal:
        show(0)
    for done, result in enumerate(results, 1):
        failures += failed(result)
        if on_terminal:
            show(done)
        elif (
            10 * done // total > 10 * (done - 1) // total
            or time.monotonic() > logged + _SECONDS_BETWEEN_LINES
        ):
            print(status(done), file=sys.stderr, flush=True)
            logged = time.monotonic()
        yield result
