"""A matrix product for training in MXFP4, the 4-bit format of the OCP Microscaling specification."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

_BLOCK = 32
_HADAMARD = 16
_TYPES = ("bfloat16", "float16", "float32")
_MANTISSA = 23
_LARGEST_EXPONENT = 2  # of E2M1, whose largest number is 6
_SIGN = 8
_NAN_SCALE = 255


def mxfp4_matmul(left: ArrayLike, right: ArrayLike) -> jax.Array:
    """`jnp.matmul` of operands that are first rounded to MXFP4, in blocks of 32 along the contracted axis.

    Both gradients are MXFP4 products too, whose operands first go through a 16-point Hadamard transform.
    The factors are bfloat16, float16 or float32. Sums are in float32, and the result has the factors'
    common type. A NaN or an infinity makes every result that it takes part in NaN.
    """
    x, y = jnp.asarray(left), jnp.asarray(right)
    if x.dtype.name not in _TYPES or y.dtype.name not in _TYPES:
        raise TypeError(f"mxfp4_matmul takes bfloat16, float16 or float32, not {x.dtype} and {y.dtype}")
    problem = f"mxfp4_matmul cannot multiply the shapes {x.shape} and {y.shape}"
    if not x.ndim or not y.ndim:
        raise ValueError(f"{problem}: each needs at least one axis")
    if x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise ValueError(f"{problem}: the contracted axes differ in length")
    try:
        jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ValueError(f"{problem}: the batch axes do not broadcast") from None
    result: jax.Array = _matmul(x, y)
    return result


@jax.jit
def _matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    dtype, depth = jnp.result_type(x, y), x.shape[-1]
    if y.ndim <= 2:  # all of x's rows meet one matrix, so its gradient is one product too
        rows, columns = x.reshape(math.prod(x.shape[:-1]), depth), jnp.atleast_2d(y.T)
        return _product(rows, columns, dtype).reshape(*x.shape[:-1], *y.shape[1:])
    batch = jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    rows, columns = (jnp.broadcast_to(z, (*batch, *z.shape[-2:])) for z in (jnp.atleast_2d(x), y.mT))
    return _product(rows, columns, dtype).reshape((*batch, *x.shape[-2:-1], y.shape[-1]))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(rows: jax.Array, columns: jax.Array, dtype: Any) -> jax.Array:
    """rows[..., M, K] @ columns[..., N, K].mT"""
    if not rows.size or not columns.size:
        return jnp.zeros((*rows.shape[:-1], columns.shape[-2]), dtype)
    (x, x_scales), (y, y_scales) = quantise(_in_whole_blocks(rows)), quantise(_in_whole_blocks(columns))
    batch, depth = tuple(range(x.ndim - 2)), (x.ndim - 1,)
    total = lax.scaled_dot(
        x,
        y,
        lhs_scale=x_scales,
        rhs_scale=y_scales,
        dimension_numbers=((depth, depth), (batch, batch)),
        preferred_element_type=jnp.float32 if dtype == jnp.float16 else dtype,
    )
    return jnp.asarray(total, dtype)


def _forward(rows: jax.Array, columns: jax.Array, dtype: Any) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _product(rows, columns, dtype), (rows, columns)


def _backward(_dtype: Any, factors: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    rows, columns = factors
    return (
        _product(_hadamard(gradient), _hadamard(columns.mT), rows.dtype),
        _product(_hadamard(gradient.mT), _hadamard(rows.mT), columns.dtype),
    )


_product.defvjp(_forward, _backward)


def _in_whole_blocks(x: jax.Array) -> jax.Array:
    return jnp.pad(x.astype(jnp.float32), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _BLOCK)])


def _hadamard(x: jax.Array) -> jax.Array:
    """Spreads an outlier over 16 neighbours. It is orthonormal, so on both operands it cancels."""
    x = _in_whole_blocks(x)
    shape, span = x.shape, 1
    while span < _HADAMARD:
        pairs = x.reshape(*shape[:-1], shape[-1] // (2 * span), 2, span)
        x = pairs[..., :1, :] + pairs[..., 1:, :] * jnp.array([[1], [-1]], x.dtype)
        span *= 2
    return x.reshape(shape) * (1 / math.sqrt(_HADAMARD))


def quantise(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The E2M1 numbers and E8M0 scales of float32 blocks along the last axis."""
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // _BLOCK, _BLOCK)
    # Magnitudes order as their bits do, NaN above all, and no chip flushes an integer to zero.
    bits = lax.bitcast_convert_type(blocks, jnp.int32)
    sizes = bits & 0x7FFFFFFF
    exponent = sizes.max(-1, keepdims=True) >> _MANTISSA
    scale = jnp.maximum(exponent - _LARGEST_EXPONENT, 0)
    normal = lax.bitcast_convert_type(sizes, jnp.float32) * _power_of_two(127 - scale)
    subnormal = sizes.astype(jnp.float32) * _power_of_two(jnp.maximum(127 - 149 - scale, -126))
    scaled = jnp.where(sizes >> _MANTISSA == 0, subnormal, normal)
    codes = _code(scaled) | jnp.where(bits < 0, _SIGN, 0)
    numbers = lax.bitcast_convert_type(codes.astype(jnp.uint4), jnp.float4_e2m1fn)
    scale = jnp.where(exponent == _NAN_SCALE, _NAN_SCALE, scale)[..., 0].astype(jnp.uint8)
    return numbers.reshape(x.shape), lax.bitcast_convert_type(scale, jnp.float8_e8m0fnu)


def _code(size: jax.Array) -> jax.Array:
    """The position in 0, 0.5, 1, 1.5, 2, 3, 4, 6 of the nearest, with ties to even.

    A cast would do, but XLA may drop a cast to a narrow float that is widened again.
    """
    halves, ones, twos = (jnp.rint(size * steps) for steps in (2, 1, 0.5))
    return jnp.minimum(jnp.minimum(halves, ones + 2), jnp.minimum(twos + 4, 7)).astype(jnp.int32)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponent + 127 << _MANTISSA, jnp.float32)
