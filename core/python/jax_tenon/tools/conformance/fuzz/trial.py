"""Tries one program in a worker, and says how it failed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jax_tenon.support.worker import Worker, WorkerError


class Failure(NamedTuple):
    kind: str  # wrong, raised, crashed or hung
    detail: str


class Finding(NamedTuple):
    source: str  # of a script that repeats the failure
    failure: Failure


def failure_of(attempt: Callable[[], Failure | None]) -> Failure | None:
    try:
        return attempt()
    except WorkerError as error:
        return Failure(error.kind, str(error))


def confirmed(worker: Worker, attempt: Callable[[], Failure | None]) -> tuple[Failure | None, bool]:
    """The failure, if there is one that counts, and whether it came again in a fresh process."""
    if (first := failure_of(attempt)) is None:
        return None, False
    worker.stop()  # an earlier program may have damaged the process
    if (second := failure_of(attempt)) is not None:
        return second, True
    if first.kind in ("raised", "hung"):
        print(f"Not counted, as it passed in a fresh process: {first.kind}: {first.detail}", flush=True)
        return None, False
    # A race looks like this, so a wrong answer or a crash counts even if it does not come again.
    return Failure(first.kind, f"{first.detail}\nIt passed when tried again in a fresh process."), False


def load(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(source, names)
    return names
