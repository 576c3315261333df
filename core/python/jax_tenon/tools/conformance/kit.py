"""Runs the cases on a platform, and gives each a verdict."""

from __future__ import annotations

import difflib
import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from jax_tenon.api.errors import TenonError
from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.conformance.case import Case
from jax_tenon.tools.conformance.cases import MAKERS, cases_of
from jax_tenon.tools.conformance.comparison import difference
from jax_tenon.tools.conformance.elements import ELEMENTS, Array
from jax_tenon.tools.conformance.execution import claiming_libraries, interpret, known_ops, run_on_device

_CASES_PER_PROGRAM = 24


class Verdict(Enum):
    """From best to worst, each with its mark in the table."""

    PASSED = "."
    UNCHECKED = "?"  # the oracle failed
    REFUSED = "R"
    WRONG = "W"
    CRASHED = "C"  # or hung


class Outcome(NamedTuple):
    case: Case
    verdict: Verdict
    detail: str = ""


def available_ops() -> list[str]:
    return sorted(known_ops().intersection(MAKERS))


def choose_cases(
    ops: Sequence[str] = (), types: Sequence[str] = (), share: float = 1, seed: int = 0
) -> list[Case]:
    """No ops, or no types, means all. A sample keeps at least one case of each operation.

    Types that leave out float64 leave out conversions to it too, since some chips have none.
    """
    if not 0 < share <= 1:
        raise TenonError(f"a sample is a share above 0 and up to 1, not {share}")
    available = available_ops()
    ops = [op.removeprefix("stablehlo.") for op in ops]
    _require_known("operation", ops, available)
    _require_known("type", types, ELEMENTS)
    chosen: list[Case] = []
    for op in dict.fromkeys(ops or available):
        cases = cases_of(op, dict.fromkeys(types or ELEMENTS), seed)
        if types and {"f64", "c128"}.isdisjoint(types):
            cases = [x for x in cases if all(t.element.name not in ("f64", "c128") for t in x.results)]
        kept = random.Random(f"{seed} {op}").sample(range(len(cases)), math.ceil(share * len(cases)))
        chosen += [cases[i] for i in sorted(kept)]
    if not chosen:
        raise TenonError("none of those operations has a case with one of those types")
    return chosen


def _require_known(what: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, cutoff=0)
            raise TenonError(f"the kit has no {what} {name!r}. The nearest are: {', '.join(nearest)}")


def run_cases(device: Worker, oracle: Worker, cases: Sequence[Case]) -> Iterator[Outcome]:
    """The interpreter has a process of its own, so that its crashes are not blamed on the platform."""
    for start in range(0, len(cases), _CASES_PER_PROGRAM):
        batch = cases[start : start + _CASES_PER_PROGRAM]
        interpreted = _each(oracle, interpret, [case for case in batch if case.expected is None])
        for case, actual in zip(batch, _each(device, run_on_device, batch), strict=True):
            outcome = _judge(case, actual, next(interpreted) if case.expected is None else case.expected)
            yield _naming_libraries(device, outcome)


def _naming_libraries(device: Worker, outcome: Outcome) -> Outcome:
    """A library's kernel is the first suspect."""
    if outcome.verdict is Verdict.WRONG:
        with suppress(WorkerError):
            if names := device.call(claiming_libraries, outcome.case):
                suspects = ", ".join(map(repr, names))
                return outcome._replace(
                    detail=f"It ran a kernel of the library {suspects}.\n{outcome.detail}"
                )
    return outcome


def _each(
    worker: Worker, run: Callable[[Sequence[Case]], list[list[Array]]], cases: Sequence[Case]
) -> Iterator[Sequence[Array] | WorkerError]:
    """Runs the cases as one program or, if that fails, one by one."""
    try:
        yield from worker.call(run, cases) if cases else ()
    except WorkerError as error:
        if len(cases) == 1:
            yield error
            return
        singly = [result for case in cases for result in _each(worker, run, [case])]
        if not any(isinstance(x, WorkerError) for x in singly):
            together = WorkerError(
                error.kind, f"only in one program with the next {len(cases) - 1} cases: {error}"
            )
            singly[0] = together
        yield from singly


def _judge(
    case: Case, actual: Sequence[Array] | WorkerError, expected: Sequence[Array] | WorkerError
) -> Outcome:
    if isinstance(actual, WorkerError):
        return Outcome(case, Verdict.REFUSED if actual.kind == "raised" else Verdict.CRASHED, str(actual))
    if isinstance(expected, WorkerError):
        return Outcome(case, Verdict.UNCHECKED, f"the interpreter {expected.kind}: {expected}")
    detail = difference(case, actual, expected)
    return Outcome(case, Verdict.PASSED) if detail is None else Outcome(case, Verdict.WRONG, detail)
