"""Long products of floats, as mantissas and exponents.

A short product keeps its order. A long one is regrouped, to run in parallel, and a group alone might
overflow, as every other factor of [2, 0.5, 2, 0.5, ...] does. So the exponents are summed as integers.
"""

from __future__ import annotations

import math
from itertools import groupby

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import trace
from jax_tenon.compiler.graph.floats import frexp, ldexp, scaled_product
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, Shape, TensorType
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.graph.rounding import BLOCK_TERMS, keeps_order
from jax_tenon.compiler.graph.types import F32, F64, I64
from jax_tenon.compiler.transforms.accuracy.widening import doubled

RULES, IN_FLOAT64 = RuleTable(), RuleTable()

# So many mantissas cannot overflow. The largest, a complex one, is under 6.
_MAX_FACTORS = {F32: 32, F64: BLOCK_TERMS}
_MAX_UNSCALED = 6  # nor can so many float32 numbers in float64
_LANES = 64  # neighbours go to different groups, so that the groups are the lanes of a vector


def _is_long_product(op: Op | None, x: Value, axes: Shape) -> bool:
    is_product = op is not None and keeps_order(op, x.dtype) and not x.dtype.is_narrow
    return is_product and math.prod(x.shape[d] for d in axes) > BLOCK_TERMS


@RULES.on(Op.REDUCE)
def long_product(value: Value) -> list[Value] | None:
    """prod(m * 2^e)  ->  prod(m) * 2^sum(e)"""
    x, initial = value.operands[:2]
    if not _is_long_product(a.monoid_of(value.regions[0]), x, value.attribute):
        return None
    mantissa, exponent = scaled_product(x, value.attribute)
    if initial.splat != 1:
        first, own = frexp(initial)
        mantissa, exponent = first * mantissa, exponent + own
    return [ldexp(mantissa, exponent)]


def _merged(x: Value, axes: Shape) -> tuple[Value, list[int]]:
    """Makes one axis of each run of neighbours among the axes. Gives those, the longest first."""
    runs = [
        (inside, math.prod(x.shape[d] for d in run))
        for inside, run in groupby(range(x.rank), axes.__contains__)
    ]
    x = a.reshape(x, [length for _, length in runs])
    return x, sorted((d for d, (inside, _) in enumerate(runs) if inside), key=lambda d: -x.shape[d])


def _multiply_groups(x: Value, exponent: Value, axis: int) -> tuple[Value, Value]:
    """Shortens the axis, and keeps the product along it of x * 2^exponent."""
    length = x.shape[axis]
    groups = -(-length // _MAX_FACTORS[x.dtype.real])
    vectors = -(-groups // _LANES)
    sizes = vectors, -(-length // groups), -(-groups // vectors)
    mantissa, own = frexp(a.in_blocks(x, 1, axis, sizes))
    results = a.fold(
        [mantissa, own + a.in_blocks(exponent, 0, axis, sizes)],
        [a.full((), 1, x.dtype), a.full((), 0, I64)],
        [axis + 1],
        trace(lambda m, e, n, f: [m * n, e + f], [TensorType(x.dtype, ()), TensorType(I64, ())] * 2),
    )
    x, exponent = (a.flatten(result, axis, axis + 2) for result in results)
    return x, exponent


@RULES.on(Op.SCALED_PRODUCT)
def multiply_mantissas(value: Value) -> list[Value]:
    x, axes = _merged(value.operands[0], value.attribute)
    exponent = a.full(x.shape, 0, I64)
    for axis in axes:
        while x.shape[axis] > 1:
            x, exponent = _multiply_groups(x, exponent, axis)
    mantissa, own = frexp(x)
    return [a.reshape(y, value.types[0].shape) for y in (mantissa, exponent + own)]


@IN_FLOAT64.on(Op.SCALED_PRODUCT)
def multiply_in_float64(value: Value) -> list[Value] | None:
    """prod(x)  ->  f32(prod(f64(x))), since in any grouping each factor adds a rounding error."""
    dtype, shape = value.types[0]
    x, axes = _merged(value.operands[0], value.attribute)
    if doubled(dtype) is dtype or not axes:
        return None
    sizes = _MAX_UNSCALED, -(-x.shape[axes[0]] // _MAX_UNSCALED)
    groups = a.reduce(Op.MUL, a.in_blocks(a.convert(x, doubled(dtype)), 1, axes[0], sizes), axes[0])
    mantissa, exponent = (a.reshape(y, shape) for y in scaled_product(groups, tuple(sorted(axes))))
    return [a.convert(mantissa, dtype), exponent]


def _running_product(x: Value, axis: int) -> tuple[Value, Value]:
    """Mantissas and exponents. Each block starts from the running product of the blocks before it."""
    length, most = x.shape[axis], _MAX_FACTORS[x.dtype.real]
    count = -(-length // most)
    mantissa, exponent = frexp(a.in_blocks(x, 1, axis, (count, -(-length // count))))
    mantissa, exponent = a.scan(Op.MUL, mantissa, axis + 1), a.scan(Op.ADD, exponent, axis + 1)
    if count > 1:
        last = slice(-1, None)
        before, carried = _running_product(a.along(mantissa, axis + 1, last), axis)
        before, own = frexp(before)
        carried += own + a.scan(Op.ADD, a.along(exponent, axis + 1, last), axis)
        mantissa *= a.pad_along(before, 1, axis, 1, -1)
        exponent += a.pad_along(carried, 0, axis, 1, -1)
    return a.from_blocks(mantissa, axis, x.shape), a.from_blocks(exponent, axis, x.shape)


@RULES.on(Op.SCAN)
def long_running_product(value: Value) -> Value | None:
    """cumprod(m * 2^e)  ->  cumprod(m) * 2^cumsum(e)"""
    (x,), (axis, reverse, op, sequential) = value.operands, value.attribute
    if sequential or not _is_long_product(op, x, (axis,)):
        return None
    order = slice(None, None, -1 if reverse else 1)
    return a.along(ldexp(*_running_product(a.along(x, axis, order), axis)), axis, order)


@IN_FLOAT64.on(Op.SCAN)
def long_running_product_in_order(value: Value) -> Value | None:
    """cumprod(x)  ->  f32(cumprod(f64(x))), factor by factor, which a few cores do sooner than blocks."""
    (x,), (axis, reverse, op, sequential) = value.operands, value.attribute
    if sequential or not _is_long_product(op, x, (axis,)):
        return None
    return a.convert(a.scan(op, a.convert(x, doubled(x.dtype)), axis, reverse, sequential=True), x.dtype)
