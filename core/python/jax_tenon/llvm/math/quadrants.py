"""Writes an angle as n pi/2 + r, with |r| at most about pi/4."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from jax_tenon.graph.types import F32, F64, I64, U8, DType, Kind
from jax_tenon.llvm import memory
from jax_tenon.llvm.function import Function, Module
from jax_tenon.llvm.machine import Machine
from jax_tenon.llvm.math.floats import (
    BIAS,
    INF,
    MANTISSA,
    PI,
    ROUNDER,
    absolute,
    any_lane,
    bits_of,
    exact_sum,
    mul_add,
    pieces,
)
from jax_tenon.llvm.math.outline import include
from jax_tenon.llvm.values import POINTER, Value

# Beyond these, the inline reductions run out of digits of pi.
_LIMIT = {F32: 2.0**18, F64: 2.0**20}
_TWO_OVER_PI = float(2 / PI)
_FULL_PIECES = {F32: pieces(PI / 2, 24, 24, 24), F64: pieces(PI / 2, 53, 53, 53)}
# A product of n and 33 bits is exact even with no fused multiply-add.
_SHORT_PIECES = pieces(PI / 2, 33, 33, 33, 53)
_WIDENED_PIECES = pieces(PI / 2, 33, 53)
_I128, _I192 = (DType(f"int{n}", Kind.SIGNED, n) for n in (128, 192))


class Reduced(NamedTuple):
    quadrant: Value  # an integer whose two low bits are n's
    angle: Value
    tail: Value  # what rounding the angle lost, or zero


def _nearest(x: Value) -> tuple[Value, Value]:
    rounded = mul_add(x, _TWO_OVER_PI, ROUNDER[x.dtype])
    return bits_of(rounded), rounded - ROUNDER[x.dtype]


def _subtract(x: Value, half_pi: list[float]) -> Reduced:
    quadrant, n = _nearest(x)
    angle = x
    for piece in half_pi:
        angle = mul_add(n, -piece, angle)
    quadrant, angle = _mend_huge(x, quadrant, angle)
    return Reduced(quadrant, angle, x.like(0))


def reduce(x: Value) -> Reduced:
    if x.function.machine.has_fma:
        return _subtract(x, _FULL_PIECES[x.dtype])
    if x.dtype is F64:
        return reduce_with_tail(x)
    quadrant, angle, _ = reduce_widened(x)
    return Reduced(quadrant.cast(bits_of(x).dtype), angle.cast(F32), x.like(0))


def reduce_widened(x: Value) -> Reduced:
    """Reduces a float32 in float64."""
    return _subtract(x.cast(F64), _WIDENED_PIECES)


def reduce_with_tail(x: Value) -> Reduced:
    """Reduces a float64, and keeps what the subtractions lose."""
    quadrant, n = _nearest(x)
    first, second, third, fourth = _SHORT_PIECES
    angle, second_loss = exact_sum(mul_add(n, -first, x), n * -second)
    angle, third_loss = exact_sum(angle, n * -third)
    angle, tail = exact_sum(angle, mul_add(n, -fourth, second_loss + third_loss))
    return Reduced(*_mend_huge(x, quadrant, x.eq(0).select(x, angle), tail))


def _mend_huge(x: Value, *usual: Value) -> list[Value]:
    """Replaces the quadrant, the angle and perhaps the tail, in the lanes where x is huge."""
    f = x.function
    name, library = _huge_reduction(f.machine, x.dtype)
    include(f.module, library)

    def mend() -> list[Value]:
        block = f.allocate(f"[{4 * x.lanes} x i{x.dtype.bits}]")
        rows = [memory.advance(block, i * x.lanes, x.dtype) for i in range(1 + len(usual))]
        for row, value in zip(rows, (x, *usual), strict=True):
            memory.store(row, value)
        f.call(name, block, f.constant(x.lanes, I64))
        return [memory.load(row, value.dtype, x.lanes) for row, value in zip(rows[1:], usual, strict=True)]

    return f.rarely(any_lane(absolute(x) > _LIMIT[x.dtype]), usual, mend)


@cache
def _huge_reduction(machine: Machine, dtype: DType) -> tuple[str, Module]:
    """A function of (block, lanes). The block's rows are x, the quadrant, the angle and its tail."""
    library = Module(machine)
    f = Function(library, f"tenon.reduce_huge_angles.{dtype.name}", [POINTER, I64])
    block, lanes = f.parameters
    with f.loop(0, lanes) as lane:
        place = memory.advance(block, lane, dtype)
        x = memory.load(place, dtype)
        with f.when((absolute(x) > _LIMIT[dtype]) & (absolute(x) < INF)):
            for value in _multiply_by_two_over_pi(x):
                place = memory.advance(place, lanes, dtype)
                memory.store(place, value)
    f.finish(attributes="cold")
    return f.name, library


def _multiply_by_two_over_pi(x: Value) -> list[Value]:
    """Payne and Hanek's method: only a window of the digits of 2/pi affects x 2/pi modulo four."""
    f, dtype = x.function, x.dtype
    stored, top = MANTISSA[dtype], 2 * BIAS[dtype] + 1
    wide = _I128 if dtype is F32 else _I192
    # The table is little-endian. Its first window suits the exponent field `top`, and each
    # further byte suits a field that is less by eight.
    digits = int(2 / PI * 2 ** (top - 7 - BIAS[dtype] - stored + wide.bits - 2))
    table = digits.to_bytes(BIAS[dtype] // 8 + 1 + wide.size, "little")
    symbol = f"tenon.two_over_pi.{dtype.name}"
    text = "".join(f"\\{byte:02X}" for byte in table)
    f.module.definitions[symbol] = f'@{symbol} = internal constant [{len(table)} x i8] c"{text}"'

    bits = bits_of(x).cast(I64)
    field = bits >> stored & top
    significand = (bits & (1 << stored) - 1 | 1 << stored) << (field & 7)
    significand = (bits < 0).select(-significand, significand)
    start = memory.advance(Value(f, POINTER, 1, f"@{symbol}", 0), (top - field) >> 3, U8)
    turns = f.effect(f"load {wide.name.replace('int', 'i')}, {start}, align 1", wide) * significand.cast(wide)
    leading = (turns >> wide.bits - 64).cast(I64)
    quadrant = (leading + (1 << 61)) >> 62
    if dtype is F32:
        angle = (leading << 2).cast(F64) * float(PI / 2**65)
        return [quadrant.cast(bits_of(x).dtype), angle.cast(F32)]
    fraction = (turns >> 62).cast(_I128).cast(_I192)
    fixed = fraction * int(PI * 2**62)  # the angle times 2^191
    mask = (1 << 52) - 1
    parts = [(fixed >> 140).cast(I64), (fixed >> 88).cast(I64) & mask, (fixed >> 36).cast(I64) & mask]
    high, middle, low = (part.cast(F64) * 2.0 ** (-51 - 52 * i) for i, part in enumerate(parts))
    angle, loss = exact_sum(high, middle)
    return [quadrant, *exact_sum(angle, loss + low)]
