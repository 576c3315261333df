"""Turns blocks whose arrays have buffers into the core's slots and steps."""

from __future__ import annotations

from jax_tenon import program
from jax_tenon.graph.ops import TensorType
from jax_tenon.loops.block import Alias, Block, Branch, Call, Item, Loop, Move
from jax_tenon.loops.expr import Array, Buffer
from jax_tenon.passes.generator import CodeGenerator


def array_type(type: TensorType) -> program.ArrayType:
    return program.ArrayType(type.dtype.name, type.shape)


class StepWriter:
    def __init__(self, generator: CodeGenerator) -> None:
        self._generator = generator
        self._slots: dict[Buffer, int] = {}

    def slot(self, buffer: Buffer) -> int:
        return self._slots.setdefault(buffer.final, len(self._slots))

    def slots(self) -> tuple[program.Slot, ...]:
        return tuple(program.Slot(buffer.size, buffer.label, buffer.constant) for buffer in self._slots)

    def steps(self, block: Block) -> tuple[program.Step, ...]:
        return tuple(self._step(item) for item in block.items if not isinstance(item, Alias))

    def _step(self, item: Item) -> program.Step:
        if isinstance(item, Move):
            return program.Copy(self.slot(item.source), self.slot(item.target))
        if isinstance(item, Call):
            call = item.call
            operands = self._described(call.operand_types, item.operands)
            results = self._described(call.result_types, item.writes)
            return program.CustomCall(call.target, operands, results, call.attributes, item.origin.name)
        launch = self._generator.launch(item, self.slot)
        if launch is not None:
            return launch
        if isinstance(item, Branch):
            return program.Branch(self.slot(item.selector.buffer), tuple(map(self.steps, item.blocks)))
        assert isinstance(item, Loop)
        condition, body = item.blocks
        if item.trips is not None:
            return program.Repeat(item.trips, self.steps(body))
        return program.While(self.steps(condition), self.slot(condition.results[0].buffer), self.steps(body))

    def _described(
        self, types: tuple[TensorType, ...], arrays: list[Array]
    ) -> tuple[tuple[program.ArrayType, int], ...]:
        return tuple(
            (array_type(type), self.slot(array.buffer)) for type, array in zip(types, arrays, strict=True)
        )
