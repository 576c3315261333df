"""Runs one program in a worker, and says how it failed."""

from __future__ import annotations

from typing import Any, NamedTuple

from jax_tenon.conformance.fuzz.program import Program
from jax_tenon.conformance.numpy_lax import AmbiguousError
from jax_tenon.conformance.worker import Worker, WorkerError

IMPORTS = "from jax_tenon.conformance.fuzz.script import *\n\n"


class Failure(NamedTuple):
    kind: str  # wrong, raised, crashed or hung
    detail: str


def attempt(worker: Worker, program: Program) -> Failure | None:
    try:
        return worker.call(_check, program.source())
    except WorkerError as error:
        return Failure(error.kind, str(error))


def _load(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec(IMPORTS + source, names)
    return names


def _check(source: str) -> Failure | None:
    from jax_tenon.conformance.fuzz.script import WrongAnswerError, check

    names = _load(source)
    try:
        check(names["program"], names["arguments"], names["donated"])
    except WrongAnswerError as error:
        return Failure("wrong", str(error))
    except AmbiguousError:  # shrinking has changed the values
        pass
    return None
