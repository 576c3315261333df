"""FMA contraction: fuses a multiply into the add or subtract that uses it.

This is decided here and not by LLVM, so that a value has the same bits in every kernel that recomputes
it. A multiply with other users keeps its rounding, so `x * y - max(x * y)` is never above zero.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from jax_tenon.compiler.graph.builder import Builder, emit
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import copy_values, remake


def contract_fmas(graph: Graph) -> Graph:
    """a * b + c  ->  mul_add(a, b, c), if the multiply has no other user."""
    uses = Counter(x for value in graph.values for x in value.operands)
    uses.update(graph.results)
    with Builder({}) as builder:
        copies: dict[Value, Any] = {p: builder.parameter(p.type) for p in graph.parameters}
        for value in graph.values:
            builder.origin = value.origin
            if value.op in (Op.WHILE, Op.CASE):
                regions = tuple(map(contract_fmas, value.regions))
                copies[value] = remake(value, [copies[x] for x in value.operands], regions)
            elif value.op in (Op.ADD, Op.SUB) and value.dtype.is_float:
                fuse_lhs, fuse_rhs = (x.op is Op.MUL and uses[x] == 1 for x in value.operands)
                copies[value] = _contract(value, [copies[x] for x in value.operands], fuse_lhs, fuse_rhs)
            else:
                copy_values([value], copies)
        return builder.finish(copies[x] for x in graph.results)


def _contract(value: Value, operands: list[Value], fuse_lhs: bool, fuse_rhs: bool) -> Value:
    x, y = operands
    subtracts = value.op is Op.SUB
    # a * b - c * d is often meant to cancel exactly, as in a cross product.
    if not (fuse_lhs or fuse_rhs) or (subtracts and x.op is y.op):
        return emit(value.op, operands, *value.type)
    if fuse_lhs:
        return emit(Op.MUL_ADD, (*x.operands, -y if subtracts else y), *value.type)
    first, second = y.operands
    return emit(Op.MUL_ADD, (-first if subtracts else first, second, x), *value.type)
