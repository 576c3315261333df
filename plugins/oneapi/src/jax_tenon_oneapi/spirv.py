"""Reads and writes SPIR-V, and edits modules so that Intel's compilers accept them."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, replace

from jax_tenon import TenonError

MAGIC = 0x07230203
HEADER_WORDS = 5


class Op(enum.IntEnum):
    """The opcodes that are edited or looked at. All others pass through as numbers."""

    EXTENSION = 10
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_NULL = 46
    DECORATE = 71


@dataclass(frozen=True)
class Instruction:
    opcode: int
    operands: tuple[int, ...]

    def text(self, start: int = 0) -> str:
        """The string whose first word is operand `start`."""
        words = self.operands[start:]
        return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()


@dataclass(frozen=True)
class Module:
    header: tuple[int, ...]
    instructions: tuple[Instruction, ...]

    def find(self, opcode: Op) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.opcode == opcode]


def read(binary: bytes) -> Module:
    words = struct.unpack_from(f"<{len(binary) // 4}I", binary)
    if len(binary) % 4 or len(words) < HEADER_WORDS or words[0] != MAGIC:
        raise TenonError("This is not a little-endian SPIR-V module.")
    instructions = []
    position = HEADER_WORDS
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        if length == 0 or position + length > len(words):
            raise TenonError(f"The SPIR-V instruction at word {position} has a wrong length.")
        instructions.append(Instruction(opcode, words[position + 1 : position + length]))
        position += length
    return Module(words[:HEADER_WORDS], tuple(instructions))


def write(module: Module) -> bytes:
    words = list(module.header)
    for instruction in module.instructions:
        words.append((len(instruction.operands) + 1) << 16 | instruction.opcode)
        words.extend(instruction.operands)
    return struct.pack(f"<{len(words)}I", *words)


def mend(module: bytes) -> bytes:
    """An equivalent of a module from LLVM, without the forms on which Intel's compilers fail."""
    return write(spell_out_scalar_zeros(read(module)))


def spell_out_scalar_zeros(module: Module) -> Module:
    """Intel's GPU compiler aborts on an `OpConstantNull` of a scalar type."""
    booleans = {declaration.operands[0] for declaration in module.find(Op.TYPE_BOOL)}
    numbers = module.find(Op.TYPE_INT) + module.find(Op.TYPE_FLOAT)
    bits = {declaration.operands[0]: declaration.operands[1] for declaration in numbers}

    def spelled_out(instruction: Instruction) -> Instruction:
        if instruction.opcode != Op.CONSTANT_NULL:
            return instruction
        type_id = instruction.operands[0]
        if type_id in booleans:
            return Instruction(Op.CONSTANT_FALSE, instruction.operands)
        if type_id in bits:
            zero = (0, 0) if bits[type_id] == 64 else (0,)
            return Instruction(Op.CONSTANT, instruction.operands + zero)
        return instruction

    return replace(module, instructions=tuple(map(spelled_out, module.instructions)))
