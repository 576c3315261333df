"""Long `prod` and `cumprod` reductions of floats, computed as mantissas and exponents.

A short product keeps its order. A long one is reassociated to run in parallel, and a partial product
might overflow where the whole does not, as the even elements of [2, 0.5, 2, 0.5, ...] do. So the
exponents are summed as integers.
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

# A product of this many mantissas cannot overflow. The largest mantissa, a complex one, is under 6.
_MAX_FACTORS = {F32: 32, F64: BLOCK_TERMS}
_MAX_UNSCALED = 6  # a product of this many float32 numbers cannot overflow float64
_LANES = 64  # neighbours go to different groups, so that the groups are the lanes of a vector


def _is_long_product(op: Op | None, x: Value, axes: Shape) -> bool:
    is_product = op is not None and keeps_order(op, x.dtype) and not x.dtype.is_narrow
    return is_product and math.prod(x.shape[d] for d in axes) > BLOCK_TERMS


@RULES.on(Op.REDUCE)
def long_product(value: Value) -> list[Value] | None:
    """prod(m * 2^e)  ->  prod(m) * 2^sum(e)"""
    x, initial = value.operands[:2]
    if not _is_long_product(a.monoid_of(value.regions[0]), x, value.axes):
        return None
    mantissa, exponent = scaled_product(x, value.axes)
    if initial.splat != 1:
        first, own = frexp(initial)
        mantissa, exponent = first * mantissa, exponent + own
    return [ldexp(mantissa, exponent)]


def _merge_axes(x: Value, axes: Shape) -> tuple[Value, list[int]]:
    """Merges adjacent reduced axes. Returns the reshaped array and its reduced axes, longest first."""
    runs = [
        (inside, math.prod(x.shape[d] for d in run))
        for inside, run in groupby(range(x.rank), axes.__contains__)
    ]
    x = a.reshape(x, [length for _, length in runs])
    return x, sorted((d for d, (inside, _) in enumerate(runs) if inside), key=lambda d: -x.shape[d])


def _multiply_groups(x: Value, exponent: Value, axis: int) -> tuple[Value, Value]:
    """One level of the tree reduction of x * 2^exponent: multiplies groups of elements along `axis`."""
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
    """scaled_product(m * 2^e)  ->  (prod(m), sum(e)), as a tree that renormalises at each level."""
    x, axes = _merge_axes(value.operands[0], value.axes)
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
    x, axes = _merge_axes(value.operands[0], value.axes)
    if doubled(dtype) is dtype or not axes:
        return None
    sizes = _MAX_UNSCALED, -(-x.shape[axes[0]] // _MAX_UNSCALED)
    groups = a.reduce(Op.MUL, a.in_blocks(a.convert(x, doubled(dtype)), 1, axes[0], sizes), axes[0])
    mantissa, exponent = (a.reshape(y, shape) for y in scaled_product(groups, tuple(sorted(axes))))
    return [a.convert(mantissa, dtype), exponent]


def _scaled_cumprod(x: Value, axis: int) -> tuple[Value, Value]:
    """A blocked cumprod, as mantissas and exponents. Each block is scaled by the product of those before."""
    length, most = x.shape[axis], _MAX_FACTORS[x.dtype.real]
    count = -(-length // most)
    mantissa, exponent = frexp(a.in_blocks(x, 1, axis, (count, -(-length // count))))
    mantissa, exponent = a.scan(Op.MUL, mantissa, axis + 1), a.scan(Op.ADD, exponent, axis + 1)
    if count > 1:
        last = slice(-1, None)
        before, carried = _scaled_cumprod(a.along(mantissa, axis + 1, last), axis)
        before, own = frexp(before)
        carried += own + a.scan(Op.ADD, a.along(exponent, axis + 1, last), axis)
        mantissa *= a.pad_along(before, 1, axis, 1, -1)
        exponent += a.pad_along(carried, 0, axis, 1, -1)
    return a.from_blocks(mantissa, axis, x.shape), a.from_blocks(exponent, axis, x.shape)


@RULES.on(Op.SCAN)
def long_cumprod(value: Value) -> Value | None:
    """cumprod(m * 2^e)  ->  cumprod(m) * 2^cumsum(e)"""
    (x,), (axis, reverse, op, sequential) = value.operands, value.scan
    if sequential or not _is_long_product(op, x, (axis,)):
        return None
    order = slice(None, None, -1 if reverse else 1)
    return a.along(ldexp(*_scaled_cumprod(a.along(x, axis, order), axis)), axis, order)


@IN_FLOAT64.on(Op.SCAN)
def long_cumprod_in_float64(value: Value) -> Value | None:
    """cumprod(x)  ->  f32(cumprod(f64(x))), sequentially, which on a few cores beats a blocked scan."""
    (x,), (axis, reverse, op, sequential) = value.operands, value.scan
    if sequential or not _is_long_product(op, x, (axis,)):
        return None
    return a.convert(a.scan(op, a.convert(x, doubled(x.dtype)), axis, reverse, sequential=True), x.dtype)
