"""A SPIR-V module that is being written: its sections, and each type and constant once."""

from __future__ import annotations

import struct
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from jax_tenon_oneapi.translation.codes import MAGIC, Capability, Code, Decoration, Storage

_VERSION_1_2 = 0x10200
_PHYSICAL_64, _OPENCL = 2, 2
_IMPORT = 1
_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_CAPABILITIES = {
    "i8": Capability.INT8,
    "i16": Capability.INT16,
    "i64": Capability.INT64,
    "half": Capability.FLOAT16,
    "double": Capability.FLOAT64,
}
STORAGE_OF = {"ptr addrspace(1)": Storage.CROSS_WORKGROUP, "ptr addrspace(3)": Storage.WORKGROUP}


class Section(list[int]):
    def add(self, code: int, *operands: int) -> None:
        self.append(len(operands) + 1 << 16 | code)
        self.extend(operands)


def string(text: str) -> tuple[int, ...]:
    count = len(text) // 4 + 1
    return struct.unpack(f"<{count}I", text.encode().ljust(4 * count, b"\0"))


def _vector(type: str) -> tuple[int, str]:
    count, _, element = type.strip("<>").partition(" x ")
    return int(count), element


class Module:
    """Types are named as LLVM names them. A pointer points to bytes unless it says otherwise."""

    def __init__(self) -> None:
        self.capabilities = {Capability.ADDRESSES, Capability.KERNEL, Capability.LINKAGE}
        self.extensions: set[str] = set()
        self.entry_points, self.modes, self.decorations = Section(), Section(), Section()
        self.imports, self.globals, self.declarations, self.code = Section(), Section(), Section(), Section()
        self._bound = 1
        self._known: dict[Hashable, int] = {}

    def binary(self) -> bytes:
        head = Section([MAGIC, _VERSION_1_2, 0, self._bound, 0])
        for capability in sorted(self.capabilities):
            head.add(Code.CAPABILITY, capability)
        for extension in sorted(self.extensions):
            head.add(Code.EXTENSION, *string(extension))
        head += self.imports
        head.add(Code.MEMORY_MODEL, _PHYSICAL_64, _OPENCL)
        words = head + self.entry_points + self.modes + self.decorations + self.globals + self.declarations
        return np.array(words + self.code, "<u4").tobytes()

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    @cached_property
    def opencl(self) -> int:
        """The id of OpenCL's built-in functions."""
        self.imports.add(Code.EXT_INST_IMPORT, result := self.new_id(), *string("OpenCL.std"))
        return result

    # Types.

    def _declare_type(self, code: Code, *operands: int) -> int:
        if (code, operands) not in self._known:
            self._known[code, operands] = self.new_id()
            self.globals.add(code, self._known[code, operands], *operands)
        return self._known[code, operands]

    def type(self, name: str) -> int:
        if name not in self._known:
            self._known[name] = self._new_type(name)
        return self._known[name]

    def _new_type(self, name: str) -> int:
        if name in _CAPABILITIES:
            self.capabilities.add(_CAPABILITIES[name])
        if name in STORAGE_OF:
            return self.pointer_type(STORAGE_OF[name], self.type("i8"))
        if name.startswith("<"):
            count, element = _vector(name)
            self.capabilities.update([Capability.VECTOR16] * (count > 4))
            return self._declare_type(Code.TYPE_VECTOR, self.type(element), count)
        if name in _FLOAT_BITS:
            return self._declare_type(Code.TYPE_FLOAT, _FLOAT_BITS[name])
        if name in ("void", "i1"):
            return self._declare_type(Code.TYPE_VOID if name == "void" else Code.TYPE_BOOL)
        return self._declare_type(Code.TYPE_INT, int(name[1:]), 0)

    def pointer_type(self, storage: Storage, pointee: int) -> int:
        return self._declare_type(Code.TYPE_POINTER, storage, pointee)

    def function_type(self, result: str, parameters: list[str]) -> int:
        return self._declare_type(Code.TYPE_FUNCTION, *map(self.type, [result, *parameters]))

    # Constants.

    def constant(self, type: str, text: str | int) -> int:
        key = type, str(text)
        if key not in self._known:
            code, words = self._encode(*key)
            self._known[key] = self.new_id()
            self.globals.add(code, self.type(type), self._known[key], *words)
        return self._known[key]

    def _encode(self, type: str, text: str) -> tuple[Code, list[int]]:
        """Never `OpConstantNull`: Intel's GPU compiler aborts on one of a scalar type."""
        if text in ("poison", "undef"):
            return Code.UNDEF, []
        if type.startswith("<"):
            count, element = _vector(type)
            number = "0" if text == "zeroinitializer" else text.removesuffix(")").split()[-1]
            return Code.CONSTANT_COMPOSITE, [self.constant(element, number)] * count
        if type == "i1":
            return Code.CONSTANT_TRUE if text == "true" else Code.CONSTANT_FALSE, []
        width = _FLOAT_BITS.get(type) or int(type[1:])
        bits = _float_bits(text, width) if type in _FLOAT_BITS else int(text) % (1 << width)
        return Code.CONSTANT, [bits & 0xFFFFFFFF, bits >> 32][: 1 + (width == 64)]

    # Variables and functions from outside.

    def shared_variable(self, words: int, alignment: int) -> tuple[int, int]:
        """The variable, and the type that it points to."""
        array = self._declare_type(Code.TYPE_ARRAY, self.type("i32"), self.constant("i32", words))
        pointer, variable = self.pointer_type(Storage.WORKGROUP, array), self.new_id()
        self.globals.add(Code.VARIABLE, pointer, variable, Storage.WORKGROUP)
        self.decorations.add(Code.DECORATE, variable, Decoration.ALIGNMENT, alignment)
        return variable, array

    def built_in(self, name: str, number: int) -> int:
        """A variable that holds three 64-bit numbers, one for each dimension of the grid."""
        if name not in self._known:
            pointer = self.pointer_type(Storage.INPUT, self.type("<3 x i64>"))
            variable = self._import(name)
            self.globals.add(Code.VARIABLE, pointer, variable, Storage.INPUT)
            self.decorations.add(Code.DECORATE, variable, Decoration.BUILT_IN, number)
            self.decorations.add(Code.DECORATE, variable, Decoration.CONSTANT)
        return self._known[name]

    def imported_function(self, name: str, result: str, parameters: list[str]) -> int:
        if name not in self._known:
            signature = self.function_type(result, parameters)
            self.declarations.add(Code.FUNCTION, self.type(result), self._import(name), 0, signature)
            for parameter in parameters:
                self.declarations.add(Code.FUNCTION_PARAMETER, self.type(parameter), self.new_id())
            self.declarations.add(Code.FUNCTION_END)
        return self._known[name]

    def _import(self, name: str) -> int:
        self._known[name] = self.new_id()
        self.decorations.add(Code.DECORATE, self._known[name], Decoration.LINKAGE, *string(name), _IMPORT)
        return self._known[name]


def _float_bits(text: str, width: int) -> int:
    """LLVM writes a half's own bits, and any other float as a double, in decimal or as its bits."""
    if text.startswith("0xH"):
        return int(text[3:], 16)
    double = np.uint64(int(text, 16)).view(np.float64) if text.startswith("0x") else np.float64(text)
    with np.errstate(invalid="ignore"):
        return int(double.astype(f"f{width // 8}").view(f"u{width // 8}"))
