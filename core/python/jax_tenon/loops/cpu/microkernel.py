"""The innermost matrix product: a block of the result that stays in registers."""

from __future__ import annotations

from functools import partial

from jax_tenon.graph.ops import Op
from jax_tenon.graph.types import BOOL, I64, DType
from jax_tenon.llvm import memory
from jax_tenon.llvm.arithmetic import apply
from jax_tenon.llvm.function import Function, Module, Variable
from jax_tenon.llvm.values import POINTER, Value
from jax_tenon.loops.cpu.context import Context
from jax_tenon.loops.cpu.target import CpuTarget


def register_block(target: CpuTarget, dtype: DType) -> tuple[int, int]:
    """Rows and columns that fill the registers, less a row of the right operand and a broadcast."""
    rows = 6 if target.machine.has_fma else 4
    return rows, min(64, target.lanes(dtype) * (target.machine.vector_registers // 8))


def multiply_block(context: Context, dtype: DType, rows: int, columns: int, *arguments: Value) -> None:
    """Arguments: left, its row and depth strides; right, its depth stride; result, its row stride;
    the depth; and whether to add to the result. Strides count elements.
    """
    name = f"tenon_product_{dtype}_{rows}x{columns}"
    context.library.share(name, partial(_define, name, dtype, rows, columns))
    context.function.call(name, *arguments)


def _define(name: str, dtype: DType, rows: int, columns: int, module: Module) -> None:
    f = Function(module, name, [POINTER, I64, I64, POINTER, I64, POINTER, I64, I64, BOOL])
    left, left_row, left_depth, right, right_depth, result, result_row, depth, adds = f.parameters
    places = [memory.advance(result, result_row * i, dtype) for i in range(rows)]
    totals = [Variable(f.constant(0, dtype, columns)) for _ in places]
    for place in places:
        memory.prefetch(place)
    with f.loop(0, depth) as k:
        row = memory.load(memory.advance(right, k * right_depth, dtype), dtype, columns)
        for i, total in enumerate(totals):
            factor = memory.load(
                memory.advance(memory.advance(left, left_row * i, dtype), k * left_depth, dtype), dtype
            )
            if dtype.is_float:
                total.set(apply(Op.MUL_ADD, [factor, row, total.get()], dtype))
            else:
                total.set(apply(Op.ADD, [apply(Op.MUL, [factor, row], dtype), total.get()], dtype))
    with f.when(adds):
        for place, total in zip(places, totals, strict=True):
            total.set(apply(Op.ADD, [memory.load(place, dtype, columns), total.get()], dtype))
    for place, total in zip(places, totals, strict=True):
        memory.store(place, total.get())
    f.finish(exported=True)
