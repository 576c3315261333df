"""A generated program, as lines of Python that can be rearranged and printed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]

VARIABLE = re.compile(r"\bv\d+\b")


class Type(NamedTuple):
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def as_tuple(items: Sequence[object]) -> str:
    return f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"


@dataclass
class Step:
    """`pattern = expression`. `{}` stands for `finals` in the one, and for `carries` in the other."""

    pattern: str
    expression: str
    blocks: list[Block] = field(default_factory=list)
    carries: list[str] = field(default_factory=list)
    finals: list[str] = field(default_factory=list)

    @property
    def defined(self) -> list[str]:
        return VARIABLE.findall(self.pattern) + self.finals

    def lines(self, types: Mapping[str, Type]) -> list[str]:
        line = (
            f"{self.pattern.format(as_tuple(self.finals))} = {self.expression.format(as_tuple(self.carries))}"
        )
        comment = ", ".join(str(types.get(name)) for name in self.defined)
        return [*(x for block in self.blocks for x in block.lines(types)), f"{line}  # {comment}"]


@dataclass
class Block:
    """A function. `{}` stands for `parameters` in `unpacking`, and for `results` in `returned`."""

    signature: str
    unpacking: str = ""
    parameters: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    returned: str = "{}"
    results: list[str] = field(default_factory=list)

    def lines(self, types: Mapping[str, Type]) -> list[str]:
        body = [self.unpacking.format(as_tuple(self.parameters))] if self.unpacking else []
        body += [line for step in self.steps for line in step.lines(types)]
        body.append(f"return {self.returned.format(as_tuple(self.results))}")
        return [f"def {self.signature}:", *(f"    {line}" for line in body)]

    def walk(self) -> Iterator[Block]:
        yield self
        for step in self.steps:
            for block in step.blocks:
                yield from block.walk()

    def prune(self) -> set[str]:
        """Removes the steps that nothing needs, and returns the names that the others use."""
        used = {*self.results, *VARIABLE.findall(self.returned)}
        for step in self.steps[::-1]:
            if used.isdisjoint(step.defined):
                self.steps.remove(step)
            else:
                used.update(
                    VARIABLE.findall(step.expression), step.carries, *(x.prune() for x in step.blocks)
                )
        return used


@dataclass
class Program:
    body: Block = field(default_factory=lambda: Block("program()"))
    types: dict[str, Type] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # each with the expression that makes it
    constants: set[str] = field(default_factory=set)  # inputs that the program closes over
    donated: set[str] = field(default_factory=set)

    @property
    def step_count(self) -> int:
        return sum(len(block.steps) for block in self.body.walk())

    def prune(self) -> None:
        used = self.body.prune()
        self.inputs = {name: source for name, source in self.inputs.items() if name in used}

    def source(self) -> str:
        """Defines `program`, `arguments` and `donated`."""
        arguments = [name for name in self.inputs if name not in self.constants]
        self.body.signature = f"program({', '.join(arguments)})"
        lines = [f"{name} = {source}" for name, source in self.inputs.items()]
        lines += ["", "", *self.body.lines(self.types), "", "", f"arguments = [{', '.join(arguments)}]"]
        lines.append(f"donated = {[i for i, name in enumerate(arguments) if name in self.donated]}")
        return "\n".join(lines) + "\n"
