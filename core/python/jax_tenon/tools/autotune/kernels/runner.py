"""What the ways of running a kernel have in common."""

from __future__ import annotations

import abc

from jax_tenon.tools.autotune.kernels.inputs import Arrays


class Runner(abc.ABC):
    """A kernel that has been compiled for the inputs' shapes."""

    @abc.abstractmethod
    def run(self, inputs: Arrays) -> tuple[Arrays, str | None]:
        """Gives the results, and a description of any write outside them."""

    @abc.abstractmethod
    def time(self, runs: int) -> float:
        """The seconds for `runs` runs, on the inputs that it was built with."""

    def close(self) -> None:  # noqa: B027 (JAX frees its own)
        pass
