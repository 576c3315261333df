"""What kernels share: control flow, LDS and buffers. Like them, it is imported only in the child process.

Kernels are traced as plain Python, so `for` and `if` run at compile time. What changes in a `loop` or
a `when` lives in a register tensor, which FlyDSL turns into values.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import flydsl.expr as fx
from flydsl._mlir import ir
from flydsl._mlir.dialects import llvm, scf

Value: TypeAlias = Any  # a number, vector, pointer or tensor of FlyDSL's

OUTSIDE = 0x7FFF0000  # an offset in bytes that is beyond any buffer


@contextmanager
def loop(start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    operation = scf.ForOp(*(fx.Int32(bound).ir_value() for bound in (start, stop, step)))
    with ir.InsertionPoint(operation.body):
        yield fx.Int32(operation.induction_variable)
        scf.YieldOp([])


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(fx.Boolean(condition).ir_value()).then_block):
        yield
        scf.YieldOp([])


def registers(count: int, type: Value) -> Value:
    return fx.make_rmem_tensor(count, type)


def shared(type: Value, count: int) -> Value:
    """A pointer to a new array in LDS."""
    sizes = {"allocBytes": count * type.width // 8, "allocAlign": 1024}
    attributes = {name: ir.IntegerAttr.get(fx.Int64.ir_type, size) for name, size in sizes.items()}
    pointer = fx.PointerType.get(type.ir_type, fx.AddressSpace.Shared, 16)
    return fx.make_ptr(pointer, [], dict_attrs=ir.DictAttr.get(attributes))


def buffer(pointer: Value, type: Value, first: Value, count: Value) -> Value:
    """A pointer to `count` elements from `first` on. Beyond them, loads give zero and stores do nothing."""
    size = type.width // 8
    start = fx.recast_iter(type, pointer) + fx.Int64(first)
    return fx.rocdl.make_buffer_ptr(start, num_records_bytes=fx.Int64(count) * size)


def intrinsic(name: str, type: Value, *operands: Value) -> Value:
    """`fx.exp` and its kin call ROCm's device libraries, which a user need not have. Use this."""
    return type(llvm.call_intrinsic(type.ir_type, name, [value.ir_value() for value in operands], [], []))


def uniform(value: Value) -> Value:
    """Moves an Int32 that is the same in all lanes to a scalar register."""
    return fx.Int32(fx.rocdl.readfirstlane(fx.Int32.ir_type, value.ir_value()))


def opaque(value: Value) -> Value:
    """The same Int32, in a vector register. LLVM cannot see how it was made, and so keeps it whole."""
    return fx.Int32(llvm.inline_asm(fx.Int32.ir_type, [value.ir_value()], "", "=v,0"))
