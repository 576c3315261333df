"""What a search is about. Its methods run in a child process, which may crash or hang."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from jax_tenon.choices.options import Candidate
from jax_tenon.choices.trial import Space
from jax_tenon.tools.autotune.agreement import disagreement


class Contender(abc.ABC):
    """A candidate that has been compiled and loaded."""

    code: Hashable = None
    """Contenders with equal code, other than None, are timed only once."""

    @abc.abstractmethod
    def results(self) -> Sequence[NDArray[Any]]:
        """Runs once, on inputs that are the same for every contender."""

    @abc.abstractmethod
    def time(self, runs: int) -> float:
        """The seconds that so many runs take."""

    def choices(self) -> tuple[Space, Candidate]:
        """The options and the defaults, for a subject that learns them only by compiling."""
        return {}, {}

    def close(self) -> None:  # noqa: B027 (few hold anything)
        """Frees what it holds on the device."""


class Subject(abc.ABC):
    """What is searched. Each child process unpickles one copy, so do costly set-up at first use."""

    @abc.abstractmethod
    def build(self, candidate: Candidate) -> Contender:
        """Raises if the candidate does not compile, or should not be run."""

    def expected(self) -> Sequence[NDArray[Any]]:
        """The right results. Unless this is overridden, they are those of the defaults."""
        untuned = self.build({})
        try:
            return untuned.results()
        finally:
            untuned.close()

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        """What is wrong with `actual`. Floats may differ as sums in another order do."""
        return disagreement(actual, expected)

    def close(self) -> None:  # noqa: B027
        """Frees what it holds on the device, when the process turns to another subject."""
