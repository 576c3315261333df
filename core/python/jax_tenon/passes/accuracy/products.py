"""Long products of floats, as mantissas and exponents.

A short product keeps its order. A long one is regrouped, to run in parallel, and a group alone might
overflow, as every other factor of [2, 0.5, 2, 0.5, ...] does. So the exponents are summed as integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from jax_tenon.graph import array as a
from jax_tenon.graph.builder import trace
from jax_tenon.graph.ir import Value
from jax_tenon.graph.ops import Op, Shape, TensorType
from jax_tenon.graph.rewrite import RuleTable
from jax_tenon.graph.rounding import BLOCK_TERMS, keeps_order
from jax_tenon.graph.types import F32, F64, I64, DType, signed
from jax_tenon.passes.accuracy.widening import doubled

RULES, IN_FLOAT64 = RuleTable(), RuleTable()

# So many mantissas cannot overflow. The largest, a complex one, is under 6.
_MAX_FACTORS = {F32: 32, F64: BLOCK_TERMS}
_MAX_UNSCALED = 6  # nor can so many float32 numbers in float64
_LANES = 64  # neighbours go to different groups, so that the groups are the lanes of a vector


def _is_long_product(value: Value) -> bool:
    x = value.operands[0]
    if value.op is Op.SCAN:
        op, length = value.attribute.op, x.shape[value.attribute.axis]
    else:
        op, length = a.monoid_of(value.regions[0]), math.prod(x.shape[d] for d in value.attribute)
    return op is not None and keeps_order(op, x.dtype) and not x.dtype.is_narrow and length > BLOCK_TERMS


def _format(dtype: DType) -> tuple[int, int]:
    """The stored bits of the mantissa, and the bias of the exponent."""
    info = np.finfo(dtype.real.numpy)
    return info.nmant, info.maxexp - 1


def _each_part(function: Callable[[Value], Value], x: Value) -> Value:
    return a.make_complex(function(a.real(x)), function(a.imag(x))) if x.dtype.is_complex else function(x)


def _clamped(exponent: Value, limit: int) -> Value:
    return a.maximum(a.minimum(exponent, limit), -limit)


def _scaled(x: Value, exponent: Value) -> Value:
    """x * 2^exponent, for the exponent of a normal number."""
    (stored, bias), real = _format(x.dtype), x.dtype.real
    power = a.bitcast(a.convert(exponent, signed(real.bits)) + bias << stored, real)
    return _each_part(lambda part: part * power, x)


def _frexp(x: Value) -> tuple[Value, Value]:
    """A mantissa near 1 and an int64 exponent. A zero, an infinity or a NaN is its own mantissa."""
    stored, bias = _format(x.dtype)
    size = a.maximum(abs(a.real(x)), abs(a.imag(x))) if x.dtype.is_complex else x
    exponent = _clamped((a.bitcast(size, signed(size.dtype.bits)) >> stored & 2 * bias + 1) - bias, bias - 1)
    return _scaled(x, -exponent), a.convert(exponent, I64)


def _ldexp(x: Value, exponent: Value) -> Value:
    """In two steps, which together reach past both ends of the range."""
    mantissa, own = _frexp(x)
    exponent = _clamped(exponent + own, 2 * (_format(x.dtype)[1] - 1))
    return _scaled(_scaled(mantissa, exponent >> 1), exponent - (exponent >> 1))


def _multiply_groups(x: Value, exponent: Value, axis: int) -> tuple[Value, Value]:
    """Shortens the axis, and keeps the product along it of x * 2^exponent."""
    length = x.shape[axis]
    groups = -(-length // _MAX_FACTORS[x.dtype.real])
    vectors = -(-groups // _LANES)
    sizes = vectors, -(-length // groups), -(-groups // vectors)
    mantissa, own = _frexp(a.in_blocks(x, 1, axis, sizes))
    results = a.fold(
        [mantissa, own + a.in_blocks(exponent, 0, axis, sizes)],
        [a.full((), 1, x.dtype), a.full((), 0, I64)],
        [axis + 1],
        trace(lambda m, e, n, f: [m * n, e + f], [TensorType(x.dtype, ()), TensorType(I64, ())] * 2),
    )
    x, exponent = (a.flatten(result, axis, axis + 2) for result in results)
    return x, exponent


def _product(x: Value, initial: Value, axes: Shape) -> Value:
    """It keeps the axes, with a length of 1."""
    exponent = a.full(x.shape, 0, I64)
    for axis in sorted(axes, key=lambda d: -x.shape[d]):
        while x.shape[axis] > 1:
            x, exponent = _multiply_groups(x, exponent, axis)
    if initial.splat != 1:
        mantissa, own = _frexp(initial)
        x, exponent = x * mantissa, exponent + own
    return _ldexp(x, exponent)


@RULES.on(Op.REDUCE)
def long_product(value: Value) -> list[Value] | None:
    """prod(m * 2^e)  ->  prod(m) * 2^sum(e)"""
    if not _is_long_product(value):
        return None
    x, initial = value.operands
    return [a.reshape(_product(x, initial, value.attribute), value.types[0].shape)]


@IN_FLOAT64.on(Op.REDUCE)
def long_product_in_float64(value: Value) -> list[Value] | None:
    """prod(x)  ->  f32(prod(f64(x))), since in any grouping each factor adds a rounding error."""
    dtype, shape = value.types[0]
    if doubled(dtype) is dtype or not _is_long_product(value):
        return None
    x, initial = (a.convert(y, doubled(dtype)) for y in value.operands)
    axis = max(value.attribute, key=lambda d: x.shape[d])
    groups = a.in_blocks(x, 1, axis, (_MAX_UNSCALED, -(-x.shape[axis] // _MAX_UNSCALED)))
    product = _product(a.reduce(Op.MUL, groups, axis), initial, value.attribute)
    return [a.convert(a.reshape(product, shape), dtype)]


def _running_product(x: Value, axis: int) -> tuple[Value, Value]:
    """Mantissas and exponents. Each block starts from the running product of the blocks before it."""
    length, most = x.shape[axis], _MAX_FACTORS[x.dtype.real]
    count = -(-length // most)
    mantissa, exponent = _frexp(a.in_blocks(x, 1, axis, (count, -(-length // count))))
    mantissa, exponent = a.scan(Op.MUL, mantissa, axis + 1), a.scan(Op.ADD, exponent, axis + 1)
    if count > 1:
        last = slice(-1, None)
        before, carried = _running_product(a.along(mantissa, axis + 1, last), axis)
        before, own = _frexp(before)
        carried += own + a.scan(Op.ADD, a.along(exponent, axis + 1, last), axis)
        mantissa *= a.pad_along(before, 1, axis, 1, -1)
        exponent += a.pad_along(carried, 0, axis, 1, -1)
    return a.from_blocks(mantissa, axis, x.shape), a.from_blocks(exponent, axis, x.shape)


@RULES.on(Op.SCAN)
def long_running_product(value: Value) -> Value | None:
    """cumprod(m * 2^e)  ->  cumprod(m) * 2^cumsum(e)"""
    if not _is_long_product(value):
        return None
    axis = value.attribute.axis
    order = slice(None, None, -1 if value.attribute.reverse else 1)
    return a.along(_ldexp(*_running_product(a.along(value.operands[0], axis, order), axis)), axis, order)


@IN_FLOAT64.on(Op.SCAN)
def long_running_product_in_float64(value: Value) -> Value | None:
    """cumprod(x)  ->  f32(cumprod(f64(x)))"""
    (x,), (axis, reverse, op, _) = value.operands, value.attribute
    if doubled(x.dtype) is x.dtype or not _is_long_product(value):
        return None
    return a.convert(a.scan(op, a.convert(x, doubled(x.dtype)), axis, reverse), x.dtype)
