"""Searches one kernel after another, within one budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.records import Record
from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.autotune.interruption import Interruption
from jax_tenon.tools.autotune.progress import Progress
from jax_tenon.tools.autotune.report import KernelReport
from jax_tenon.tools.autotune.searching import SET_UP_SECONDS, Search
from jax_tenon.tools.autotune.subject import Subject

MIN_SHARE = 0.01  # of the time, for a kernel to be searched


@dataclass
class Searches:
    worker: Worker
    progress: Progress
    timeout: float | None = None  # for one candidate
    interruption: Interruption = field(default_factory=Interruption)

    def turns(self, queue: Sequence[KernelReport], deadline: float) -> Iterator[tuple[int, float]]:
        """Each kernel's place in the queue, and its share of the seconds that are then left."""
        for number, report in enumerate(queue):
            left = deadline - time.monotonic()
            if self.interruption.has_come or (left <= 0 and number):
                return
            self.progress.begin(f"Kernel {number + 1} of {len(queue)}, {report.label}")
            yield number, max(0, left) * report.share / sum(x.share for x in queue[number:])

    def search(
        self,
        subject: Subject,
        applied: Callable[[Candidate], Candidate],
        record: Record,
        report: KernelReport,
        seconds: float,
        first: Sequence[Candidate] = ({},),
    ) -> KernelReport:
        """The caller stores the winner. `applied`, in the child, drops its settings that have no effect."""
        try:
            had_winner = bool(record.read())
            search = Search(subject, self.worker, {}, record, self.timeout, self.progress)
            outcome = search.run(seconds, None, first, None)
            self.interruption.has_come |= outcome.interrupted
            failed = [trial for trial in outcome.trials if trial.failure]
            report = replace(report, trials=len(outcome.trials), failures=len(failed))
            if had_winner and record.read() is None:
                report = remarked(report, "its earlier winner fails, and is withdrawn")
            if outcome.best is None or outcome.seconds is None or outcome.seconds_before is None:
                return remarked(report, failed[0].detail) if failed else report
            report = replace(report, seconds_before=outcome.seconds_before)
            if outcome.seconds >= outcome.seconds_before:
                return report
            self.worker.patience = SET_UP_SECONDS
            winner = self.interruption.finish(lambda: self.worker.call(applied, outcome.best))
            return replace(report, winner=winner, speed_up=outcome.seconds_before / outcome.seconds)
        except WorkerError as error:
            return remarked(report, str(error))


def remarked(report: KernelReport, cause: str) -> KernelReport:
    return replace(report, remark=cause.strip().partition("\n")[0])
