"""Gives float32 accumulators to reductions of floats of 16 bits or fewer."""

from __future__ import annotations

from collections.abc import Callable

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit, emit_tuple, trace
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import Op, TensorType
from jax_tenon.compiler.graph.rewrite import RuleTable, remake
from jax_tenon.compiler.graph.rounding import region_rounds
from jax_tenon.compiler.graph.types import C64, C128, F32, F64, DType

RULES = RuleTable()


def at_least_float32(dtype: DType) -> DType:
    return dtype.wide if dtype.is_float else dtype


def doubled(dtype: DType) -> DType:
    """The double-precision type for a single-precision one. Other types are unchanged."""
    return {F32: F64, C64: C128}.get(dtype, dtype)


def widened(region: Graph, wider: Callable[[DType], DType]) -> Graph:
    """An elementwise region with each value in a wider type."""

    def copy(*parameters: Value) -> list[Value]:
        copies = dict(zip(region.parameters, parameters, strict=True))
        for v in region.values:
            operands = [copies[x] for x in v.operands]
            if v.op is Op.CONSTANT or v.op is Op.BITCAST:  # these depend on the type's bits
                own = [a.convert(x, old.dtype) for x, old in zip(operands, v.operands, strict=True)]
                copies[v] = a.convert(remake(v, own), wider(v.dtype))
            elif v.op is Op.CONVERT:
                copies[v] = a.convert(operands[0], wider(v.dtype))
            else:
                copies[v] = emit(v.op, operands, wider(v.dtype), (), v.attribute)
        return [copies[x] for x in region.results]

    return trace(copy, [TensorType(wider(p.dtype), ()) for p in region.parameters])


@RULES.on(Op.REDUCE, Op.REDUCE_WINDOW)
def reduce_in_float32(value: Value) -> list[Value] | None:
    """reduce(x: bf16, f)  ->  bf16(reduce(f32(x), f))"""
    (region,) = value.regions
    types = tuple(TensorType(at_least_float32(dtype), shape) for dtype, shape in value.types)
    if types == value.types or not region_rounds(region):
        return None
    operands = [a.convert(x, at_least_float32(x.dtype)) for x in value.operands]
    results = emit_tuple(value.op, operands, types, value.attribute, (widened(region, at_least_float32),))
    return [a.convert(x, type.dtype) for x, type in zip(results, value.types, strict=True)]


@RULES.on(Op.SELECT_AND_SCATTER)
def overlapping_windows_in_float32(value: Value) -> Value | None:
    """select_and_scatter(x, source: bf16)  ->  bf16(select_and_scatter(x, f32(source)))"""
    (x, *scattered), (select, combine), wide = value.operands, value.regions, at_least_float32(value.dtype)
    overlaps = any(size > stride for size, stride in zip(value.sliding.sizes, value.sliding.strides))
    if wide is value.dtype or not overlaps or not region_rounds(combine):
        return None
    operands, regions = (
        (x, *(a.convert(y, wide) for y in scattered)),
        (select, widened(combine, at_least_float32)),
    )
    return a.convert(emit(value.op, operands, wide, value.shape, value.attribute, regions), value.dtype)
