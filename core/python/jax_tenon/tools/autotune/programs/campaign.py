"""Shares a budget out among the hottest kernels of the programs that ran."""

from __future__ import annotations

import pickle
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate
from jax_tenon.choices.records import Record, check_writable
from jax_tenon.choices.winners import kernel_record
from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.autotune.programs.end_to_end import check_end_to_end
from jax_tenon.tools.autotune.programs.isolated_kernel import IsolatedKernel
from jax_tenon.tools.autotune.programs.searches import MIN_SHARE, Searches, remarked
from jax_tenon.tools.autotune.programs.survey import Job, survey
from jax_tenon.tools.autotune.programs.watching import Watched
from jax_tenon.tools.autotune.progress import Progress
from jax_tenon.tools.autotune.report import KernelReport, Report
from jax_tenon.tools.autotune.searching import SET_UP_SECONDS, check_budget

_MIN_SEARCH_SECONDS = 2.0
_END_TO_END_SHARE = 0.08  # of the budget
_END_TO_END_RUNS = 28
_MAX_END_TO_END_SHARE = 0.35  # a program whose runs would take more gets no end-to-end check
_MAX_BUDGET = 1e6  # it is shared out, so an endless one will not do
_WARM_STARTS = 3  # winners of other kernels that a search tries first


@dataclass(eq=False)
class _Program:
    job: Job
    watched: Watched
    compile_seconds: float

    def end_to_end_seconds(self, budget: float) -> float | None:
        runs = _END_TO_END_RUNS * self.watched.seconds / self.watched.runs
        return runs + 2 * self.compile_seconds if runs <= _MAX_END_TO_END_SHARE * budget else None


@dataclass(eq=False)
class _Kernel:
    name: str
    record: Record
    program: _Program  # the hottest that holds it
    report: KernelReport


def check_ready(budget: float) -> None:
    """Before the user's code runs, which may take long."""
    check_budget(budget)
    check_writable()


def tune_watched(watched: Sequence[Watched], budget: float, shows_progress: bool) -> Report:
    if not watched:
        raise TenonError("This ran nothing on a Tenon device, in its own process. See `tenon doctor`.")
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        progress = Progress(shows_progress)
        try:
            return _Campaign(Path(folder), worker, progress, min(budget, _MAX_BUDGET)).run(watched)
        finally:
            progress.end()


class _Campaign:
    def __init__(self, folder: Path, worker: Worker, progress: Progress, budget: float) -> None:
        self._folder, self._worker, self._progress = folder, worker, progress
        self._budget, self._deadline = budget, time.monotonic() + budget
        self._searches = Searches(worker, progress)

    def run(self, watched: Sequence[Watched]) -> Report:
        kernels = self._worthwhile(self._rank(watched))
        programs = list(dict.fromkeys(kernel.program for kernel in kernels))
        reserve, searched = self._reserve(programs), list[_Kernel]()
        # A child keeps one program compiled, so each program's kernels go together.
        queue = sorted(kernels, key=lambda kernel: programs.index(kernel.program))
        for number, seconds in self._searches.turns([x.report for x in queue], self._deadline - reserve):
            self._search(queue[number], seconds, searched)
            searched.append(queue[number])
        for program in reversed(programs):
            self._adopt([x for x in searched if x.program is program and x.report.winner is not None])
        return Report(tuple(x.report for x in kernels if x in searched), self._searches.interruption.has_come)

    def _rank(self, watched: Sequence[Watched]) -> list[_Kernel]:
        total = sum(x.seconds for x in watched)
        kernels: dict[tuple[str, str, str], _Kernel] = {}
        for number, ran in enumerate(sorted(watched, key=lambda x: -x.seconds)):
            if ran.seconds < MIN_SHARE * total or (kernels and self._seconds_left < self._budget / 2):
                break
            self._progress.begin(
                f"Looking at program {number + 1}, with {ran.seconds / total:.0%} of the time"
            )
            job, started = Job(self._folder / str(number)), time.monotonic()
            job.recipe_file.write_bytes(pickle.dumps(ran.recipe))
            self._worker.patience = SET_UP_SECONDS
            found = self._worker.call(survey, job)
            if found.step_count != len(ran.step_seconds):
                raise TenonError("Tenon or its tuning records changed while the script ran. Run this again.")
            program, (backend, target, _) = _Program(job, ran, time.monotonic() - started), ran.recipe
            for name, (label, steps) in found.kernels.items():
                record = kernel_record(f"tenon_{backend}", name, found.device, target)
                kernel = kernels.setdefault(
                    (backend, target, name), _Kernel(name, record, program, KernelReport(label, 0))
                )
                seconds = sum(ran.step_seconds[step] * share for step, share in steps.items())
                kernel.report = replace(kernel.report, share=kernel.report.share + seconds / total)
        return sorted(kernels.values(), key=lambda kernel: -kernel.report.share)

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _worthwhile(self, ranked: list[_Kernel]) -> list[_Kernel]:
        """As many as will each have time for a few trials."""
        chosen = [kernel for kernel in ranked if kernel.report.share >= MIN_SHARE]
        while len(chosen) > 1:
            seconds = self._seconds_left - self._reserve(list({kernel.program for kernel in chosen}))
            if seconds * chosen[-1].report.share >= _MIN_SEARCH_SECONDS * sum(x.report.share for x in chosen):
                break
            chosen.pop()
        return chosen

    def _reserve(self, programs: list[_Program]) -> float:
        needs = sum(program.end_to_end_seconds(self._budget) or 0 for program in programs)
        return min(max(needs, _END_TO_END_SHARE * self._budget), self._budget / 2)

    def _search(self, kernel: _Kernel, seconds: float, earlier: list[_Kernel]) -> None:
        subject = IsolatedKernel(kernel.program.job, kernel.name)
        winners = sorted((x.report for x in earlier), key=lambda report: -report.speed_up)
        first: list[Candidate] = [{}, *[x.winner for x in winners if x.winner][:_WARM_STARTS]]
        kernel.report = self._searches.search(
            subject, subject.applied, kernel.record, kernel.report, seconds, first
        )

    def _adopt(self, kernels: list[_Kernel]) -> None:
        if not kernels:
            return
        try:
            gains, remark = (
                self._searches.interruption.finish(lambda: self._check_end_to_end(kernels)),
                "not in place",
            )
        except WorkerError as error:
            gains, remark = {}, f"its program then fails: {error}"
        for kernel in kernels:
            report = kernel.report
            if kernel.name not in gains:
                kernel.report = remarked(
                    replace(report, winner=None, speed_up=1), f"faster in isolation, but {remark}"
                )
                continue
            kernel.report = replace(report, speed_up=gains[kernel.name])
            assert report.winner is not None and report.seconds_before is not None
            kernel.record.write(report.winner, report.seconds_before / report.speed_up)

    def _check_end_to_end(self, kernels: list[_Kernel]) -> dict[str, float]:
        """The speed-ups that hold in the program, or the isolated ones if it is too slow to run or hangs."""
        program, isolated = kernels[0].program, {x.name: x.report.speed_up for x in kernels}
        if (needed := program.end_to_end_seconds(self._budget)) is None:
            return isolated
        self._progress.begin("Timing the winners inside their program")
        seconds = _END_TO_END_SHARE * self._budget * sum(x.report.share for x in kernels)
        self._worker.patience = 30 + 10 * (needed + seconds)
        try:
            winners = {x.name: x.report.winner for x in kernels}
            times = self._worker.call(
                check_end_to_end, program.job, winners, 0 if self._searches.interruption.has_come else seconds
            )
        except WorkerError as error:
            if error.kind == "hung":  # on synthetic inputs, a loop may never end
                return isolated
            raise
        return {name: before / after if after else isolated[name] for name, (before, after) in times.items()}
