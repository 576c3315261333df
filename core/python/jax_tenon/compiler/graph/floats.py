"""`frexp` and `ldexp` on real and complex graph values, and products that cannot overflow."""

from __future__ import annotations

import numpy as np

from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit_tuple
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op, Shape, TensorType
from jax_tenon.compiler.graph.types import I64, DType, signed


def _format(dtype: DType) -> tuple[int, int]:
    """The stored bits of the mantissa, and the bias of the exponent."""
    info = np.finfo(dtype.real.numpy)
    return info.nmant, info.maxexp - 1


def _clamped(exponent: Value, limit: int) -> Value:
    return a.maximum(a.minimum(exponent, limit), -limit)


def _scaled(x: Value, exponent: Value) -> Value:
    """x * 2^exponent, where 2^exponent must be a normal number."""
    (stored, bias), real = _format(x.dtype), x.dtype.real
    power = a.bitcast(a.convert(exponent, signed(real.bits)) + bias << stored, real)
    return a.make_complex(a.real(x) * power, a.imag(x) * power) if x.dtype.is_complex else x * power


def frexp(x: Value) -> tuple[Value, Value]:
    """A mantissa near 1 and an int64 exponent. A zero, an infinity or a NaN is its own mantissa."""
    stored, bias = _format(x.dtype)
    size = a.maximum(abs(a.real(x)), abs(a.imag(x))) if x.dtype.is_complex else x
    exponent = _clamped((a.bitcast(size, signed(size.dtype.bits)) >> stored & 2 * bias + 1) - bias, bias - 1)
    return _scaled(x, -exponent), a.convert(exponent, I64)


def ldexp(x: Value, exponent: Value) -> Value:
    """x * 2^exponent. It scales in two halves, so that it can overflow and underflow fully."""
    mantissa, own = frexp(x)
    exponent = _clamped(exponent + own, 2 * (_format(x.dtype)[1] - 1))
    return _scaled(_scaled(mantissa, exponent >> 1), exponent - (exponent >> 1))


def scaled_product(x: Value, axes: Shape) -> list[Value]:
    """The product along the axes, as a mantissa and an exponent, so that it cannot overflow."""
    shape = tuple(n for d, n in enumerate(x.shape) if d not in axes)
    return emit_tuple(Op.SCALED_PRODUCT, [x], [TensorType(x.dtype, shape), TensorType(I64, shape)], axes)
