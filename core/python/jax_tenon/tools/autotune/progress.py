"""Shows how a search is going: on one line of a terminal, or now and then in a log."""

from __future__ import annotations

import sys
import time

from jax_tenon.support.terminal import show_status
from jax_tenon.tools.autotune.report import duration
from jax_tenon.tools.autotune.trial import Trial

_SECONDS_BETWEEN_LOG_LINES = 10


class Progress:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown, self._on_terminal = is_shown, is_shown and sys.stderr.isatty()
        self._title, self._trials = "", list[Trial]()
        self._logged = 0.0

    def begin(self, title: str) -> None:
        self._title, self._trials, self._logged = title, [], 0.0
        self._show(title)

    def __call__(self, trial: Trial) -> None:
        self._trials.append(trial)
        times = [x.seconds for x in self._trials if x.seconds is not None]
        failures = len(self._trials) - len(times)
        best = f", {duration(times[0])} -> {duration(min(times))}" if times else ""
        self._show(
            f"{self._title}: {len(self._trials)} trials{best}" + f", {failures} failed" * bool(failures)
        )

    def end(self) -> None:
        if self._on_terminal:
            show_status("")

    def _show(self, text: str) -> None:
        if self._on_terminal:
            show_status(text)
        elif self._is_shown and (
            not self._logged or time.monotonic() - self._logged > _SECONDS_BETWEEN_LOG_LINES
        ):
            self._logged = time.monotonic()
            print(text, file=sys.stderr, flush=True)
