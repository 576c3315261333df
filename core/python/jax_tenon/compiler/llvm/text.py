"""Takes apart LLVM IR, printed by LLVM or the builder, for the few forms that the core's kernels use.

It is not public, so the oneAPI plugin carries a copy, which a test keeps equal.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_TYPE = r"<\d+ x \w+>|ptr addrspace\(\d\)|ptr\b(?! addrspace)|i\d+|half|float|double|void"
VALUE = r"[%@][\w.]+|splat \([^)]*\)|<(?!\d)[^>]*>|-?[\w.+-]+"
_OPERAND = re.compile(rf"(?<![\w.%@])({_TYPE}) ({VALUE})")
_DEFINITION = re.compile(rf"define (.*?)({_TYPE}) @([\w.]+)\((.*)\)")
_SHARED = re.compile(r"(@[\w.]+) = internal addrspace\(3\) global \[(\d+) x i32\] undef, align (\d+)")
_LABEL = re.compile(r"([\w.]+):")
TYPE = re.compile(rf"(?<![\w.%@])(?:{_TYPE})")


class Operand(NamedTuple):
    type: str
    text: str


class Instruction(NamedTuple):
    result: str  # empty if it has none
    opcode: str
    rest: str


class Function(NamedTuple):
    name: str
    is_kernel: bool
    result_type: str
    parameters: list[Operand]
    body: list[Instruction]  # a block starts with the opcode "label"


class SharedVariable(NamedTuple):
    name: str
    words: int
    alignment: int


def operands(text: str) -> list[Operand]:
    """Each value that follows its type."""
    return [Operand(*match.groups()) for match in _OPERAND.finditer(text)]


def shared_variables(text: str) -> list[SharedVariable]:
    return [
        SharedVariable(name, int(words), int(alignment)) for name, words, alignment in _SHARED.findall(text)
    ]


def functions(text: str) -> Iterator[Function]:
    lines = iter(text.splitlines())
    for line in lines:
        if head := _DEFINITION.match(line):
            linkage, result_type, name, parameters = head.groups()
            yield Function(name, "internal" not in linkage, result_type, operands(parameters), _body(lines))


def _body(lines: Iterator[str]) -> list[Instruction]:
    body = []
    for line in lines:
        if line == "}":
            break
        if label := _LABEL.match(line):
            body.append(Instruction(f"%{label[1]}", "label", ""))
        elif line.strip():
            result, _, rest = line.strip().partition(", !")[0].rpartition(" = ")
            opcode, _, rest = rest.partition(" ")
            body.append(Instruction(result, opcode, rest))
    # LLVM leaves out the label of a first block that has no name.
    return body if body[0].opcode == "label" else [Instruction("%0", "label", ""), *body]
