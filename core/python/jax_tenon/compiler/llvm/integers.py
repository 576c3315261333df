"""The integer operations for which the machine leaves some operands undefined."""

from __future__ import annotations

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BOOL, F32, F64, I32, signed, unsigned
from jax_tenon.compiler.llvm.function import Variable
from jax_tenon.compiler.llvm.math.floats import any_lane, shift_right_logical
from jax_tenon.compiler.llvm.math.outline import out_of_line
from jax_tenon.compiler.llvm.values import Value, type_suffix


def _quotient(a: Value, b: Value) -> Value:
    """a / b, where that is defined."""
    if a.lanes == 1 or a.dtype.bits == 64:
        return a / b
    # No machine divides vectors of integers, and a float this wide truncates to the same answer.
    if a.dtype.bits == 32:
        return (a.cast(F64) / b.cast(F64)).cast(a.dtype)
    return (a.cast(F32) / b.cast(F32)).cast(I32).cast(a.dtype)


def _safe_divisor(a: Value, b: Value) -> Value:
    """One in place of a divisor that would trap."""
    traps = b.eq(0)
    if a.dtype.is_signed:
        traps |= a.eq(a.dtype.limits[0]) & b.eq(-1)
    return traps.select(1, b)


def divide(a: Value, b: Value) -> Value:
    if b.number is None:
        return b.eq(0).select(-1, _quotient(a, _safe_divisor(a, b)))
    if b.number == 0:
        return a.like(-1)
    if a.number is not None:
        size = abs(a.number) // abs(b.number)
        return a.like(size if (a.number < 0) == (b.number < 0) else -size)
    return -a if b.number == -1 else a / b


def remainder(a: Value, b: Value) -> Value:
    if b.number is None:
        return a - _quotient(a, _safe_divisor(a, b)) * b
    if b.number == 0:
        return a
    if a.number is not None:
        return a - divide(a, b) * b
    return a.like(0) if b.number == -1 else a % b


def shift(op: Op, a: Value, b: Value) -> Value:
    f, width = a.function, a.dtype.bits
    count = b.bitcast(unsigned(width))
    fills = op is Op.SHIFT_RIGHT_ARITHMETIC
    if count.number is None:
        if fills:
            return f.binary(op, a, f.intrinsic("umin", count, width - 1))
        return (count < width).select(f.binary(op, a, b), 0)
    if count.number >= width and not fills:
        return a.like(0)
    places = min(int(count.number), width - 1)
    if a.number is None:
        return f.binary(op, a, places) if places else a
    number = (signed if fills else unsigned)(width).wrap(int(a.number))
    return a.like(number << places if op is Op.SHIFT_LEFT else number >> places)


def _for_negative_exponent(base: Value, exponent: Value, result: Value) -> Value:
    """A negative power truncates to zero, unless the base is 1 or -1."""
    if not base.dtype.is_signed:
        return result
    return ((exponent < 0) & base.ne(1) & base.ne(-1)).select(0, result)


@out_of_line
def _integer_power(base: Value, exponent: Value) -> Value:
    start = (exponent < 0).select(exponent & 1, exponent) if base.dtype.is_signed else exponent
    result, square, remaining = Variable(base.like(1)), Variable(base), Variable(start)
    with base.function.forever() as go_on_if:
        bits, factor = remaining.get(), square.get()
        go_on_if(any_lane(bits.ne(0)))
        result.set(result.get() * (bits & 1).ne(0).select(factor, 1))
        square.set(factor * factor)
        remaining.set(shift_right_logical(bits, 1))
    return _for_negative_exponent(base, exponent, result.get())


def power(base: Value, exponent: Value) -> Value:
    if exponent.number is None or (exponent.number > 255 and base.number is None):
        return _integer_power(base, exponent)
    result = base.like(1)
    for bit in f"{int(exponent.number) & 1 if exponent.number < 0 else int(exponent.number):b}":
        result = result * result * base if bit == "1" else result * result
    return _for_negative_exponent(base, exponent, result)


def absolute(x: Value) -> Value:
    return (x < 0).select(-x, x) if x.dtype.is_signed else x


def population_count(x: Value) -> Value:
    if x.number is not None:
        return x.like((int(x.number) % (1 << x.dtype.bits)).bit_count())
    return x.function.intrinsic("ctpop", x)


def leading_zeros(x: Value) -> Value:
    if x.number is not None:
        return x.like(x.dtype.bits - (int(x.number) % (1 << x.dtype.bits)).bit_length())
    f = x.function
    name = f"llvm.ctlz.{type_suffix(x.dtype, x.lanes)}"
    return f.call_pure(name, x.dtype, x.lanes, x, f.constant(False, BOOL))
