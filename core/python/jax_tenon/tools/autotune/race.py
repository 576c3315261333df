"""Times two contenders in turns, so that the machine's changes of pace touch both alike."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Timer: TypeAlias = Callable[[int], float]  # runs so many times, and gives the seconds in all

_TURN_SECONDS = 0.001
_MAX_RUNS_IN_A_TURN = 1000
_MAX_ROUNDS = 200


class Rigour(NamedTuple):
    least_rounds: int
    seconds: float  # more rounds follow while they fit in this
    hopeless: float  # a challenger that is this many times slower in every round is not timed further


GLANCE = Rigour(4, 0.05, 1.12)
CHECK = Rigour(10, 0.2, 1.0)
PROOF = Rigour(20, 0.5, 1.0)


class Race(NamedTuple):
    ratios: tuple[float, ...]  # the challenger's time over the holder's, in each round
    holder_seconds: float

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def is_won(self, margin: float, doubt: float) -> bool:
        """Whether it is faster by `margin`, and luck would do as well at most `doubt` of the time."""
        rounds, losses = len(self.ratios), sum(ratio >= 1 for ratio in self.ratios)
        by_luck = sum(math.comb(rounds, n) for n in range(losses + 1)) / (1 << rounds)
        return self.ratio <= 1 - margin and by_luck <= doubt


def race(holder: Timer, challenger: Timer, rigour: Rigour) -> Race:
    challenger(1)
    runs = min(math.ceil(_TURN_SECONDS / _positive(holder(1))), _MAX_RUNS_IN_A_TURN)
    rounds: list[tuple[float, float]] = []
    spent = 0.0
    while len(rounds) < rigour.least_rounds or (spent < rigour.seconds and len(rounds) < _MAX_ROUNDS):
        if len(rounds) % 2:  # whoever goes second finds the caches as the other left them
            new, old = challenger(runs), holder(runs)
        else:
            old, new = holder(runs), challenger(runs)
        rounds.append((_positive(old), _positive(new)))
        spent += old + new
        if 2 * len(rounds) >= rigour.least_rounds and all(b > a * rigour.hopeless for a, b in rounds):
            break
    return Race(tuple(b / a for a, b in rounds), statistics.median(a for a, _ in rounds) / runs)


def _positive(seconds: float) -> float:
    return max(seconds, 1e-9)
