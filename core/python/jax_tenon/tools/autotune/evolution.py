"""The default source of candidates: it mutates and crosses the fastest so far."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence

from jax_tenon.choices.options import Candidate, Setting
from jax_tenon.choices.trial import Proposer, Space, Trial, key_of

_POPULATION = 6
_CROSSING = 0.25
_ANOTHER_MUTATION = 0.3
_SMALL_STEP = 0.6
_GAIN = 0.01  # less than this is no progress
_MIN_PATIENCE = 24
_PATIENCE_PER_NAME = 3
_FOUNDERS = 6
_ATTEMPTS = 200


class Evolution(Proposer):
    """A genetic search with restarts: a stalled population gives way to random founders, which may cross
    with the best of any earlier one."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._known: set[str] = set()
        self._read = 0
        self._founded = 0  # the number of trials before the population's first
        self._progressed: int | None = None  # and before it last became faster
        self._fastest = float("inf")
        self._mutated: Counter[str] = Counter()

    def propose(self, space: Space, trials: Sequence[Trial]) -> Candidate | None:
        space = {name: options for name, options in space.items() if len(options) > 1}
        self._study(trials, len(space))
        population = _fittest(trials[self._founded :])
        is_founding = not population or (self._founded and len(trials) - self._founded < _FOUNDERS)
        for attempt in range(_ATTEMPTS if space else 0):
            if is_founding or attempt >= _ATTEMPTS // 2:
                child = self._founder(space, keeps_defaults=bool(population or self._founded))
            else:
                child = self._child(space, population, _fittest(trials[: self._founded])[:1])
            if (key := key_of(child)) not in self._known:
                self._known.add(key)
                return child
        return None

    def _study(self, trials: Sequence[Trial], names: int) -> None:
        for number, trial in enumerate(trials[self._read :], self._read):
            self._known.add(key_of(trial.candidate))
            if trial.seconds is not None and trial.seconds < self._fastest * (1 - _GAIN):
                self._fastest, self._progressed = trial.seconds, number
        if not self._read:  # trials of earlier searches do not count as a stall
            self._progressed = len(trials)
        self._read = len(trials)
        if len(trials) - (self._progressed or 0) > max(_MIN_PATIENCE, _PATIENCE_PER_NAME * names):
            self._founded = self._progressed = len(trials)
            self._fastest = float("inf")

    def _founder(self, space: Space, keeps_defaults: bool) -> Candidate:
        """A random candidate. With many options, some keep their defaults, or nearly all would be slow."""
        share = self._random.uniform(0.3, 1) if keeps_defaults else 1
        return {
            name: self._random.choice(options)
            for name, options in space.items()
            if self._random.random() < share
        }

    def _child(self, space: Space, population: list[Trial], champions: list[Trial]) -> Candidate:
        parent = self._select(population)
        child = dict(parent.candidate)
        mates = [trial for trial in population + champions if trial is not parent]
        if mates and self._random.random() < _CROSSING:
            mate = self._random.choice(mates).candidate
            for name in sorted({*child, *mate}):
                if self._random.random() < 0.5:
                    child.pop(name, None)
                    child |= {name: mate[name]} if name in mate else {}
            return child
        names = [name for name in space if name in parent.defaults] or list(space)
        while True:
            # Each name gets its turn early, which counts when a search is short.
            (name,) = self._random.choices(names, [(1 + self._mutated[name]) ** -2 for name in names])
            self._mutated[name] += 1
            child[name] = self._near(child.get(name, parent.defaults.get(name)), space[name])
            if name in parent.defaults and child[name] == parent.defaults[name]:
                del child[name]
            if self._random.random() >= _ANOTHER_MUTATION:
                return child

    def _select(self, population: list[Trial]) -> Trial:
        return self._random.choices(population, [0.5**rank for rank in range(len(population))])[0]

    def _near(self, value: Setting, options: Sequence[Setting]) -> Setting:
        if value in options and self._random.random() < _SMALL_STEP:
            at = options.index(value)
            return options[self._random.choice([i for i in (at - 1, at + 1) if 0 <= i < len(options)])]
        return self._random.choice([option for option in options if option != value] or options)


def _fittest(trials: Sequence[Trial]) -> list[Trial]:
    """Trials with the very same time had the same code, and count once."""
    by_time = {trial.seconds: trial for trial in reversed(trials) if trial.seconds is not None}
    return [by_time[seconds] for seconds in sorted(by_time)[:_POPULATION]]
