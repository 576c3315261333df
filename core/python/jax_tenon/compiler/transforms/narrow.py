"""Type legalisation: promotes arithmetic on narrow types, such as bf16, fp8 and int4, to wide ones.

After this pass, narrow values are only moved, selected and converted.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Graph, Value
from jax_tenon.compiler.graph.ops import ELEMENTWISE_PRIMITIVES, MONOIDS, Op
from jax_tenon.compiler.graph.rewrite import RuleTable, remake
from jax_tenon.compiler.graph.types import BOOL, F32, F64, I32, U16, DType, signed, unsigned

WIDENING = RuleTable()


def _widen(x: Value) -> Value:
    return xp.convert(x, x.dtype.wide)


@WIDENING.on(Op.NEG, Op.ABS)
def change_sign_bit(value: Value) -> Value | None:
    """-x  ->  bits(x) ^ 0x8000 and abs(x)  ->  bits(x) & 0x7FFF, for 16-bit floats."""
    if not (value.dtype.is_float and value.dtype.bits == 16):
        return None
    bits = xp.bitcast(value.operands[0], U16)
    return xp.bitcast(bits ^ 0x8000 if value.op is Op.NEG else bits & 0x7FFF, value.dtype)


@WIDENING.on(*ELEMENTWISE_PRIMITIVES - {Op.SELECT, Op.CONVERT, Op.BITCAST})
def compute_wide(value: Value) -> Value | None:
    """op(x: narrow, ...)  ->  narrow(op(wide(x), ...))"""
    dtype = value.operands[0].dtype
    if not dtype.is_narrow:
        return None
    op, spare_bits = value.op, dtype.wide.bits - dtype.bits
    x, *others = map(_widen, value.operands)
    # These see the bits that widening added, which must be what the op would shift in.
    if op in (Op.SHIFT_RIGHT_LOGICAL, Op.POPCOUNT, Op.LEADING_ZEROS):
        x &= (1 << dtype.bits) - 1
    elif op is Op.SHIFT_RIGHT_ARITHMETIC and not dtype.is_signed:
        x = xp.elementwise(op, x << spare_bits, spare_bits)
    result = xp.elementwise(op, x, *others, attribute=value.attribute)
    return xp.convert(result - spare_bits if op is Op.LEADING_ZEROS else result, value.dtype)


@WIDENING.on(Op.IOTA)
def iota_wide(value: Value) -> Value | None:
    """iota: narrow  ->  narrow(iota: f32 or i32)"""
    if not value.dtype.is_narrow:
        return None
    return xp.convert(xp.iota(value.shape, value.axis, F32 if value.dtype.is_float else I32), value.dtype)


@WIDENING.on(Op.GATHER, Op.SCATTER)
def index_wide(value: Value) -> Value | None:
    """x[i: narrow]  ->  x[wide(i)], in gathers and scatters."""
    first = 1 if value.op is Op.GATHER else 3
    starts = value.operands[first:]
    if not any(x.dtype.is_narrow for x in starts):
        return None
    result: Value = remake(value, [*value.operands[:first], *map(_widen, starts)])
    return result


@WIDENING.on(Op.REDUCE)
def reduce_wide(value: Value) -> Sequence[Value] | None:
    """reduce(x: narrow, op)  ->  narrow(reduce(wide(x), op)), if op is a monoid."""
    dtype = value.types[0].dtype
    if len(value.types) > 1 or not dtype.is_narrow or (op := _widened_monoid(value.regions[0])) is None:
        return None
    x, initial = map(_widen, value.operands)
    (reduced,) = xp.fold([x], [initial], value.axes, xp.combiner(op, dtype.wide))
    return [xp.convert(reduced, dtype)]


def _widened_monoid(region: Graph) -> Op | None:
    """The monoid that the region applies, ignoring the converts that `compute_wide` has put in it."""

    def unconverted(x: Value) -> Value:
        exact = x.op is Op.CONVERT and (x.dtype.wide is x.operands[0].dtype.wide)
        return x.operands[0] if exact else x

    result = unconverted(region.results[0])
    plain = {unconverted(x) for x in result.operands} == set(region.parameters)
    return result.op if plain and result.op in MONOIDS else None


@WIDENING.on(Op.SCAN)
def scan_wide(value: Value) -> Value | None:
    """scan(x: narrow, op)  ->  narrow(scan(wide(x), op))"""
    if not value.dtype.is_narrow:
        return None
    axis, reverse, op, _ = value.scan
    return xp.convert(xp.scan(op, _widen(value.operands[0]), axis, reverse), value.dtype)


@WIDENING.on(Op.DOT, Op.GROUPED_DOT)
def dot_in_one_type(value: Value) -> Value | None:
    """dot(lhs, rhs): R  ->  R(dot(T(lhs), T(rhs))), where T is the accumulator type."""
    lhs, rhs, *bounds = value.operands
    dtype = _accumulator_type(lhs.dtype, rhs.dtype, value.dtype)
    if lhs.dtype is rhs.dtype is value.dtype is dtype:
        return None
    operands = (xp.convert(lhs, dtype), xp.convert(rhs, dtype), *bounds)
    return xp.convert(emit(value.op, operands, dtype, value.shape, value.attribute), value.dtype)


def _accumulator_type(lhs: DType, rhs: DType, result: DType) -> DType:
    types = (lhs, rhs, result)
    bits = max(8, *(dtype.bits for dtype in types))
    # A boolean dot counts in floats, because an integer count could wrap around to zero.
    if any(dtype.is_float for dtype in types) or lhs is rhs is result is BOOL:
        return F64 if bits == 64 else F32
    return signed(bits) if result.is_signed else unsigned(bits)
