"""What a backend implements if only another PJRT library can make its device's code."""

from __future__ import annotations

import abc
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from jax_tenon.backend import Backend
from jax_tenon.errors import TenonError

if TYPE_CHECKING:
    from jax_tenon.tuning import Subject

__all__ = ["Finding", "ForwardingBackend", "Rewritten", "parse_module"]


@dataclass(frozen=True)
class Finding:
    """What became of one part of a program, for `tenon explain`."""

    subject: str
    origin: str  # the name that JAX gave its operation
    rewritten: bool
    reason: str


@dataclass(frozen=True)
class Rewritten:
    code: bytes
    findings: tuple[Finding, ...] = ()
    temporary: bool = False  # another try may do better, as after a failure, so it is not cached


class ForwardingBackend(Backend):
    """Every call and extension goes to the library, but a program is rewritten before it is compiled."""

    stock_platform: ClassVar[str | None] = None
    """JAX's own platform for the same library, if it has one. The two then share one client."""

    @abc.abstractmethod
    def missing_hardware(self) -> str | None:
        """Why there is no device, if there is none. It must not load the library."""

    @abc.abstractmethod
    def library(self) -> Path | Backend:
        """A file that exports `GetPjrtApi`, or a backend with a driver."""

    @abc.abstractmethod
    def rewrite(self, code: bytes, device_kind: str) -> Rewritten:
        """The result is cached. If this raises or the library refuses it, Tenon warns and forwards `code`."""

    def tunable(self, subject: Subject, device: str) -> AbstractContextManager[None]:
        """Offers a kernel to `tenon tune`. Inside, `choose` gives its winner on the device of that name.

        The subject's `build` makes the same calls of `choose`. Its `repr` identifies it, and `str` labels it.
        """
        from jax_tenon.tuning.forwarded import tunable

        return tunable(self, subject, device)

    def driver_library(self) -> NoReturn:
        raise TenonError(f"{self.platform} forwards to another PJRT library, and has no driver of its own.")

    def code_generator(self, target: str) -> NoReturn:
        raise TenonError(f"{self.platform} forwards to another PJRT library, and generates no code.")


def parse_module(code: bytes) -> Any:
    """StableHLO, as text, bytecode or a portable artifact, as a module of jaxlib's MLIR bindings."""
    from jax_tenon.frontend.parse import parse

    return parse(code)
