"""Translates functions, one instruction at a time."""

from __future__ import annotations

import re
from collections.abc import Callable

from jax_tenon.codegen import (
    LlvmFunction,
    LlvmInstruction,
    LlvmOperand,
    llvm_functions,
    llvm_operands,
    llvm_types,
)
from jax_tenon_oneapi.translation import codes
from jax_tenon_oneapi.translation.codes import Capability, Code, Mode, Scope, Semantics
from jax_tenon_oneapi.translation.module import STORAGE_OF, Module, string

_INCOMING = re.compile(r"\[ (.+?), (%[\w.]+) \]")
_SHARED = re.compile(r"(@[\w.]+) = internal addrspace\(3\) global \[(\d+) x i32\] undef, align (\d+)")
_CALLEE = re.compile(r"@([\w.]+)\((.*)\)")
_LABEL = re.compile(r"label (%[\w.]+)")


def translate(text: str, threads: int, subgroup: int) -> bytes:
    module = Module()
    functions = list(llvm_functions(text))
    symbols = {f"@{function.name}": module.new_id() for function in functions}
    pointees = {}
    for name, words, alignment in _SHARED.findall(text):
        symbols[name], pointees[name] = module.shared_variable(int(words), int(alignment))
    for function in functions:
        _Translation(module, symbols, pointees).write(function)
        if function.is_kernel:
            _add_entry_point(module, symbols[f"@{function.name}"], function.name, threads, subgroup)
    return module.binary()


def _add_entry_point(module: Module, function: int, name: str, threads: int, subgroup: int) -> None:
    inputs = (module.built_in(*built_in) for built_in in codes.BUILT_INS.values())
    module.entry_points.add(Code.ENTRY_POINT, codes.KERNEL_MODEL, function, *string(name), *inputs)
    module.capabilities.add(Capability.SUBGROUP_DISPATCH)
    module.modes.add(Code.EXECUTION_MODE, function, Mode.LOCAL_SIZE, threads, 1, 1)
    module.modes.add(Code.EXECUTION_MODE, function, Mode.SUBGROUP_SIZE, subgroup)
    # The core has chosen where to contract to an FMA.
    module.modes.add(Code.EXECUTION_MODE, function, Mode.CONTRACTION_OFF)


class _Translation:
    """SPIR-V's pointers have types and LLVM's do not, so each is cast wherever it is used as another."""

    def __init__(self, module: Module, symbols: dict[str, int], pointees: dict[str, int]) -> None:
        self._module, self._code = module, module.code
        self._ids, self._pointees = dict(symbols), dict(pointees)

    def write(self, function: LlvmFunction) -> None:
        module, types = self._module, [x.type for x in function.parameters]
        signature = module.function_type(function.result_type, types)
        self._add(Code.FUNCTION, function.result_type, f"@{function.name}", 0, signature)
        for parameter in function.parameters:
            self._add(Code.FUNCTION_PARAMETER, parameter.type, parameter.text)
        for instruction in function.body:
            if instruction.opcode not in _HANDLERS:
                raise NotImplementedError(f"no SPIR-V for {instruction.opcode} {instruction.rest}")
            _HANDLERS[instruction.opcode](self, instruction)
        self._code.add(Code.FUNCTION_END)

    def _id(self, name: str) -> int:
        """A name may be used before it is defined. No name gets an id of its own."""
        if not name or name not in self._ids:
            self._ids[name] = self._module.new_id()
        return self._ids[name]

    def _value(self, operand: LlvmOperand) -> int:
        return (
            self._id(operand.text)
            if operand.text[0] in "%@"
            else self._module.constant(operand.type, operand.text)
        )

    def _values(self, text: str) -> list[int]:
        return list(map(self._value, llvm_operands(text)))

    def _add(self, code: int, type: str | int, result: str, *arguments: int) -> int:
        type_id, result_id = self._module.type(type) if isinstance(type, str) else type, self._id(result)
        self._code.add(code, type_id, result_id, *arguments)
        return result_id

    def _integers(self, *numbers: int) -> list[int]:
        return [self._module.constant("i32", int(number)) for number in numbers]

    # Values.

    def _pair(self, text: str) -> tuple[str, int, int]:
        """The type of two operands, which stands only before the first, and their ids."""
        first = llvm_operands(text)[0]
        second = LlvmOperand(first.type, text.rpartition(", ")[2])
        return first.type, self._value(first), self._value(second)

    def arithmetic(self, x: LlvmInstruction) -> None:
        type, left, right = self._pair(x.rest)
        self._add((codes.LOGIC if type == "i1" else codes.ARITHMETIC)[x.opcode], type, x.result, left, right)

    def compare(self, x: LlvmInstruction) -> None:
        predicate, (type, left, right) = x.rest.split()[0], self._pair(x.rest)
        if type == "i1":
            left, right = (self._number_of(truth, "i32", "") for truth in (left, right))
        self._add(codes.COMPARISONS[predicate], "i1", x.result, left, right)

    def _number_of(self, truth: int, type: str, result: str) -> int:
        return self._add(Code.SELECT, type, result, truth, *(self._module.constant(type, n) for n in (1, 0)))

    def convert(self, x: LlvmInstruction) -> None:
        source, _, type = x.rest.rpartition(" to ")
        (operand,) = llvm_operands(source)
        if operand.type == "i1":
            assert x.opcode in ("zext", "uitofp"), x
            self._number_of(self._value(operand), type, x.result)
        else:
            self._add(codes.CONVERSIONS[x.opcode], type, x.result, self._value(operand))

    def negate(self, x: LlvmInstruction) -> None:
        self._add(Code.F_NEGATE, llvm_operands(x.rest)[0].type, x.result, *self._values(x.rest))

    def select(self, x: LlvmInstruction) -> None:
        self._add(Code.SELECT, llvm_operands(x.rest)[1].type, x.result, *self._values(x.rest))

    def extract(self, x: LlvmInstruction) -> None:
        vector, position = llvm_operands(x.rest)
        element = vector.type.strip(">").split()[-1]
        self._add(Code.COMPOSITE_EXTRACT, element, x.result, self._value(vector), int(position.text))

    def insert(self, x: LlvmInstruction) -> None:
        vector, element, position = llvm_operands(x.rest)
        parts = self._value(element), self._value(vector), int(position.text)
        self._add(Code.COMPOSITE_INSERT, vector.type, x.result, *parts)

    # Memory.

    def _pointer(self, operand: LlvmOperand, type: str) -> int:
        pointee, value = self._module.type(type), self._value(operand)
        if self._pointees.get(operand.text, self._module.type("i8")) == pointee:
            return value
        return self._add(
            Code.BITCAST, self._module.pointer_type(STORAGE_OF[operand.type], pointee), "", value
        )

    def advance(self, x: LlvmInstruction) -> None:
        type, _, rest = x.rest.partition(", ")
        base, offset = llvm_operands(rest)
        self._pointees[x.result] = self._module.type(type)
        result = self._module.pointer_type(STORAGE_OF[base.type], self._module.type(type))
        self._add(Code.PTR_ACCESS_CHAIN, result, x.result, self._pointer(base, type), self._value(offset))

    def load(self, x: LlvmInstruction) -> None:
        type, address, alignment = x.rest.split(", ")
        pointer = self._pointer(llvm_operands(address)[0], type)
        self._add(Code.LOAD, type, x.result, pointer, codes.ALIGNED, int(alignment.split()[1]))

    def store(self, x: LlvmInstruction) -> None:
        (value, address), alignment = llvm_operands(x.rest), int(x.rest.split()[-1])
        pointer = self._pointer(address, value.type)
        self._code.add(Code.STORE, pointer, self._value(value), codes.ALIGNED, alignment)

    def _atomic_place(self, address: LlvmOperand, type: str) -> list[int]:
        self._module.capabilities.update([Capability.INT64_ATOMICS] * (type == "i64"))
        return [self._pointer(address, type), *self._integers(Scope.DEVICE, Semantics.RELAXED)]

    def update_atomically(self, x: LlvmInstruction) -> None:
        (address, value), name = llvm_operands(x.rest), x.rest.split()[0]
        code = Code.ATOMIC_F_ADD if name == "fadd" else codes.ATOMICS[name]
        if name == "fadd":
            is_double = value.type == "double"
            self._module.extensions.add("SPV_EXT_shader_atomic_float_add")
            self._module.capabilities.add(
                Capability.ATOMIC_FLOAT64_ADD if is_double else Capability.ATOMIC_FLOAT32_ADD
            )
        self._add(code, value.type, x.result, *self._atomic_place(address, value.type), self._value(value))

    def compare_and_swap(self, x: LlvmInstruction) -> None:
        """The result stands for the value that was found, which is all that is ever extracted."""
        address, expected, new = llvm_operands(x.rest)
        place = *self._atomic_place(address, new.type), *self._integers(Semantics.RELAXED)
        self._add(
            Code.ATOMIC_COMPARE_EXCHANGE, new.type, x.result, *place, *map(self._value, (new, expected))
        )

    def extract_found(self, x: LlvmInstruction) -> None:
        *_, pair, position = x.rest.replace(",", "").split()
        assert position == "0", x
        self._add(Code.COPY_OBJECT, llvm_types(x.rest)[0], x.result, self._id(pair))

    # Control flow.

    def label(self, x: LlvmInstruction) -> None:
        self._code.add(Code.LABEL, self._id(x.result))

    def phi(self, x: LlvmInstruction) -> None:
        type = llvm_types(x.rest)[0]
        pairs = (
            (self._value(LlvmOperand(type, value)), self._id(block))
            for value, block in _INCOMING.findall(x.rest)
        )
        self._add(Code.PHI, type, x.result, *(part for pair in pairs for part in pair))

    def branch(self, x: LlvmInstruction) -> None:
        condition, targets = self._values(x.rest), map(self._id, _LABEL.findall(x.rest))
        self._code.add(Code.BRANCH_CONDITIONAL if condition else Code.BRANCH, *condition, *targets)

    def leave(self, x: LlvmInstruction) -> None:
        result = self._values(x.rest)
        self._code.add(Code.RETURN_VALUE if result else Code.RETURN, *result)

    def call(self, x: LlvmInstruction) -> None:
        ((name, given),), type, module = _CALLEE.findall(x.rest), llvm_types(x.rest)[0], self._module
        arguments = self._values(given)
        if name.startswith("llvm."):
            intrinsic = name.split(".")[1]
            arguments = arguments[:1] if intrinsic == "ctlz" else arguments
            self._add(Code.EXT_INST, type, x.result, module.opencl, codes.INTRINSICS[intrinsic], *arguments)
        elif name in codes.BUILT_INS:
            numbers = self._add(Code.LOAD, "<3 x i64>", "", module.built_in(*codes.BUILT_INS[name]))
            self._add(
                Code.U_CONVERT, type, x.result, self._add(Code.COMPOSITE_EXTRACT, "i64", "", numbers, 0)
            )
        elif name in codes.BARRIERS:
            semantics = codes.BARRIERS[name] | Semantics.SEQUENTIALLY_CONSISTENT
            self._code.add(Code.CONTROL_BARRIER, *self._integers(Scope.WORKGROUP, Scope.WORKGROUP, semantics))
        elif name == "tenon.shuffle":
            module.capabilities.add(Capability.SUBGROUP_SHUFFLE_INTEL)
            module.extensions.add("SPV_INTEL_subgroups")
            self._add(Code.SUBGROUP_SHUFFLE_INTEL, type, x.result, *arguments)
        else:
            types = [operand.type for operand in llvm_operands(given)]
            function = self._ids.get(f"@{name}") or module.imported_function(name, type, types)
            self._add(Code.FUNCTION_CALL, type, x.result, function, *arguments)


_HANDLERS: dict[str, Callable[[_Translation, LlvmInstruction], None]] = {
    **dict.fromkeys(codes.ARITHMETIC, _Translation.arithmetic),
    **dict.fromkeys(codes.CONVERSIONS, _Translation.convert),
    **dict.fromkeys(("icmp", "fcmp"), _Translation.compare),
    "fneg": _Translation.negate,
    "select": _Translation.select,
    "extractelement": _Translation.extract,
    "insertelement": _Translation.insert,
    "getelementptr": _Translation.advance,
    "load": _Translation.load,
    "store": _Translation.store,
    "atomicrmw": _Translation.update_atomically,
    "cmpxchg": _Translation.compare_and_swap,
    "extractvalue": _Translation.extract_found,
    "label": _Translation.label,
    "phi": _Translation.phi,
    "br": _Translation.branch,
    "ret": _Translation.leave,
    "call": _Translation.call,
}
