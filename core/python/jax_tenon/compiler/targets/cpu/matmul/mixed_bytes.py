"""Suits int8 matmuls to vpdpbusd, which needs one operand to be unsigned."""

from __future__ import annotations

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.matmul import is_dense, matmul_sizes
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.graph.types import I8, I32, U8

MIXED_BYTES = RuleTable()

_MIN_SIDE = 32  # with a smaller M or N, the correction costs what the instruction saves


@MIXED_BYTES.on(Op.DOT)
def make_one_operand_unsigned(value: Value) -> Value | None:
    """dot(x, y)  ->  dot(x, uint8(y + 128)) - 128 sum(x), which is exact even where the sums wrap round."""
    operands, (batch, contracted) = list(value.operands), value.dot_axes
    if value.dtype is not I32 or any(x.dtype is not I8 for x in operands) or not is_dense(value):
        return None
    m, n, k = matmul_sizes(value)
    if min(m, n) < _MIN_SIDE or k % 4:
        return None
    side = int(n < m)  # the smaller operand stays signed, since it is also summed
    signed, free = operands[side], a.free_axes(operands[side], value.dot_axes, side)
    operands[1 - side] = a.bitcast(operands[1 - side] ^ -128, U8)
    kept = [*(pair[side] for pair in batch), *free]
    ordered = a.transpose(signed, [*kept, *(pair[side] for pair in contracted)])
    sums = a.reduce(Op.ADD, a.convert(ordered, I32), range(len(kept), signed.rank))
    first = value.rank - len(free) if side else len(batch)
    places = [*range(len(batch)), *range(first, first + len(free))]
    biased = a.dot(operands[0], operands[1], value.dot_axes, I32)
    return biased - a.broadcast_in(sums * 128, value.shape, places)
