"""Suits products of int8 to x86's instruction for four bytes, which needs one factor to be unsigned."""

from __future__ import annotations

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.matmul import is_dense, matmul_sizes
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.graph.types import I8, I32, U8

MIXED_BYTES = RuleTable()

_MIN_SIDE = 32  # with fewer rows or columns, the correction costs what the instruction saves


@MIXED_BYTES.on(Op.DOT)
def raise_one_factor(value: Value) -> Value | None:
    """x (y + 128) - 128 x is exact, even where the sums wrap round."""
    operands, (batch, contracted) = list(value.operands), value.attribute
    if value.dtype is not I32 or any(x.dtype is not I8 for x in operands) or not is_dense(value):
        return None
    rows, columns, depth = matmul_sizes(value)
    if min(rows, columns) < _MIN_SIDE or depth % 4:
        return None
    side = int(columns < rows)  # the smaller factor stays signed, since it is also summed
    signed, free = operands[side], a.free_axes(operands[side], value.attribute, side)
    operands[1 - side] = a.bitcast(operands[1 - side] ^ -128, U8)
    kept = [*(pair[side] for pair in batch), *free]
    ordered = a.transpose(signed, [*kept, *(pair[side] for pair in contracted)])
    sums = a.reduce(Op.ADD, a.convert(ordered, I32), range(len(kept), signed.rank))
    first = value.rank - len(free) if side else len(batch)
    places = [*range(len(batch)), *range(first, first + len(free))]
    return a.dot(operands[0], operands[1], value.attribute, I32) - a.broadcast_in(
        sums * 128, value.shape, places
    )
