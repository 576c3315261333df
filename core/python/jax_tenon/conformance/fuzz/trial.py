"""Runs one program in a worker, and says how it failed."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from jax_tenon.conformance.case import Case, listed, type_of
from jax_tenon.conformance.elements import widened
from jax_tenon.conformance.execution import interpret
from jax_tenon.conformance.fuzz.program import Program
from jax_tenon.conformance.numpy_lax import AmbiguousError
from jax_tenon.worker import Worker, WorkerError

IMPORTS = "from jax_tenon.conformance.fuzz.script import *\n\n"
_MOST_INTERPRETED_ELEMENTS = 150


class Failure(NamedTuple):
    kind: str  # wrong, raised, crashed or hung
    detail: str


def attempt(worker: Worker, program: Program) -> Failure | None:
    try:
        return worker.call(_check, program.source())
    except WorkerError as error:
        return Failure(error.kind, str(error))


def second_opinion(oracle: Worker, program: Program) -> bool | None:
    """Whether the reference interpreter agrees with NumPy. None if the program is beyond it."""
    if any(math.prod(type.shape) > _MOST_INTERPRETED_ELEMENTS for type in program.types.values()):
        return None
    try:
        return oracle.call(_oracles_agree, program.source())
    except WorkerError:
        return None


def _oracles_agree(source: str) -> bool | None:
    import jax

    from jax_tenon.conformance.fuzz.script import expected_results

    names = _load(source)
    program, arguments = names["program"], names["arguments"]
    text = jax.jit(program, keep_unused=True).lower(*arguments).as_text()
    # The interpreter writes the part of a scatter's window that is in bounds, and JAX drops it whole.
    if "chlo." in text or "custom_call" in text or "mode='drop'" in source:
        return None
    expected = expected_results(program, arguments)
    types = [type_of(x) for x in expected]
    signature = f"({listed(map(type_of, arguments))}) -> ({listed(types)})"
    operands = listed(f"%a{i}" for i in range(len(arguments)))
    call = f"%r:{len(types)} = func.call @program({operands}) : {signature}"
    functions = text[text.index("func.func") : text.rindex("}")].replace("public @main", "@program")
    case = Case(f"{call}\n\n{functions}", arguments, types)
    return all(np.array_equal(x, widened(y)) for x, y in zip(interpret([case])[0], expected, strict=True))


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
