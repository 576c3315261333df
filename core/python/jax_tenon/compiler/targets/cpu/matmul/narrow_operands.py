"""Suits matmuls of 8 and 16-bit types to the processor's dot instructions."""

from __future__ import annotations

from functools import partial

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import Rules
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.matmul import MAX_NEST_ROWS, is_dense, matmul_sizes
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import I8, I32, U8
from jax_tenon.compiler.llvm.machine import Machine
from jax_tenon.compiler.targets.cpu.matmul.dot_instructions import DOT_INSTRUCTIONS, instructions_for
from jax_tenon.compiler.targets.cpu.matmul.skinny import MAX_M

_MIN_CORRECTED_WORK = 1 << 17  # below this, the correction's kernel costs what the instruction saves
_MIN_PADDED_BYTES = 1 << 16


def narrow_operand_rules(machine: Machine) -> Rules:
    return {
        Op.DOT: [
            partial(pad_few_rows, machine),
            *[mix_signs] * machine.has_vnni,
            partial(pad_k_to_whole_words, machine),
        ]
    }


def pad_few_rows(machine: Machine, value: Value) -> Value | None:
    """dot(x, y)  ->  slice(dot(pad(x), y)), for two to four rows of bytes.

    Only a dense matmul gets the dot instruction, with which the zero rows take no time beside the memory.
    """
    operands, (m, n, k) = list(value.operands), matmul_sizes(value)
    is_bytes = value.dtype is I32 and all(x.dtype in (I8, U8) for x in operands)
    if not is_bytes or not 1 < min(m, n) <= MAX_NEST_ROWS or max(m, n) * k < _MIN_PADDED_BYTES:
        return None
    if not any(x.group == 4 and x.is_available(machine) for x in DOT_INSTRUCTIONS):
        return None
    side = int(n < m)
    free = a.free_axes(operands[side], value.dot_axes, side)
    axis = max(free, key=operands[side].shape.__getitem__)
    length = operands[side].shape[axis]
    operands[side] = a.pad_along(operands[side], 0, axis, 0, MAX_NEST_ROWS * length // min(m, n) + 1 - length)
    product = a.dot(operands[0], operands[1], value.dot_axes, I32)
    return a.at(product, *(slice(0, size) for size in value.shape))


def mix_signs(value: Value) -> Value | None:
    """dot(x, y)  ->  dot(x, uint8(y + 128)) - 128 sum(x) for int8, and likewise for uint8.

    vpdpbusd takes one operand of each sign. This is exact even where the sums wrap round.
    """
    operands, (batch, contracted) = list(value.operands), value.dot_axes
    dtype = operands[0].dtype
    if value.dtype is not I32 or dtype not in (I8, U8) or operands[1].dtype is not dtype:
        return None
    m, n, k = matmul_sizes(value)
    if not is_dense(value) or m * n * k < _MIN_CORRECTED_WORK:
        return None
    side = int(n < m)  # the smaller operand stays as it is, since it is also summed
    summed, free = operands[side], a.free_axes(operands[side], value.dot_axes, side)
    operands[1 - side] = a.bitcast(operands[1 - side] ^ 0x80, U8 if dtype is I8 else I8)
    kept = [*(pair[side] for pair in batch), *free]
    ordered = a.transpose(summed, [*kept, *(pair[side] for pair in contracted)])
    sums = a.reduce(Op.ADD, a.convert(ordered, I32), range(len(kept), summed.rank))
    first = value.rank - len(free) if side else len(batch)
    places = [*range(len(batch)), *range(first, first + len(free))]
    biased = a.dot(operands[0], operands[1], value.dot_axes, I32)
    return biased - a.broadcast_in(sums * (128 if dtype is I8 else -128), value.shape, places)


def pad_k_to_whole_words(machine: Machine, value: Value) -> Value | None:
    """dot(wide(x), wide(y))  ->  dot(wide(pad(x)), wide(pad(y))), so that an instruction's group divides K.

    Zeros only meet zeros, so no infinity becomes a NaN.
    """
    if not is_dense(value) or any(x.op is not Op.CONVERT for x in value.operands):
        return None
    lhs, rhs = narrow = [x.operands[0] for x in value.operands]
    instructions = instructions_for(lhs.dtype, rhs.dtype, value.dtype, machine)
    # A skinny matmul of floats streams its operand, and has no use for pairs.
    if not instructions or (value.dtype.is_float and min(matmul_sizes(value)[:2]) <= MAX_M):
        return None
    group = instructions[0].group
    pair = min(reversed(value.dot_axes.contracted), key=lambda x: -lhs.shape[x[0]] % group / lhs.shape[x[0]])
    extra = -lhs.shape[pair[0]] % group
    if not 0 < 2 * extra <= lhs.shape[pair[0]]:
        return None
    lhs, rhs = (a.convert(a.pad_along(x, 0, d, 0, extra), value.dtype) for x, d in zip(narrow, pair))
    return a.dot(lhs, rhs, value.dot_axes)
