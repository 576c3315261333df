"""The third stage: checks and times candidates on the device, and keeps the fastest that is right."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from jax_tenon import TenonError, tuning
from jax_tenon_oneapi.triton_gemm.candidates import Candidate


class _InOrder(tuning.Proposer):
    """Few mixtures of the settings are valid, so only the first stage's are tried."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        self._candidates = [asdict(candidate) for candidate in candidates]

    def propose(self, space: tuning.Space, trials: Sequence[tuning.Trial]) -> tuning.Candidate | None:
        tried = [trial.candidate for trial in trials]
        return next((candidate for candidate in self._candidates if candidate not in tried), None)


def select_fastest(
    candidates: Sequence[Candidate], bench: tuning.Bench, record: tuning.Record, budget_seconds: float
) -> tuple[tuning.Candidate, str]:
    """The winner, which the record now has too, and how it won."""
    outcome = tuning.search(
        bench, {}, budget=budget_seconds, first=(), proposer=_InOrder(candidates), record=record
    )
    if outcome.interrupted:
        raise KeyboardInterrupt  # the user wants the program to end, and not only the search
    dropped = [trial for trial in outcome.trials if trial.failure]
    if outcome.best is None:
        reasons = dict.fromkeys(trial.detail for trial in dropped or record.trials())
        raise TenonError(f"every candidate was dropped ({'; '.join(reasons)})")
    timed = len(outcome.trials) - len(dropped)
    return outcome.best, f"the fastest of {timed} on {record.device}, with {len(dropped)} dropped"
