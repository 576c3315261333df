"""Fuses a product with the sum that uses it.

This is decided here and not by LLVM, so that a value has the same bits in every kernel that
recomputes it. A product that anything else uses keeps its rounding: `x * y - max(x * y)` is never
above zero.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from jax_tenon.compiler.graph.builder import Builder, emit
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rewrite import copy_values, remake


def contract_fmas(graph: Graph) -> Graph:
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
                left, right = (x.op is Op.MUL and uses[x] == 1 for x in value.operands)
                copies[value] = _contracted(value, [copies[x] for x in value.operands], left, right)
            else:
                copy_values([value], copies)
        return builder.finish(copies[x] for x in graph.results)


def _contracted(value: Value, operands: list[Value], left: bool, right: bool) -> Value:
    x, y = operands
    subtracts = value.op is Op.SUB
    # A difference of two products is often meant to cancel exactly, as in a cross product.
    if not (left or right) or (subtracts and x.op is y.op):
        return emit(value.op, operands, *value.type)
    if left:
        return emit(Op.MUL_ADD, (*x.operands, -y if subtracts else y), *value.type)
    first, second = y.operands
    return emit(Op.MUL_ADD, (-first if subtracts else first, second, x), *value.type)
