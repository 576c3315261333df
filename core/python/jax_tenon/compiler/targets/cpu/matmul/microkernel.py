"""The innermost matrix product: a block of the result that stays in registers."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from jax_tenon.choices.options import choose
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rounding import MATMUL_BLOCK_TERMS, OUTER_BLOCK_TERMS
from jax_tenon.compiler.graph.types import BOOL, I8, I16, I64, DType
from jax_tenon.compiler.llvm import memory, shuffles
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.function import Function, Module
from jax_tenon.compiler.llvm.runs import LongRunError
from jax_tenon.compiler.llvm.values import POINTER, Value
from jax_tenon.compiler.loops.accumulators import Accumulator, blocked_loop
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.target import CpuTarget


class Block(NamedTuple):
    dtype: DType
    rows: int
    columns: int
    group: int
    unsigned_left: bool
    is_deep: bool  # whether it sums the depth in blocks
    # For a large product, the depth strides of the left and the right factor. Known strides let the
    # loop be unrolled with no address arithmetic, which matters when the core runs a second thread.
    strides: tuple[int, ...] = ()
    unrolled_steps: int = 1
    lookahead: int = 0  # steps of the depth by which the right factor is prefetched

    @property
    def block_steps(self) -> int:
        return MATMUL_BLOCK_TERMS // self.group

    @property
    def max_depth(self) -> int:
        return self.block_steps * (OUTER_BLOCK_TERMS if self.is_deep else 1)


def register_block(target: CpuTarget, dtype: DType, group: int = 1) -> tuple[int, int]:
    """Rows and columns that fill the registers, less a row of the right operand and a broadcast."""
    machine = target.machine
    is_fused = machine.has_fma if dtype.is_float else group > 1 and machine.has_vnni
    rows = 6 if is_fused or machine.vector_registers > 16 else 4
    lanes, registers = target.lanes(dtype), machine.vector_registers
    usual = min(64 // lanes, registers // 8)
    vectors = choose("register vectors", usual, (n for n in (1, 2, 3, 4, 6) if n * lanes <= 64))
    most = min(14, (registers - 1) // vectors - 1)
    rows = choose("register rows", rows if vectors == usual else most, range(max(1, most // 2), most + 1))
    return rows, vectors * lanes


def multiply_block(context: Context, block: Block, max_depth: int, *arguments: Value) -> None:
    """Arguments: left, its row and depth strides; right, its depth stride; result, its row stride;
    the depth; and whether to add to the result. Strides count elements.
    """
    if block.dtype.is_float and max_depth > block.max_depth:
        raise LongRunError(f"a microkernel for a depth of {block.max_depth} would be given {max_depth}")
    name = (
        f"tenon_product_{block.dtype}_{block.rows}x{block.columns}x{block.group}{'u' * block.unsigned_left}"
        + "_deep" * block.is_deep
        + "".join(f"_{n}" for n in (*block.strides, block.unrolled_steps, block.lookahead)).replace("-", "m")
    )
    context.library.share(name, partial(_define, name, block))
    context.function.call(name, *arguments)


def _multiply_add(x: Value, row: Value, total: Value, block: Block) -> Value:
    dtype, group = total.dtype, block.group
    if dtype.is_float and group == 2:
        return _dot_halves(x, row, total)
    if dtype.is_float:
        return apply(Op.MUL_ADD, [x, row, total], dtype)
    if group == 1:
        return apply(Op.ADD, [apply(Op.MUL, [x, row], dtype), total], dtype)
    if group == 4 and x.function.machine.is_x86:
        return _dot_mixed_bytes(*((x, row) if block.unsigned_left else (row, x)), total)
    if group == 4:
        return _dot_bytes(x, row, total)
    # LLVM turns this into pmaddwd, and with the sum into vpdpwssd where there is one.
    products = x.splat(row.lanes).bitcast(I16).cast(dtype) * row.bitcast(I16).cast(dtype)
    even, odd = (products.shuffle(range(i, products.lanes, 2)) for i in range(2))
    return total + (even + odd)


def _dot_halves(x: Value, row: Value, total: Value) -> Value:
    """AVX-512's vdpbf16ps, which takes subnormals for zero as all our arithmetic does."""
    f, name, kind = x.function, "llvm.x86.avx512bf16.dpbf16ps.512", "<32 x bfloat>"
    before, *pairs = (shuffles.widen(y, 16, 0) for y in (total, x.splat(16), row))
    left, right = (f.effect(f"bitcast {y} to {kind}", y.dtype).text for y in pairs)
    f.module.declarations[name] = f"declare {before.type} @{name}({before.type}, {kind}, {kind})"
    after = f.effect(f"call {before.type} @{name}({before}, {kind} {left}, {kind} {right})", total.dtype, 16)
    return after.shuffle(range(row.lanes))


def _dot_mixed_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    """x86's vpdpbusd, which wraps round as a sum of int32 does."""
    f, lanes = total.function, total.lanes
    whole = f.machine.vector_bytes // 4
    operands = (shuffles.widen(y.splat(lanes), whole, 0) for y in (total, unsigned, signed))
    after = f.call_pure(f"llvm.x86.avx512.vpdpbusd.{32 * whole}", total.dtype, whole, *operands)
    return after.shuffle(range(lanes))


def _dot_bytes(x: Value, row: Value, total: Value) -> Value:
    """AArch64's sdot, one register at a time."""
    f, lanes = x.function, row.lanes
    row, total = (shuffles.widen(y, -(-lanes // 4) * 4, 0) for y in (row, total))
    name, parts = "llvm.aarch64.neon.sdot.v4i32.v16i8", []
    for start in range(0, lanes, 4):
        before, four = (y.shuffle(range(start, start + 4)) for y in (total, row))
        parts.append(f.call_pure(name, total.dtype, 4, before, four.bitcast(I8), x.splat(4).bitcast(I8)))
    return shuffles.concatenate(parts).shuffle(range(lanes))


def _define(name: str, block: Block, module: Module) -> None:
    dtype, rows, columns, group, _, _, strides, unrolled_steps, lookahead = block
    f = Function(module, name, [POINTER, I64, I64, POINTER, I64, POINTER, I64, I64, BOOL])
    left, left_row, left_depth, right, right_depth, result, result_row, depth, adds = f.parameters
    # Each total is one register, and the last of a row overlaps the one before. LLVM would carry a
    # wider vector of uneven length round the loop as scalars.
    lanes = min(columns, module.machine.vector_bytes // dtype.size)
    starts = [min(start, columns - lanes) for start in range(0, columns, lanes)]
    result_rows = [memory.advance(result, result_row * i, dtype) for i in range(rows)]
    places = [memory.advance(line, start, dtype) for line in result_rows for start in starts]
    totals = [Accumulator(Op.ADD, f.constant(0, dtype, lanes)) for _ in places]
    for line in result_rows:
        memory.prefetch(line)
    left_step, right_step = strides or (left_depth, right_depth)

    def advance(k: Value, count: int) -> None:
        lines = [
            memory.advance(memory.advance(left, left_row * i, dtype), k * left_step, dtype)
            for i in range(rows)
        ]
        first_row, sums = memory.advance(right, k * right_step, dtype), [total.get() for total in totals]
        for step in range(count):
            offsets = [step * stride for stride in strides or (0, 0)]
            for start in range(0, columns * bool(lookahead), CACHE_LINE // dtype.size):
                memory.prefetch(memory.advance(first_row, (step + lookahead) * strides[1] + start, dtype))
            row = [
                memory.load(memory.advance(first_row, offsets[1] + start, dtype), dtype, lanes)
                for start in starts
            ]
            for i, line in enumerate(lines):
                factor = memory.load(memory.advance(line, offsets[0], dtype), dtype)
                for j, part in enumerate(row, i * len(row)):
                    sums[j] = _multiply_add(factor, part, sums[j], block)
        for total, value in zip(totals, sums, strict=True):
            total.set(value, count * group)

    def repeat(begin: Value, end: Value, count: int, max_steps: int) -> None:
        blocks = [block.block_steps // count] if max_steps > block.block_steps else []
        with blocked_loop(totals, blocks, begin, end, count, max_steps // count) as k:
            advance(k, count)

    zero = f.constant(0, I64)
    unrolled = depth & -unrolled_steps if strides else zero
    if strides:
        with f.when(unrolled > 0, likely=True):
            repeat(zero, unrolled, unrolled_steps, block.max_depth)
    with f.when(unrolled < depth):
        repeat(unrolled, depth, 1, unrolled_steps - 1 if strides else block.max_depth)
    with f.when(adds):
        for place, total in zip(places, totals, strict=True):
            total.add(memory.load(place, dtype, lanes))
    for place, total in zip(places, totals, strict=True):
        memory.store(place, total.get())
    f.finish(linkage="hidden")
