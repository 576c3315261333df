"""Holds a program's errors to its type's limit, or to a multiple of stock's errors if that is larger."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.conformance.fuzz.accuracy.error import Error, excess
from jax_tenon.tools.conformance.fuzz.accuracy.generator import Program, generate
from jax_tenon.tools.conformance.fuzz.trial import Failure, Finding, confirmed, load

IMPORTS = "from jax_tenon.tools.conformance.fuzz.accuracy.script import *\n\n"
_MAX_TIMES_STOCK = 4


class AccuracyMode:
    def __init__(self, max_terms: int) -> None:
        self._max_terms = max_terms
        self._excused: set[int] = set()
        self._out_of_range: set[int] = set()

    def settings(self, shift: int) -> dict[str, str]:
        settings = {"TENON_CPU_ISA": "avx2"} if shift % 3 == 1 and _has_avx2() else {}
        return settings | ({"JAX_NUM_CPU_DEVICES": "4"} if shift % 5 == 1 else {})

    def tally(self) -> str:
        return f"{len(self._excused)} allowed by stock's error, {len(self._out_of_range)} out of range"

    def examine(self, worker: Worker, stock: Worker, seed: int) -> Finding | None:
        program = generate(seed, self._max_terms)
        limits: list[float] = []  # with stock's allowance, once that is needed

        def judge() -> Failure | None:
            errors = worker.call(_measure, program.source, program.options)
            if isinstance(errors, Failure):
                return errors
            if errors is None:
                self._out_of_range.add(seed)
            elif excess(errors, program.limits):
                limits[:] = limits or _allowed(stock, program)
                if found := excess(errors, limits):
                    return Failure("wrong", found)
                self._excused.add(seed)
            return None

        failure, _ = confirmed(worker, judge)
        if failure is None:
            return None
        options = "".join(f", {name}={value}" for name, value in program.options.items())
        listed = ", ".join(f"{x:.3g}" for x in limits or program.limits)
        call = f"check(program, arguments, [{listed}]{options})\n"
        return Finding(
            IMPORTS + program.source + call, Failure(failure.kind, f"{program.title}: {failure.detail}")
        )


def _has_avx2() -> bool:
    return "avx2" in Path("/proc/cpuinfo").read_text().split()


def _allowed(stock: Worker, program: Program) -> list[float]:
    """Stock earns no allowance where it fails, or gives NaN or an infinity."""
    try:
        errors = stock.call(_measure, program.source, {}) if program.trusts_stock else None
    except WorkerError:
        errors = None
    if errors is None or isinstance(errors, Failure):
        return program.limits
    return [
        max(limit, _MAX_TIMES_STOCK * x.size) if math.isfinite(x.size) else limit
        for limit, x in zip(program.limits, errors)
    ]


def _measure(source: str, options: dict[str, Any]) -> list[Error] | Failure | None:
    """None if the program leaves the range of its type."""
    from jax_tenon.tools.conformance.fuzz.accuracy.oracle import OutOfRangeError
    from jax_tenon.tools.conformance.fuzz.accuracy.script import measure
    from jax_tenon.tools.conformance.fuzz.script import WrongAnswerError

    names = load(IMPORTS + source)
    try:
        return measure(names["program"], names["arguments"], **options)
    except WrongAnswerError as error:
        return Failure("wrong", str(error))
    except OutOfRangeError:
        return None
    finally:
        names.clear()  # its functions refer to it, so the arrays would wait for the garbage collector
