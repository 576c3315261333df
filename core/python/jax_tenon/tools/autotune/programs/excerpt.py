"""What the tuner needs of a kind of kernel, to build it apart from its program."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jax_tenon.choices.options import Chooser
from jax_tenon.compiler.targets.generator import CodeGenerator
from jax_tenon.executable.program import Program
from jax_tenon.tools.autotune.agreement import disagreement


class Operand(NamedTuple):
    contents: NDArray[Any]
    is_result: bool = False
    is_argument: bool = False  # of the whole program


class Excerpt(abc.ABC):
    @abc.abstractmethod
    def operands(self, kind: int) -> list[Operand]:
        """The kernel's operands, filled with synthetic values of one of `KINDS`."""

    @abc.abstractmethod
    def program(self, generator: CodeGenerator, chooser: Chooser) -> tuple[Program, list[int]]:
        """A program that runs only this kernel, and the slot of each operand."""

    def code(self, program: Program) -> Hashable:
        return repr(program.steps)  # a generated kernel's name stands for its code

    def fault(self, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> str | None:
        return disagreement(actual, expected)
