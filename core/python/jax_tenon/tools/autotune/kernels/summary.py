"""Puts the end of a kernel's search into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from jax_tenon.choices.records import digest
from jax_tenon.choices.trial import Trial, describe
from jax_tenon.tools.autotune.kernels.parameters import SOURCE
from jax_tenon.tools.autotune.kernels.task import Task
from jax_tenon.tools.autotune.report import KernelReport, Report, duration
from jax_tenon.tools.autotune.searching import Outcome

_SHOWN_FAILURES = 3


@dataclass(frozen=True)
class OneKernel(Report):
    summary: str = ""

    def __str__(self) -> str:
        return super().__str__() if self.kernels else self.summary

    def _summary(self) -> str:
        return self.summary


def report_of(name: str, task: Task, outcome: Outcome, is_cut_short: bool) -> Report:
    best, trials, before = outcome.best or {}, outcome.trials, outcome.seconds_before
    gain = before / outcome.seconds if before and outcome.seconds else 1.0
    winner = task.parameters.values(best)
    if SOURCE in best:
        winner = {"rewrite": digest(best[SOURCE])[:8], **winner}
    is_new = winner != task.parameters.defaults
    failures = sum(x.failure is not None for x in trials)
    remark = "" if is_new else describe(winner)
    row = KernelReport(name, 1.0, len(trials), failures, before, gain, winner if is_new else None, remark)

    if gain > 1:
        ending = f"runs {gain:.2f}x as fast"
    else:
        ending = f"takes {duration(outcome.seconds)}" if is_new else "keeps its defaults"
    how = f"after {len(trials)} trial{'s' * (len(trials) != 1)}" if trials else "by an earlier search"
    start = "Interrupted. " if outcome.interrupted else "Cut short. " * is_cut_short
    warning = " These are not a device's times." * (not task.place.is_hardware)
    summary = f"{start}{name} {ending}, {how}. Timed: {task.place.name}.{warning}"
    return OneKernel((row,), outcome.interrupted, summary)


def complaint(name: str, task: Task, trials: Sequence[Trial], stop: str | None) -> str:
    """The error message for a search in which no candidate worked."""
    failed = [x for x in trials if x.failure is not None]
    lines = [f"No candidate for {name} works on {task.place.name}."]
    for x in failed[:_SHOWN_FAILURES]:
        label = "a rewrite" if SOURCE in x.candidate else describe(task.parameters.values(x.candidate))
        lines.append(f"With {label} ({x.failure}): {x.detail}")
    if any(x.failure == "wrong" and "elements" in x.detail for x in failed):
        lines.append("If that is only rounding, pass a tolerance.")
    if any("on fresh ones" in x.detail for x in failed):
        lines.append("If the inputs need a structure, pass a function that makes them.")
    return "\n".join([*lines, *filter(None, [stop])])
