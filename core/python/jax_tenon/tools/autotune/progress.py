"""Shows a search's trials, and its best time so far."""

from __future__ import annotations

from jax_tenon.choices.trial import Trial
from jax_tenon.tools.autotune.report import duration
from jax_tenon.tools.progress import progress_bar

_LAYOUT = "{desc}{postfix}"


class Progress:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown, self._times = is_shown, list[float]()
        self._bar, self._trials = progress_bar(_LAYOUT, "", shown=False), 0

    def begin(self, title: str) -> None:
        self.end()
        self._bar, self._times, self._trials = progress_bar(_LAYOUT, title, shown=self._is_shown), [], 0

    def __call__(self, trial: Trial) -> None:
        self._trials += 1
        status = f"{self._trials} trials"
        if trial.seconds is not None:
            self._times.append(trial.seconds)
        if self._times:
            status += f", {duration(self._times[0])} -> {duration(min(self._times))}"
        if failures := self._trials - len(self._times):
            status += f", {failures} failed"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()

    def end(self) -> None:
        self._bar.close()
