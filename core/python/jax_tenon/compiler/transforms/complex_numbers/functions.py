"""Complex functions in real arithmetic. None overflows unless its result does.

Branch cuts are C's: the sign of a zero imaginary part picks the side.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.transforms.complex_numbers.pair import Pair, by_extent, select, times

_sin, _cos, _expm1, _log1p, _atan2, _fma = (
    partial(xp.elementwise, op) for op in (Op.SIN, Op.COS, Op.EXPM1, Op.LOG1P, Op.ATAN2, Op.FMA)
)


def _max_exponent(x: Value) -> int:
    return int(np.finfo(x.dtype.numpy).maxexp)


def _is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def _scale(z: Pair, function: Callable[[float], float] = float) -> Value:
    """`function(s)`, where s is a power of two such that the parts of z / s can be squared safely."""
    eighth = _max_exponent(z.re) // 8
    scale = 2.0 ** (5 * eighth)
    return by_extent(z, 2.0 ** (3 * eighth), function(scale), function(1 / scale), function(1))


def _normalised(z: Pair) -> Pair:
    """z / s, where s is `_scale(z)`."""
    return z.scaled(_scale(z, lambda s: 1 / s))


def _normalised_modulus(z: Pair) -> Value:
    w = _normalised(z)
    modulus = xp.sqrt(xp.elementwise(Op.MUL_ADD, w.re, w.re, w.im * w.im))
    return xp.where(_is_infinite(z.re) | _is_infinite(z.im), math.inf, modulus)  # even beside a NaN


def absolute(z: Pair) -> Value:
    return _normalised_modulus(z) * _scale(z)


def sign(z: Pair) -> Pair:
    modulus = _normalised_modulus(z)
    return _normalised(z).map(lambda part: xp.where(modulus.eq(0), part, part / modulus))


def sqrt(z: Pair) -> Pair:
    larger = xp.sqrt((abs(_normalised(z).re) + _normalised_modulus(z)) * 0.5) * _scale(z, math.sqrt)
    smaller = xp.where(larger.eq(0), 0, abs(z.im) / (larger + larger))
    root = select(z.re < 0, Pair(smaller, larger), Pair(larger, smaller))
    root = select(_is_infinite(z.im), z.filled(math.inf, math.inf), root)
    return Pair(root.re, xp.copy_sign(root.im, z.im))


def rsqrt(z: Pair) -> Pair:
    modulus, root = _normalised_modulus(z), sqrt(z)
    inverse = Pair(root.re / modulus, -root.im / modulus).scaled(_scale(z, lambda s: 1 / s))
    inverse = select(modulus.eq(math.inf), z.filled(0, 0), inverse)
    return Pair(xp.where(modulus.eq(0), math.inf, inverse.re), inverse.im)


def _polar(modulus: Value, angle: Value) -> Pair:
    return Pair(modulus * _cos(angle), xp.where(angle.eq(0), angle, modulus * _sin(angle)))


def cbrt(z: Pair) -> Pair:
    modulus = xp.elementwise(Op.CBRT, _normalised_modulus(z)) * _scale(z, math.cbrt)
    return _polar(modulus, _atan2(z.im, z.re) / 3)


def _nears_overflow(x: Value) -> Value:
    """Whether to compute exp(x) as exp(x / 2) twice, since exp(x) * sin(y) may fit where exp(x) does not."""
    return x > _max_exponent(x) // 2


def _exponential(op: Op, x: Value, angle: Value) -> Pair:
    halved = _nears_overflow(x)
    factor = xp.elementwise(op, xp.where(halved, x * 0.5, x))
    return _polar(factor, angle).map(lambda part: times(part, xp.where(halved, factor, 1)))


def exp(z: Pair) -> Pair:
    return _exponential(Op.EXP, z.re, z.im)


def exp2(z: Pair) -> Pair:
    return _exponential(Op.EXP2, z.re, z.im * math.log(2))


def expm1(z: Pair) -> Pair:
    whole, half_sine = exp(z), _sin(z.im * 0.5)
    near_zero = _expm1(z.re) * _cos(z.im) - 2 * half_sine * half_sine
    return Pair(xp.where(abs(z.re) < 1, near_zero, whole.re - 1), whole.im)


def _squares_plus(z: Pair, addend: Value) -> Value:
    """|z|^2 + addend by compensated summation, since the terms may nearly cancel."""
    total, errors = addend, []
    for part in (z.re, z.im):
        square = part * part
        previous, total = total, total + square
        taken = total - previous
        errors.append((previous - (total - taken)) + (square - taken) + _fma(part, part, -square))
    return total + (errors[0] + errors[1])


def _logarithm(z: Pair, norm_minus_one: Value) -> Pair:
    near_circle = (z.extent > 0.6) & (z.extent < 2)
    elsewhere = xp.log(_normalised_modulus(z)) + _scale(z, math.log)
    return Pair(xp.where(near_circle, 0.5 * _log1p(norm_minus_one), elsewhere), _atan2(z.im, z.re))


def log(z: Pair) -> Pair:
    return _logarithm(z, _squares_plus(z, z.filled(-1, 0).re))


def log2(z: Pair) -> Pair:
    return log(z).scaled(1 / math.log(2))


def log1p(z: Pair) -> Pair:
    return _logarithm(Pair(z.re + 1, z.im), _squares_plus(z, z.re + z.re))


def _times_cosh_and_sinh(a: Value, b: Value, y: Value) -> Pair:
    """a cosh(y) + i b sinh(y)."""
    halved = _nears_overflow(abs(y))
    excess = _expm1(xp.where(halved, abs(y) * 0.5, abs(y)))
    growth = excess + 1
    cosh = 0.5 * (growth + 1 / growth)
    sinh = xp.copy_sign(xp.where(halved, cosh, 0.5 * (excess + excess / growth)), y)
    return Pair(times(a, cosh), times(b, sinh)).map(lambda part: times(part, xp.where(halved, growth, 1)))


def sin(z: Pair) -> Pair:
    return _times_cosh_and_sinh(_sin(z.re), _cos(z.re), z.im)


def cos(z: Pair) -> Pair:
    return _times_cosh_and_sinh(_cos(z.re), -_sin(z.re), z.im)


def tanh(z: Pair) -> Pair:
    # (sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), with both sides times 4 exp(-2|x|).
    decay, deficit = xp.exp(-2 * abs(z.re)), _expm1(-2 * abs(z.re))
    weight = 4 * decay * _cos(z.im)
    divisor = deficit * deficit + weight * _cos(z.im)
    finite = Pair(deficit * (1 + decay) / divisor, weight * _sin(z.im) / divisor)
    result = select(_is_infinite(z.re), z.filled(1, 0), finite)
    return Pair(xp.copy_sign(result.re, z.re), result.im)


def tan(z: Pair) -> Pair:
    mirrored = tanh(Pair(z.im, z.re))
    return Pair(mirrored.im, mirrored.re)


def logistic(z: Pair) -> Pair:
    negative, one = z.re < 0, z.filled(1, 0)
    decay = exp(select(negative, z, -z))
    return select(negative, decay, one) / Pair(decay.re + 1, decay.im)


def power(z: Pair, w: Pair) -> Pair:
    logarithm, zero, one = log(z), z.filled(0, 0), z.filled(1, 0)
    angle = times(logarithm.im, w.re) + times(w.im, logarithm.re)
    general = _exponential(Op.EXP, times(w.re, logarithm.re) - w.im * logarithm.im, angle)
    # A real power does not magnify the rounding of the logarithm, and keeps exact cases exact.
    modulus = xp.elementwise(Op.POW, absolute(z), w.re)
    direct = w.im.eq(0) & (modulus < math.inf) & (modulus > 0)
    result = select(direct, _polar(modulus, angle), general)
    return select(w.eq(zero) | z.eq(one), one, select(z.eq(zero) & (w.re > 0), zero, result))


def atan2(y: Pair, x: Pair) -> Pair:
    """-i log((x + iy) / sqrt(x^2 + y^2))."""
    scale = _scale(Pair(x.extent, y.extent), lambda s: 1 / s)
    x, y = x.scaled(scale), y.scaled(scale)
    forward, backward = Pair(x.re - y.im, x.im + y.re), Pair(x.re + y.im, x.im - y.re)
    angle = log(forward / sqrt(forward * backward))
    return Pair(angle.im, -angle.re)
