"""One run of the kit: the driver's checks, and then the operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jax_tenon.runtime.devices import DeviceReport
from jax_tenon.runtime.installed import NoDriverError
from jax_tenon.support.worker import Worker
from jax_tenon.tools.conformance import report
from jax_tenon.tools.conformance.case import Case
from jax_tenon.tools.conformance.driver_checks.runner import NAMES, DriverChecker, Result, Standing
from jax_tenon.tools.conformance.kit import Outcome, Verdict, choose_cases, run_cases
from jax_tenon.tools.conformance.progress import with_progress
from jax_tenon.tools.conformance.worker import ONE_BLAS_THREAD, device_kind, worker_on

# Without these, operations would fail for no fault of their own.
_NEEDED_BY_OPERATIONS = ("launch.arguments", "modules.independence", "modules.empty", "memory.alignment")


@dataclass(frozen=True)
class Selection:
    only: str | None = None  # "driver" or "operations"
    ops: Sequence[str] = ()
    types: Sequence[str] = ()
    share: float = 1
    seed: int = 0

    @property
    def has_driver(self) -> bool:
        return not (self.only == "operations" or self.ops or self.types)

    @property
    def is_whole(self) -> bool:
        return self.has_driver and self.only is None and self.share == 1


@dataclass
class Session:
    """It prints its results as they come."""

    subject: str | Path  # a platform, or a driver library
    selection: Selection
    device: DeviceReport | None = None
    results: list[Result] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was asked for and not run

    @property
    def name(self) -> str:
        return self.subject.name if isinstance(self.subject, Path) else self.subject

    @property
    def passed(self) -> bool:
        return not any(x.failed for x in self.results) and not any(map(_failed, self.outcomes))

    def run(self) -> None:
        chosen = self.selection
        cases = (
            []
            if chosen.only == "driver"
            else choose_cases(chosen.ops, chosen.types, chosen.share, chosen.seed)
        )
        if chosen.has_driver:
            try:
                self._check_driver()
            except NoDriverError as reason:
                if not cases:
                    raise
                self._note(str(reason))
        unsound = (Standing.FAILED, Standing.BLOCKED)
        if cases and any(x.name in _NEEDED_BY_OPERATIONS and x.standing in unsound for x in self.results):
            self._note(
                "The operations were not run, since they rely on the driver. `--only operations` runs them."
            )
        elif cases:
            self._check_operations(cases)

    def _note(self, text: str) -> None:
        self.notes.append(text)
        print(text, flush=True)

    def _check_driver(self) -> None:
        with DriverChecker(self.subject) as checker:
            self.device = checker.describe_device()
            print(
                f"Checking the driver of {self.name}" + (f" ({self.device.kind})" if self.device else ""),
                flush=True,
            )
            self.results = list(
                with_progress(map(checker.result, NAMES), NAMES, "driver checks", lambda x: x.failed)
            )
        print(*report.driver_lines(self.results), sep="\n", flush=True)

    def _check_operations(self, cases: Sequence[Case]) -> None:
        with worker_on(self.name) as worker, Worker(ONE_BLAS_THREAD) as oracle:
            kind = device_kind(worker, self.name)
            self.device = self.device or DeviceReport(kind, "", 0)
            print(
                f"Checking the operations of {self.name} ({kind}), with seed {self.selection.seed}",
                flush=True,
            )
            labels = [case.op for case in cases]
            self.outcomes = outcomes = list(
                with_progress(run_cases(worker, oracle, cases), labels, "cases", _failed)
            )
        print(*report.table(outcomes), "", *report.failures(outcomes), sep="\n")
        if any(x.failed for x in self.results):  # which has scrolled away
            print(report.driver_summary(self.results))
        print(report.summary(outcomes))


def _failed(outcome: Outcome) -> bool:
    return outcome.verdict is not Verdict.PASSED
