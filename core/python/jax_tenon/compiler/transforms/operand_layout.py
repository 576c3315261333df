"""Transposes a small factor of a product ahead of time, where that makes its vectors contiguous."""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import DotAxes, Op, Pairs

LAID_OUT = "laid out"  # the attribute of a reshape whose value is kept in memory
MIN_INTERLEAVED = 4  # from this many, matrices whose batch axis is innermost are worth parting


def with_operand_laid_out(dot: Value, operands: Sequence[Value], side: int, depth_last: bool) -> Value:
    """The same product, with one factor stored by batch, depth and free axes, or with the depth last."""
    batch, contracted = ([pair[side] for pair in pairs] for pairs in dot.attribute)
    free = a.free_axes(operands[side], dot.attribute, side)
    order = batch + (free + contracted if depth_last else contracted + free)
    moved = a.transpose(operands[side], order)
    if moved.op is Op.VIEW:
        moved = emit(Op.RESHAPE, [moved], *moved.type, LAID_OUT)

    def renumbered(pairs: Pairs) -> Pairs:
        return tuple((x, order.index(y)) if side else (order.index(x), y) for x, y in pairs)

    left, right = (operands[0], moved) if side else (moved, operands[1])
    return a.dot(left, right, DotAxes(*map(renumbered, dot.attribute)), dot.dtype)
