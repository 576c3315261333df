"""Parses LLVM IR text, for translators to other languages. It knows only the forms that kernels use."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TYPE = r"<\d+ x \w+>|ptr addrspace\(\d\)|ptr\b(?! addrspace)|i\d+|half|float|double|void"
_VALUE = r"[%@][\w.]+|splat \([^)]*\)|<(?!\d)[^>]*>|-?[\w.+-]+"
_OPERAND = re.compile(rf"(?<![\w.%@])({_TYPE}) ({_VALUE})")
_DEFINITION = re.compile(rf"define (.*?)({_TYPE}) @([\w.]+)\((.*)\)")
_LABEL = re.compile(r"([\w.]+):")
_WHOLE_TYPE = re.compile(rf"(?<![\w.%@])(?:{_TYPE})")


@dataclass(frozen=True)
class LlvmOperand:
    type: str
    text: str


@dataclass(frozen=True)
class LlvmInstruction:
    result: str  # empty if it has none
    opcode: str
    rest: str  # the text after the opcode, without metadata


@dataclass(frozen=True)
class LlvmFunction:
    name: str
    is_kernel: bool  # rather than internal
    result_type: str
    parameters: list[LlvmOperand]
    body: list[LlvmInstruction]  # a block starts with the opcode "label"


def llvm_operands(text: str) -> list[LlvmOperand]:
    """Each value that follows its type."""
    return [LlvmOperand(*match.groups()) for match in _OPERAND.finditer(text)]


def llvm_types(text: str) -> list[str]:
    """Each scalar, vector or pointer type in the text."""
    return _WHOLE_TYPE.findall(text)


def llvm_functions(text: str) -> Iterator[LlvmFunction]:
    """Those that a module defines."""
    lines = iter(text.splitlines())
    for line in lines:
        if head := _DEFINITION.match(line):
            linkage, result_type, name, parameters = head.groups()
            yield LlvmFunction(
                name, "internal" not in linkage, result_type, llvm_operands(parameters), _body(lines)
            )


def _body(lines: Iterator[str]) -> list[LlvmInstruction]:
    body = []
    for line in lines:
        if line == "}":
            break
        if label := _LABEL.match(line):
            body.append(LlvmInstruction(f"%{label[1]}", "label", ""))
        elif line.strip():
            result, _, rest = line.strip().partition(", !")[0].rpartition(" = ")
            opcode, _, rest = rest.partition(" ")
            body.append(LlvmInstruction(result, opcode, rest))
    # LLVM leaves out the label of a first block that has no name.
    return body if body[0].opcode == "label" else [LlvmInstruction("%0", "label", ""), *body]
