"""Shares a budget out among a forwarding backend's kernels. Its programs' steps cannot be timed."""

from __future__ import annotations

import functools
import pickle
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate, Choices, Chooser, choosing
from jax_tenon.choices.trial import Space
from jax_tenon.choices.winners import kernel_record
from jax_tenon.runtime.forwarded_kernels import Forwarded, Kernel
from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.autotune import measurement
from jax_tenon.tools.autotune.paired_timing import SCREENING, time_pair
from jax_tenon.tools.autotune.programs.searches import MIN_SHARE, Searches, remarked
from jax_tenon.tools.autotune.progress import Progress
from jax_tenon.tools.autotune.report import KernelReport, Report
from jax_tenon.tools.autotune.searching import SET_UP_SECONDS
from jax_tenon.tools.autotune.subject import Contender, Subject

# The first candidate is no measure of the rest: it was compiled beforehand, for the expected results.
_TIMEOUT_SECONDS = 300.0


class _Report(Report):
    _whole = "these kernels together"


class _Chosen(Contender):
    def __init__(self, built: Contender, made: Choices) -> None:
        self._built, self.made, self.code = built, made, built.code

    def results(self) -> Sequence[NDArray[Any]]:
        return self._built.results()

    def time(self, runs: int) -> float:
        return self._built.time(runs)

    def choices(self) -> tuple[Space, Candidate]:
        return self.made.space, self.made.defaults

    def close(self) -> None:
        self._built.close()


@dataclass
class _Choosing(Subject):
    """The backend's subject, whose calls of `choose` get the candidate's settings."""

    kernel: Kernel

    @functools.cached_property
    def _subject(self) -> Subject:
        subject: Subject = pickle.loads(self.kernel.subject)
        return subject

    def build(self, candidate: Candidate) -> _Chosen:
        with choosing(Chooser(self.kernel.name, choices := Choices(candidate))):
            return _Chosen(self._subject.build(candidate), choices)

    def expected(self) -> Sequence[NDArray[Any]]:
        return self._subject.expected()

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        return self._subject.fault(actual, expected)

    def close(self) -> None:
        self._subject.close()

    def untuned_seconds(self) -> float:
        with closing(self), closing(self.build({})) as built:
            return time_pair(built.time, built.time, SCREENING).incumbent_seconds

    def applied(self, candidate: Candidate) -> Candidate:
        measurement.end()  # the device may have no room for the operands twice
        with closing(self), closing(self.build(candidate)) as built:
            return built.made.applied


def tune_forwarded(forwarded: Forwarded, budget: float, shows_progress: bool) -> Report:
    """Only the child opens the device. The budget starts once every kernel has been timed."""
    if not forwarded.places:
        raise TenonError("No program got a kernel that can be tuned. `tenon explain` says why.")
    if forwarded.processes > 1:
        raise TenonError(
            f"The script ran as {forwarded.processes} processes, and a search cannot open their devices "
            "alone. Tune the same shapes on one host, and then use `tenon tune --export` and `--import`."
        )
    with Worker() as worker:
        searches = Searches(worker, Progress(shows_progress), _TIMEOUT_SECONDS)
        try:
            ranked, failed = _rank(forwarded, searches)
            turns = searches.turns([report for _, report in ranked], time.monotonic() + budget)
            reports = [_search(*ranked[number], seconds, searches) for number, seconds in turns]
        finally:
            searches.progress.end()
    return _Report((*reports, *failed), searches.interruption.has_come)


def _rank(
    forwarded: Forwarded, searches: Searches
) -> tuple[list[tuple[Kernel, KernelReport]], list[KernelReport]]:
    """Ranks kernels by isolated time times call sites. Also gives those that could not be timed."""
    seconds: dict[Kernel, float] = {}
    failed = []
    for number, (kernel, count) in enumerate(forwarded.places.items()):
        searches.progress.begin(f"Timing kernel {number + 1} of {len(forwarded.places)}, {kernel.label}")
        searches.worker.patience = SET_UP_SECONDS
        try:
            seconds[kernel] = count * searches.worker.call(_Choosing(kernel).untuned_seconds)
        except WorkerError as error:
            failed.append(remarked(KernelReport(kernel.label, 0), str(error)))
    hottest, total = sorted(seconds, key=lambda kernel: -seconds[kernel]), sum(seconds.values())
    ranked = [(kernel, KernelReport(kernel.label, seconds[kernel] / total)) for kernel in hottest]
    return ranked[:1] + [pair for pair in ranked[1:] if pair[1].share >= MIN_SHARE], failed


def _search(kernel: Kernel, report: KernelReport, seconds: float, searches: Searches) -> KernelReport:
    subject = _Choosing(kernel)
    record = kernel_record(kernel.platform, kernel.name, kernel.device, kernel.device)
    report = searches.search(subject, subject.applied, record, report, seconds)
    if report.winner is not None and report.seconds_before is not None:
        record.write(report.winner, report.seconds_before / report.speed_up)
    return report
