"""Times two contenders in alternating rounds, so that drift in the machine's speed affects both alike."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Timer: TypeAlias = Callable[[int], float]  # runs so many times, and gives the seconds in all

_TURN_SECONDS = 0.001
_MAX_RUNS_IN_A_TURN = 1000
_MAX_ROUNDS = 200


class Sampling(NamedTuple):
    min_rounds: int
    seconds: float  # more rounds follow while they fit in this
    cutoff: float  # a challenger that is this many times slower in every round is not timed further


SCREENING = Sampling(4, 0.05, 1.12)
CONFIRMATION = Sampling(10, 0.2, 1.0)
FINAL = Sampling(20, 0.5, 1.0)


class PairedTiming(NamedTuple):
    ratios: tuple[float, ...]  # the challenger's time over the incumbent's, in each round
    incumbent_seconds: float

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def is_faster(self, margin: float, p_value: float) -> bool:
        """Whether the median gains `margin`, and a one-sided sign test is significant at `p_value`."""
        rounds, losses = len(self.ratios), sum(ratio >= 1 for ratio in self.ratios)
        by_luck = sum(math.comb(rounds, n) for n in range(losses + 1)) / (1 << rounds)
        return self.ratio <= 1 - margin and by_luck <= p_value


def time_pair(incumbent: Timer, challenger: Timer, sampling: Sampling) -> PairedTiming:
    challenger(1)
    runs = min(math.ceil(_TURN_SECONDS / _positive(incumbent(1))), _MAX_RUNS_IN_A_TURN)
    rounds: list[tuple[float, float]] = []
    spent = 0.0
    while len(rounds) < sampling.min_rounds or (spent < sampling.seconds and len(rounds) < _MAX_ROUNDS):
        if len(rounds) % 2:  # whoever goes second finds the caches as the other left them
            new, old = challenger(runs), incumbent(runs)
        else:
            old, new = incumbent(runs), challenger(runs)
        rounds.append((_positive(old), _positive(new)))
        spent += old + new
        if 2 * len(rounds) >= sampling.min_rounds and all(b > a * sampling.cutoff for a, b in rounds):
            break
    return PairedTiming(tuple(b / a for a, b in rounds), statistics.median(a for a, _ in rounds) / runs)


def _positive(seconds: float) -> float:
    return max(seconds, 1e-9)
