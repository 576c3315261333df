"""Edits Triton's SPIR-V, so that Intel's compilers accept it and need no options."""

from __future__ import annotations

import itertools
import struct
from dataclasses import dataclass, replace

from jax_tenon import TenonError
from jax_tenon_oneapi.translation.codes import MAGIC, Code, Decoration
from jax_tenon_oneapi.translation.module import string

HEADER_WORDS = 5

# The parts of two extensions that only give hints.
HINT_EXTENSIONS = ("SPV_INTEL_cache_controls", "SPV_INTEL_kernel_attributes")
HINT_CAPABILITIES = (6441, 5892)  # CacheControls, KernelAttributes
HINT_EXECUTION_MODES = (5893,)  # MaxWorkgroupSize
HINT_DECORATIONS = (6442, 6443)  # CacheControlLoad, CacheControlStore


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

    def find(self, opcode: Code) -> list[Instruction]:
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


def without_hints(module: Module) -> Module:
    """Triton's cache controls and kernel attributes are unknown to older drivers, and change no result."""

    def is_hint(instruction: Instruction) -> bool:
        match instruction.opcode:
            case Code.EXTENSION:
                return instruction.text() in HINT_EXTENSIONS
            case Code.CAPABILITY:
                return instruction.operands[0] in HINT_CAPABILITIES
            case Code.EXECUTION_MODE:
                return instruction.operands[1] in HINT_EXECUTION_MODES
            case Code.DECORATE:
                return instruction.operands[1] in HINT_DECORATIONS
        return False

    return replace(module, instructions=tuple(itertools.filterfalse(is_hint, module.instructions)))


def with_variables_first(module: Module) -> Module:
    """Triton declares variables inside loops, but SPIR-V wants them at the head of their function."""
    instructions: list[Instruction] = []
    head: int | None = None
    for instruction in module.instructions:
        if instruction.opcode == Code.VARIABLE and head is not None:
            instructions.insert(head, instruction)
            head += 1
            continue
        instructions.append(instruction)
        if instruction.opcode == Code.FUNCTION:
            head = None
        elif instruction.opcode == Code.LABEL and head is None:
            head = len(instructions)
    return replace(module, instructions=tuple(instructions))


def with_large_registers(module: Module) -> Module:
    """Asks for 256 registers a thread instead of 128, at the price of half the threads.

    A build option can do the same, but would have to travel beside the module.
    """
    request = string("num-thread-per-eu 4")
    decorations = tuple(
        Instruction(Code.DECORATE, (entry.operands[1], Decoration.USER_SEMANTIC, *request))
        for entry in module.find(Code.ENTRY_POINT)
    )
    # Every kernel has a decoration already, if only on a built-in variable.
    place = module.instructions.index(module.find(Code.DECORATE)[0])
    instructions = module.instructions[:place] + decorations + module.instructions[place:]
    return replace(module, instructions=instructions)
