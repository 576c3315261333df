"""Encodes a `Program` for the C++ core, which validates it. See docs/executable-format.md."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, assert_never

import ml_dtypes  # noqa: F401 (teaches NumPy the names of its types)
import numpy as np

from jax_tenon.executable.program import (
    ArrayType,
    Attribute,
    Branch,
    Copy,
    CustomCall,
    Launch,
    Output,
    PackCache,
    Parameter,
    Program,
    Repeat,
    Slot,
    Spread,
    Step,
    While,
    walk,
)

MAGIC = b"TENONPRG"
VERSION = 4

_ALIGNMENT = 64
_LAUNCH, _COPY, _REPEAT, _WHILE, _BRANCH, _CUSTOM_CALL = range(1, 7)
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)

_Item = TypeVar("_Item")


def encode(program: Program) -> bytes:
    return _Writer().program(program)


def decode(data: bytes) -> Program:
    """The inverse of `encode`, for bytes that it wrote or that the core has accepted."""
    return _Reader(data).program()


class _Writer:
    def __init__(self) -> None:
        # Joined once at the end, so that a large constant is copied once.
        self._parts: list[bytes] = []
        self._size = 0
        self._kernels: dict[str, int] = {}

    def program(self, program: Program) -> bytes:
        for step in walk(program.steps):
            if isinstance(step, Launch):
                self._kernels.setdefault(step.kernel, len(self._kernels))
        self._write(MAGIC)
        self._pack("<I", VERSION)
        self._string(program.name)
        self._list(program.objects, self._blob)
        self._list(list(self._kernels), self._string)
        self._list(program.slots, self._slot)
        self._list(program.parameters, self._parameter)
        self._list(program.outputs, self._output)
        self._steps(program.steps)
        self._pack("<I", program.setup_steps)
        self._pack("<2I", program.spread.replicas, program.spread.partitions)
        self._list(program.spread.parameter_shardings, self._string)
        self._list(program.spread.output_shardings, self._string)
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
        shape, order = array.shape, array.order
        logical = [shape[order.index(d)] for d in range(len(order))] or shape
        self._pack(f"<I{len(shape)}qI{len(order)}qI", len(shape), *logical, len(order), *order[::-1], slot)

    def _slot(self, slot: Slot) -> None:
        self._pack("<Q", slot.size)
        self._string(slot.label)
        self._pack("<B", (slot.constant is not None) + (slot.packs is not None))
        if slot.constant is not None:
            self._blob(slot.constant)
        if (cache := slot.packs) is not None:
            count = len(cache.sources)
            self._pack(f"<QI{count}I?", cache.bytes, count, *cache.sources, cache.is_repeated)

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
                self._pack("<3dI", step.flops, step.bytes_accessed, step.cycles, count)
                self._pack(f"<{count}I", *step.arguments)
                self._pack(f"<{count}?", *(slot not in step.read_only for slot in step.arguments))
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


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = len(MAGIC) + 4
        self._kernels: tuple[str, ...] = ()

    def program(self) -> Program:
        name, objects = self._string(), self._list(self._blob)
        self._kernels = self._list(self._string)
        slots = self._list(self._slot)
        parameters = self._list(lambda: Parameter(*self._typed_slot(), self._number("?"), self._string()))
        outputs = self._list(lambda: Output(*self._typed_slot(), self._string()))
        steps, setup_steps = self._steps(), self._number()
        spread = Spread(self._number(), self._number(), self._list(self._bytes), self._list(self._bytes))
        return Program(name, objects, slots, parameters, outputs, steps, spread, setup_steps)

    def _take(self, size: int) -> bytes:
        self._position += size
        return self._data[self._position - size : self._position]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _number(self, kind: str = "I") -> Any:
        return self._unpack(kind)[0]

    def _bytes(self) -> bytes:
        return self._take(self._number())

    def _string(self) -> str:
        return self._bytes().decode(errors="replace")

    def _blob(self) -> bytes:
        size = self._number("Q")
        self._take(-self._position % _ALIGNMENT)
        return self._take(size)

    def _list(self, read: Callable[[], _Item]) -> tuple[_Item, ...]:
        return tuple(read() for _ in range(self._number()))

    def _typed_slot(self) -> tuple[ArrayType, int]:
        element, shape = self._string(), self._unpack(f"{self._number()}q")
        order = self._unpack(f"{self._number()}q")[::-1]
        return ArrayType(element, tuple(shape[d] for d in order) or shape, order), self._number()

    def _slot(self) -> Slot:
        size, label, kind = self._number("Q"), self._string(), self._number("B")
        constant = self._blob() if kind else None
        packs = (
            PackCache(self._number("Q"), self._list(self._number), self._number("?")) if kind > 1 else None
        )
        return Slot(size, label, constant, packs)

    def _steps(self) -> tuple[Step, ...]:
        return self._list(self._step)

    def _step(self) -> Step:
        tag = self._number("B")
        if tag == _LAUNCH:
            kernel, grid, block = self._kernels[self._number()], self._unpack("3I"), self._unpack("3I")
            shared_bytes, flops, accessed, cycles, count = self._unpack("I3dI")
            arguments, written, label = self._unpack(f"{count}I"), self._unpack(f"{count}?"), self._string()
            read_only = tuple(slot for slot, writes in zip(arguments, written, strict=True) if not writes)
            costs = int(flops), int(accessed)
            return Launch(kernel, arguments, grid, block, shared_bytes, label, *costs, read_only, int(cycles))
        if tag == _COPY:
            return Copy(*self._unpack("2I"))
        if tag == _REPEAT:
            return Repeat(self._number("Q"), self._steps())
        if tag == _WHILE:
            return While(self._steps(), self._number(), self._steps())
        if tag == _BRANCH:
            return Branch(self._number(), self._list(self._steps))
        target, operands, results = self._string(), self._list(self._typed_slot), self._list(self._typed_slot)
        return CustomCall(target, operands, results, self._attributes(), self._string())

    def _attributes(self) -> dict[str, Attribute]:
        return dict(self._list(lambda: (self._string(), self._attribute())))

    def _attribute(self) -> Attribute:
        kind = self._number("B")
        if kind == _DICTIONARY:
            return self._attributes()
        if kind == _STRING:
            return self._bytes()
        element = self._string()
        values = np.frombuffer(self._blob(), element)
        return values if kind == _ARRAY else values[0]
