"""What `tune_kernel` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Trial
from jax_tenon.tools.autotune.report import Report


@dataclass(frozen=True, eq=False)  # so that jax.jit can hash it
class TunedKernel:
    """Call it as you would the kernel, with no parameters. `str` gives the table of before and after."""

    function: Callable[..., Any]
    parameters: Candidate
    source: str | None  # of the rewrite that won, if one did
    device: str | None  # what was timed; None under TENON_TUNING=off
    trials: tuple[Trial, ...]  # of this call
    report: Report

    def __call__(self, *arrays: Any) -> Any:
        return self.function(*arrays)

    def __str__(self) -> str:
        return str(self.report)

    def __repr__(self) -> str:
        rewrite = ", rewritten" * (self.source is not None)
        return f"<TunedKernel {dict(self.parameters)}{rewrite}, for {self.device}>"


def at_first_call(make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Builds the function lazily, so that the user can read a rewrite before it runs in this process."""
    made = functools.cache(make)

    def kernel(*arrays: Any) -> Any:
        return made()(*arrays)

    return kernel
