"""The fuzzer's first mode: programs that round nothing, so that results must equal NumPy's."""

from __future__ import annotations

import math
import time

import numpy as np

from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.conformance.case import Case, listed, type_of
from jax_tenon.tools.conformance.elements import widened
from jax_tenon.tools.conformance.execution import interpret
from jax_tenon.tools.conformance.fuzz.generator import generate
from jax_tenon.tools.conformance.fuzz.program import Program
from jax_tenon.tools.conformance.fuzz.shrink import shrink
from jax_tenon.tools.conformance.fuzz.trial import Failure, Finding, confirmed, failure_of, load
from jax_tenon.tools.conformance.numpy_lax import AmbiguousError

IMPORTS = "from jax_tenon.tools.conformance.fuzz.script import *\n\n"
_MAX_INTERPRETED_ELEMENTS = 150
_SHRINKING_SECONDS = 90


class ExactMode:
    def __init__(self) -> None:
        self._interpreted = 0

    def settings(self, shift: int) -> dict[str, str]:
        return {}

    def tally(self) -> str:
        return f"{self._interpreted} also interpreted"

    def examine(self, worker: Worker, stock: Worker, seed: int) -> Finding | None:
        program = generate(seed)
        agreed = _second_opinion(stock, program)  # stock only lowers it, for the interpreter
        self._interpreted += agreed is not None
        if agreed is False:
            return _finding(program, Failure("unchecked", "the interpreter and NumPy disagree"))
        failure, repeats = confirmed(worker, lambda: _attempt(worker, program))
        if failure is None:
            return None
        if repeats and failure.kind != "hung":
            program, failure = _shrunk(worker, program, failure)
        return _finding(program, failure)


def _finding(program: Program, failure: Failure) -> Finding:
    return Finding(f"{IMPORTS}{program.source()}check(program, arguments, donated)\n", failure)


def _attempt(worker: Worker, program: Program) -> Failure | None:
    return worker.call(_check, program.source())


def _shrunk(worker: Worker, program: Program, failure: Failure) -> tuple[Program, Failure]:
    deadline, seen = time.monotonic() + _SHRINKING_SECONDS, [failure]

    def still_fails(candidate: Program) -> bool:
        found = failure_of(lambda: _attempt(worker, candidate)) if time.monotonic() < deadline else None
        if found is None or found.kind != failure.kind:
            return False
        seen.append(found)
        return True

    return shrink(program, still_fails), seen[-1]


def _second_opinion(oracle: Worker, program: Program) -> bool | None:
    """Whether the reference interpreter agrees with NumPy. None if the program is beyond it."""
    if any(math.prod(type.shape) > _MAX_INTERPRETED_ELEMENTS for type in program.types.values()):
        return None
    try:
        return oracle.call(_oracles_agree, program.source())
    except WorkerError:
        return None


def _oracles_agree(source: str) -> bool | None:
    import jax

    from jax_tenon.tools.conformance.fuzz.script import expected_results

    names = load(IMPORTS + source)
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


def _check(source: str) -> Failure | None:
    from jax_tenon.tools.conformance.fuzz.script import WrongAnswerError, check

    names = load(IMPORTS + source)
    try:
        check(names["program"], names["arguments"], names["donated"])
    except WrongAnswerError as error:
        return Failure("wrong", str(error))
    except AmbiguousError:  # shrinking has changed the values
        pass
    return None
