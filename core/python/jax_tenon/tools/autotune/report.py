"""What tuning a program achieved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import describe


@dataclass(frozen=True)
class KernelReport:
    label: str
    share: float  # of the time that all programs took
    trials: int = 0
    failures: int = 0
    seconds_before: float | None = None  # of one run of the isolated kernel
    speed_up: float = 1.0  # inside its program, if that was timed end to end
    winner: Candidate | None = None  # None if what it had stays
    remark: str = ""


@dataclass(frozen=True)
class Report:
    """`str` gives the table and the summary that `tenon tune` prints."""

    kernels: tuple[KernelReport, ...] = ()
    interrupted: bool = False
    _whole: ClassVar[str] = "the programs"  # what the shares are of

    @property
    def speed_up(self) -> float:
        """Of the time in compiled programs, estimated from each kernel's share of it."""
        return 1 / (1 - sum(x.share * (1 - 1 / x.speed_up) for x in self.kernels))

    def __str__(self) -> str:
        if not self.kernels:
            return "Interrupted." if self.interrupted else "Nothing ran that is large enough to tune."
        rows = [("Kernel", "Time", "Trials", "Before", "After", "Gain", ""), *map(_row, self.kernels)]
        widths = [max(len(row[column]) for row in rows) for column in range(6)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:6], widths[1:]), row[6]]).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, self._summary()])

    def _summary(self) -> str:
        faster = sum(x.winner is not None for x in self.kernels)
        start = f"{'Interrupted. ' * self.interrupted}{faster} of {len(self.kernels)} kernels got faster"
        trials = sum(x.trials for x in self.kernels)
        ending = f", so {self._whole} should run {self.speed_up:.2f}x as fast" if faster else ""
        return f"{start} in {trials} trial{'s' * (trials != 1)}{ending}."


def _row(x: KernelReport) -> tuple[str, ...]:
    before, after = x.seconds_before, x.seconds_before and x.seconds_before / x.speed_up
    notes = [
        describe(x.winner) if x.winner is not None else x.remark,
        f"{x.failures} failed" * bool(x.failures),
    ]
    gain = f"{x.speed_up:.2f}x" if x.winner is not None else "-"
    return (
        x.label,
        f"{x.share:.0%}",
        str(x.trials),
        duration(before),
        duration(after),
        gain,
        "; ".join(filter(None, notes)),
    )


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, scale = next((x for x in (("s", 1), ("ms", 1e-3)) if seconds >= x[1]), ("us", 1e-6))
    return f"{seconds / scale:.{2 if seconds < 10 * scale else 1 if seconds < 100 * scale else 0}f} {unit}"
