"""The search loop: propose, compile, check, time, and keep what beats the noise."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax_tenon.api.errors import TenonError
from jax_tenon.choices.options import Candidate, Setting
from jax_tenon.choices.records import Record
from jax_tenon.choices.trial import Proposer, Space, Trial, key_of, shortened
from jax_tenon.support.worker import Worker, WorkerError
from jax_tenon.tools.autotune import measurement
from jax_tenon.tools.autotune.evolution import Evolution
from jax_tenon.tools.autotune.interruption import Interruption
from jax_tenon.tools.autotune.paired_timing import CONFIRMATION, FINAL, Sampling
from jax_tenon.tools.autotune.subject import Subject

# A small gain replaces the incumbent. The last incumbent must then beat the start by more, in new timings.
_STEP_MARGIN, _STEP_P_VALUE = 0.01, 0.06
_FINAL_MARGIN, _FINAL_P_VALUE = 0.02, 0.01
SET_UP_SECONDS = 600.0
_MIN_TIMEOUT_SECONDS = 10.0
_TIMEOUT_FACTOR = 30  # times what the first good candidate took to compile, check and time
_RECALLED = 2
_MAX_REPEATS = 50
_MAX_FAILURES_OVERTIME = 6  # a search with nothing to show may overrun its time by these
_MAX_DETAIL = 4000


@dataclass(frozen=True)
class Outcome:
    best: Candidate | None  # None if nothing worked; the start, unless something beat it
    seconds: float | None  # of one run of the best
    seconds_before: float | None  # of the start, or of the first candidate that worked
    trials: tuple[Trial, ...]  # of this search
    interrupted: bool = False


def search(
    subject: Subject,
    space: Space,
    *,
    budget: float,
    trials: int | None = None,
    first: Iterable[Candidate] = ({},),
    proposer: Proposer | None = None,
    record: Record | None = None,
    timeout: float | None = None,
    progress: Callable[[Trial], None] | None = None,
) -> Outcome:
    """Tries the record's winner, then those in `first`, then the proposer's, for `budget` seconds.

    `trials` also bounds their number, and `timeout` the seconds for each. The record gets every trial at
    once, and the winner at the end. Ctrl-C ends the search early, and a second one raises.
    """
    with Worker() as worker:
        outcome = Search(subject, worker, space, record, timeout, progress).run(
            budget, trials, first, proposer
        )
    if record is not None and outcome.best is not None and outcome.seconds is not None:
        record.write(outcome.best, outcome.seconds)
    return outcome


def check_budget(budget: float) -> None:
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise TenonError(f"The budget must be a number of seconds from 0 up, not {budget!r}.")


class Search:
    def __init__(
        self,
        subject: Subject,
        worker: Worker,
        space: Space,
        record: Record | None,
        timeout: float | None = None,
        progress: Callable[[Trial], None] | None = None,
    ) -> None:
        self._subject, self._worker, self._record = subject, worker, record
        self._timeout, self._progress = timeout, progress
        self._space: dict[str, Sequence[Setting]] = dict(space)
        self._history = record.trials() if record is not None else []
        self._earlier = {key_of(trial.candidate): trial for trial in self._history}
        self._tried: dict[str, Trial] = {}
        self._start: Trial | None = None
        self._incumbent: Trial | None = None
        self._measured = 0.0  # the start's seconds, in this search
        self._has_begun = False

    def run(
        self, budget: float, limit: int | None, first: Iterable[Candidate], proposer: Proposer | None
    ) -> Outcome:
        check_budget(budget)
        deadline, interruption = time.monotonic() + budget, Interruption()
        try:
            for candidate in itertools.islice(self._candidates(first, proposer), limit):
                self._try(candidate)
                has_tried_enough = self._incumbent is not None or len(self._tried) >= _MAX_FAILURES_OVERTIME
                if has_tried_enough and time.monotonic() >= deadline:
                    break
        except KeyboardInterrupt:
            interruption.has_come = True
        outcome = interruption.finish(self._conclude)
        return replace(outcome, interrupted=interruption.has_come)

    def _candidates(self, first: Iterable[Candidate], proposer: Proposer | None) -> Iterator[Candidate]:
        stored = self._record.read() if self._record is not None else None
        timed = sorted((x for x in self._earlier.values() if x.seconds), key=lambda x: x.seconds or 0)
        # An earlier search may have ended before it could prove its best.
        recalled = (trial.candidate for trial in timed[:_RECALLED])
        for candidate in itertools.chain([] if stored is None else [stored], first, recalled):
            earlier = self._earlier.get(key := key_of(candidate))
            # The defaults are what every compile uses, so one mishap does not bar them.
            if key not in self._tried and (earlier is None or earlier.failure is None or not candidate):
                yield candidate
        proposer, repeats = proposer or Evolution(len(self._history)), 0
        while repeats < _MAX_REPEATS:
            if (proposed := proposer.propose(self._space, self._history)) is None:
                return
            is_new = (key := key_of(proposed)) not in self._tried and key not in self._earlier
            repeats = 0 if is_new else repeats + 1
            if is_new:
                yield dict(proposed)

    def _try(self, candidate: Candidate) -> None:
        incumbent = self._incumbent
        self._begin()
        started = time.monotonic()
        attempt = self._ask(measurement.attempt, incumbent and incumbent.candidate, candidate)
        self._space = {**attempt.space, **self._space}
        trial = Trial(candidate, None, attempt.failure, attempt.detail, attempt.defaults)
        if attempt.twin is not None:
            twin = self._tried[key_of(attempt.twin)]
            trial = replace(twin, candidate=candidate, defaults=attempt.defaults)
        elif attempt.timing is not None and incumbent is None:
            # Keeping an earlier search's time puts its trials and the new ones on one scale.
            earlier = self._earlier.get(key_of(candidate))
            trial = replace(trial, seconds=(earlier and earlier.seconds) or attempt.timing.incumbent_seconds)
            self._start = self._incumbent = trial
            self._measured = attempt.timing.incumbent_seconds
            took = time.monotonic() - started
            self._timeout = self._timeout or max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * took)
        elif attempt.timing is not None and incumbent is not None:
            trial = self._challenge(incumbent, trial, attempt.timing.ratio)
        self._note(trial)

    def _challenge(self, incumbent: Trial, trial: Trial, ratio: float) -> Trial:
        """Times a promising candidate again, since the best of many short timings is biased."""
        assert incumbent.seconds is not None
        if ratio > 1 - _STEP_MARGIN:
            return replace(trial, seconds=incumbent.seconds * ratio)
        again = self._remeasure(incumbent, trial, CONFIRMATION)
        if again.timing is None:
            return replace(trial, failure=again.failure, detail=again.detail)
        trial = replace(trial, seconds=incumbent.seconds * again.timing.ratio)
        if again.timing.is_faster(_STEP_MARGIN, _STEP_P_VALUE):
            self._incumbent = trial
        return trial

    def _conclude(self) -> Outcome:
        start, incumbent = self._start, self._incumbent
        if start is None or incumbent is None:
            return Outcome(None, None, None, tuple(self._tried.values()))
        best, before, ratio = start.candidate, self._measured, 1.0
        if incumbent is not start:
            proof = self._remeasure(start, incumbent, FINAL)
            if proof.timing is None:
                self._note(replace(incumbent, seconds=None, failure=proof.failure, detail=proof.detail))
            elif proof.timing.is_faster(_FINAL_MARGIN, _FINAL_P_VALUE):
                best, before, ratio = incumbent.candidate, proof.timing.incumbent_seconds, proof.timing.ratio
        return Outcome(best, before * ratio, before, tuple(self._tried.values()))

    def _note(self, trial: Trial) -> None:
        self._tried[key_of(trial.candidate)] = trial
        self._history.append(trial)
        if self._record is not None:
            self._record.add(trial)
        if self._progress is not None:
            self._progress(trial)

    def _begin(self) -> None:
        if not (self._has_begun and self._worker.is_running):
            self._worker.patience = SET_UP_SECONDS
            self._worker.call(measurement.begin, self._subject, self._incumbent and self._incumbent.candidate)
            self._has_begun = True

    def _remeasure(self, incumbent: Trial, challenger: Trial, sampling: Sampling) -> measurement.Attempt:
        self._begin()
        return self._ask(
            measurement.remeasure,
            incumbent.candidate,
            challenger.candidate,
            sampling,
            length=sampling.min_rounds / 4,
        )

    def _ask(
        self, function: Callable[..., measurement.Attempt], *arguments: Any, length: float = 1
    ) -> measurement.Attempt:
        self._worker.patience = length * (self._timeout or SET_UP_SECONDS)
        try:
            attempt = self._worker.call(function, *arguments)
        except WorkerError as error:
            attempt = measurement.Attempt(failure=error.kind.replace("raised", "error"), detail=str(error))
        if attempt.failure not in (None, "build"):
            self._worker.stop()  # a bad kernel may have lost the device, or damaged its memory
        return replace(attempt, detail=shortened(attempt.detail, _MAX_DETAIL))
