"""The child's half of a search: it builds, checks and times contenders against the holder of the title."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Space, key_of
from jax_tenon.support.worker import describe_error
from jax_tenon.tools.autotune.race import GLANCE, Race, Rigour, race
from jax_tenon.tools.autotune.subject import Contender, Subject


@dataclass
class Attempt:
    """Exactly one of `failure`, `twin` and `race` is set."""

    space: Space = field(default_factory=dict)
    defaults: Candidate = field(default_factory=dict)
    failure: str | None = None
    detail: str = ""
    twin: Candidate | None = None  # an earlier candidate with the same code
    race: Race | None = None


class _Contest:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.expected = subject, subject.expected()
        self.loaded: dict[str, Contender] = {}
        self.timed: dict[Hashable, Candidate] = {}

    def load(self, *candidates: Candidate) -> list[Contender]:
        """Frees all others first."""
        keys = list(map(key_of, candidates))
        for key in self.loaded.keys() - keys:
            self.loaded.pop(key).close()
        for key, candidate in zip(keys, candidates, strict=True):
            if key not in self.loaded:
                self.loaded[key] = self.subject.build(candidate)
        return [self.loaded[key] for key in keys]


_open: list[_Contest] = []


def begin(subject: Subject, holder: Candidate | None) -> None:
    """Comes before `attempt`, so that no candidate is blamed for what goes wrong here."""
    end()
    _open.append(_Contest(subject))
    if holder is not None:
        _open[0].load(holder)


def end() -> None:
    while _open:
        contest = _open.pop()
        contest.load()
        contest.subject.close()


def attempt(holder: Candidate | None, candidate: Candidate) -> Attempt:
    """With no holder, the candidate is timed against itself."""
    contest = _open[0]
    try:
        holding, contender = contest.load(candidate if holder is None else holder, candidate)
    except Exception as error:
        return Attempt(failure="build", detail=describe_error(error))
    outcome = Attempt(*contender.choices())
    if contender.code in contest.timed:
        outcome.twin = contest.timed[contender.code]
    elif fault := contest.subject.fault(contender.results(), contest.expected):
        outcome.failure, outcome.detail = "wrong", fault
    else:
        outcome.race = race(holding.time, contender.time, GLANCE)
        if contender.code is not None:
            contest.timed[contender.code] = candidate
    return outcome


def rematch(holder: Candidate, challenger: Candidate, rigour: Rigour) -> Attempt:
    """Checks again too, since a race between threads may spoil only some runs."""
    contest = _open[0]
    holding, contender = contest.load(holder, challenger)
    timed = race(holding.time, contender.time, rigour)
    if fault := contest.subject.fault(contender.results(), contest.expected):
        return Attempt(failure="wrong", detail=fault)
    return Attempt(race=timed)
