"""Encodes a `Program` for the C++ core, which validates it. See docs/executable-format.md."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, assert_never

import numpy as np

from jax_tenon.program import (
    ArrayType,
    Attribute,
    Branch,
    Copy,
    CustomCall,
    Launch,
    Output,
    Parameter,
    Program,
    Repeat,
    Slot,
    Step,
    While,
)

MAGIC = b"TENONPRG"
VERSION = 1

_ALIGNMENT = 64
_LAUNCH, _COPY, _REPEAT, _WHILE, _BRANCH, _CUSTOM_CALL = range(1, 7)
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)

_Item = TypeVar("_Item")


def encode(program: Program) -> bytes:
    return _Writer().program(program)


def _kernel_indices(steps: Sequence[Step], indices: dict[str, int]) -> dict[str, int]:
    for step in steps:
        if isinstance(step, Launch):
            indices.setdefault(step.kernel, len(indices))
        elif isinstance(step, Repeat):
            _kernel_indices(step.body, indices)
        elif isinstance(step, While):
            _kernel_indices((*step.condition, *step.body), indices)
        elif isinstance(step, Branch):
            for branch in step.branches:
                _kernel_indices(branch, indices)
    return indices


class _Writer:
    def __init__(self) -> None:
        # Joined once at the end, so that a large constant is copied once.
        self._parts: list[bytes] = []
        self._size = 0
        self._kernels: dict[str, int] = {}

    def program(self, program: Program) -> bytes:
        self._kernels = _kernel_indices(program.steps, {})
        self._write(MAGIC)
        self._pack("<I", VERSION)
        self._string(program.name)
        self._list(program.objects, self._blob)
        self._list(list(self._kernels), self._string)
        self._list(program.slots, self._slot)
        self._list(program.parameters, self._parameter)
        self._list(program.outputs, self._output)
        self._steps(program.steps)
        return b"".join(self._parts)

    def _write(self, data: bytes) -> None:
        self._parts.append(data)
        self._size += len(data)

    def _pack(self, layout: str, *values: float) -> None:
        self._write(struct.pack(layout, *values))

    def _string(self, text: str | bytes) -> None:
        data = text.encode(errors="replace") if isinstance(text, str) else text
        self._write(len(data).to_bytes(4, "little") + data)

    def _blob(self, data: bytes) -> None:
        self._pack(f"<Q{-(self._size + 8) % _ALIGNMENT}x", len(data))
        self._write(data)

    def _list(self, items: Sequence[_Item], write: Callable[[_Item], None]) -> None:
        self._pack("<I", len(items))
        for item in items:
            write(item)

    def _typed_slot(self, value: tuple[ArrayType, int]) -> None:
        array, slot = value
        self._string(array.element)
        self._pack(f"<I{len(array.shape)}qI", len(array.shape), *array.shape, slot)

    def _slot(self, slot: Slot) -> None:
        self._pack("<Q", slot.size)
        self._string(slot.label)
        self._pack("<B", slot.constant is not None)
        if slot.constant is not None:
            self._blob(slot.constant)

    def _parameter(self, parameter: Parameter) -> None:
        self._typed_slot((parameter.type, parameter.slot))
        self._pack("<B", parameter.donated)
        self._string(parameter.memory_kind)

    def _output(self, output: Output) -> None:
        self._typed_slot((output.type, output.slot))
        self._string(output.memory_kind)

    def _steps(self, steps: Sequence[Step]) -> None:
        self._list(steps, self._step)

    def _step(self, step: Step) -> None:
        match step:
            case Launch():
                self._pack(
                    "<B8I", _LAUNCH, self._kernels[step.kernel], *step.grid, *step.block, step.shared_bytes
                )
                count = len(step.arguments)
                self._pack(f"<2dI{count}I", step.flops, step.bytes_accessed, count, *step.arguments)
                self._string(step.label)
            case Copy():
                self._pack("<B2I", _COPY, step.source, step.target)
            case Repeat():
                self._pack("<BQ", _REPEAT, step.count)
                self._steps(step.body)
            case While():
                self._pack("<B", _WHILE)
                self._steps(step.condition)
                self._pack("<I", step.predicate)
                self._steps(step.body)
            case Branch():
                self._pack("<BI", _BRANCH, step.selector)
                self._list(step.branches, self._steps)
            case CustomCall():
                self._pack("<B", _CUSTOM_CALL)
                self._string(step.target)
                self._list(step.operands, self._typed_slot)
                self._list(step.results, self._typed_slot)
                self._attributes(step.attributes)
                self._string(step.label)
            case _:
                assert_never(step)

    def _attributes(self, attributes: Mapping[str, Attribute]) -> None:
        self._pack("<I", len(attributes))
        # Handlers find their attributes by position in this order.
        for name in sorted(attributes):
            value = attributes[name]
            self._string(name)
            if isinstance(value, dict):
                self._pack("<B", _DICTIONARY)
                self._attributes(value)
            elif isinstance(value, bytes):
                self._pack("<B", _STRING)
                self._string(value)
            else:
                self._pack("<B", _ARRAY if np.ndim(value) else _SCALAR)
                self._string(value.dtype.name)
                self._blob(value.tobytes())
