"""The child process's half of a search: it builds and checks candidates, and times them against the best."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Space, key_of
from jax_tenon.support.worker import describe_error
from jax_tenon.tools.autotune.paired_timing import SCREENING, PairedTiming, Sampling, time_pair
from jax_tenon.tools.autotune.subject import Contender, Subject


@dataclass
class Attempt:
    """Exactly one of `failure`, `twin` and `timing` is set."""

    space: Space = field(default_factory=dict)
    defaults: Candidate = field(default_factory=dict)
    failure: str | None = None
    detail: str = ""
    twin: Candidate | None = None  # an earlier candidate with the same code
    timing: PairedTiming | None = None


class _State:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.expected = subject, subject.expected()
        self.loaded: dict[str, Contender] = {}
        self.timed: dict[Hashable, Candidate] = {}

    def load(self, *candidates: Candidate) -> list[Contender]:
        """Builds the candidates that are not yet loaded, after freeing every other one."""
        keys = list(map(key_of, candidates))
        for key in self.loaded.keys() - keys:
            self.loaded.pop(key).close()
        for key, candidate in zip(keys, candidates, strict=True):
            if key not in self.loaded:
                self.loaded[key] = self.subject.build(candidate)
        return [self.loaded[key] for key in keys]


_open: list[_State] = []


def begin(subject: Subject, incumbent: Candidate | None) -> None:
    """Sets up apart from `attempt`, so that a failure here is not recorded against a candidate."""
    end()
    _open.append(_State(subject))
    if incumbent is not None:
        _open[0].load(incumbent)


def end() -> None:
    while _open:
        state = _open.pop()
        state.load()
        state.subject.close()


def attempt(incumbent: Candidate | None, candidate: Candidate) -> Attempt:
    """Builds, checks and briefly times a candidate against `incumbent`, or against itself if that is None."""
    state = _open[0]
    try:
        baseline, contender = state.load(candidate if incumbent is None else incumbent, candidate)
    except Exception as error:
        return Attempt(failure="build", detail=describe_error(error))
    outcome = Attempt(*contender.choices())
    if contender.code in state.timed:
        outcome.twin = state.timed[contender.code]
    elif fault := state.subject.fault(contender.results(), state.expected):
        outcome.failure, outcome.detail = "wrong", fault
    else:
        outcome.timing = time_pair(baseline.time, contender.time, SCREENING)
        if contender.code is not None:
            state.timed[contender.code] = candidate
    return outcome


def remeasure(incumbent: Candidate, challenger: Candidate, sampling: Sampling) -> Attempt:
    """Times a pair again, and checks the results again, since a data race may spoil only some runs."""
    state = _open[0]
    baseline, contender = state.load(incumbent, challenger)
    timed = time_pair(baseline.time, contender.time, sampling)
    if fault := state.subject.fault(contender.results(), state.expected):
        return Attempt(failure="wrong", detail=fault)
    return Attempt(timing=timed)
