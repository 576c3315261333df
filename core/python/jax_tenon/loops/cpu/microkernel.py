"""The innermost matrix product: a block of the result that stays in registers."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from jax_tenon.graph.ops import Op
from jax_tenon.graph.types import BOOL, I16, I64, DType
from jax_tenon.llvm import memory
from jax_tenon.llvm.arithmetic import apply
from jax_tenon.llvm.function import Function, Module, Variable
from jax_tenon.llvm.values import POINTER, Value
from jax_tenon.loops.cpu.context import Context
from jax_tenon.loops.cpu.target import CpuTarget

_PAIR_INSTRUCTIONS = frozenset({"avxvnni", "avx512vnni"})


class Block(NamedTuple):
    dtype: DType
    rows: int
    columns: int
    paired: bool


def register_block(target: CpuTarget, dtype: DType, paired: bool = False) -> tuple[int, int]:
    """Rows and columns that fill the registers, less a row of the right operand and a broadcast."""
    machine = target.machine
    is_fused = machine.has_fma if dtype.is_float else paired and bool(_PAIR_INSTRUCTIONS & machine.features)
    rows = 6 if is_fused or machine.vector_registers > 16 else 4
    return rows, min(64, target.lanes(dtype) * (machine.vector_registers // 8))


def multiply_block(context: Context, block: Block, *arguments: Value) -> None:
    """Arguments: left, its row and depth strides; right, its depth stride; result, its row stride;
    the depth; and whether to add to the result. Strides count elements.
    """
    name = f"tenon_product_{block.dtype}_{block.rows}x{block.columns}{'_paired' * block.paired}"
    context.library.share(name, partial(_define, name, block))
    context.function.call(name, *arguments)


def _multiply_add(x: Value, row: Value, total: Value, paired: bool) -> Value:
    dtype = total.dtype
    if dtype.is_float:
        return apply(Op.MUL_ADD, [x, row, total], dtype)
    if not paired:
        return apply(Op.ADD, [apply(Op.MUL, [x, row], dtype), total], dtype)
    # LLVM turns this into pmaddwd, and with the sum into vpdpwssd where there is one.
    products = x.splat(row.lanes).bitcast(I16).cast(dtype) * row.bitcast(I16).cast(dtype)
    even, odd = (products.shuffle(range(i, products.lanes, 2)) for i in range(2))
    return total + (even + odd)


def _define(name: str, block: Block, module: Module) -> None:
    dtype, rows, columns, paired = block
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
            total.set(_multiply_add(factor, row, total.get(), paired))
    with f.when(adds):
        for place, total in zip(places, totals, strict=True):
            total.set(apply(Op.ADD, [memory.load(place, dtype, columns), total.get()], dtype))
    for place, total in zip(places, totals, strict=True):
        memory.store(place, total.get())
    f.finish(exported=True)
