"""Shows how far a run has got."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from jax_tenon.tools.progress import progress_bar

T = TypeVar("T")


def with_progress(
    results: Iterable[T], labels: Sequence[str], unit: str, failed: Callable[[T], bool]
) -> Iterator[T]:
    """Yields `results`, and shows the count, the failures and the label of the one that is running."""
    running, failures = iter(labels), 0
    layout = "{n} of {total} " + unit + "{postfix} [{elapsed}<{remaining}] {desc}"
    with progress_bar(layout, next(running, ""), len(labels)) as bar:
        for result in results:
            failures += failed(result)
            bar.set_description_str(next(running, ""), refresh=False)
            bar.set_postfix_str(f"{failures} failed", refresh=False)
            bar.update()
            yield result
