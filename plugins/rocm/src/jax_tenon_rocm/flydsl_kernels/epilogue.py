"""Evaluates an epilogue on vectors of float32, rounding each step to its own type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

import flydsl.expr as fx
import ml_dtypes
import numpy as np
from flydsl._mlir.dialects import llvm

from jax_tenon.codegen import EpilogueStep
from jax_tenon_rocm.flydsl_kernels.tracing import Value

FLOATS = {"float32": fx.Float32, "bfloat16": fx.BFloat16, "float16": fx.Float16}


def evaluate(steps: Sequence[EpilogueStep], totals: Value, operands: Sequence[Value]) -> Value:
    loaded = iter(operands)
    values: list[Value] = []
    for step in steps:
        if step.op == "total":
            value = totals
        elif step.op == "constant":
            value = fx.full_like(totals, step.number)
        elif step.op in _OPERATIONS:
            value = _OPERATIONS[step.op](*(values[index] for index in step.operands))
        else:
            value = next(loaded)
        values.append(value.to(FLOATS[step.type]).to(fx.Float32))
    return values[-1] if values else totals


def narrow(values: Value, type_name: str) -> Value:
    """An 8-bit float comes as bytes. It is rounded here, since the hardware's overflow depends on a mode."""
    if type_name in FLOATS:
        return values.to(FLOATS[type_name])
    type = getattr(ml_dtypes, type_name)
    facts = ml_dtypes.finfo(type)
    with np.errstate(invalid="ignore"):
        specials = np.array([facts.max, np.inf, np.nan, -0.0], np.float32).astype(type)
    largest, overflow, nan, negative_zero = specials.view(np.uint8).tolist()
    size, dropped = _call("fabs", values), 23 - facts.nmant
    bits = size.bitcast(fx.Int32)
    rounded = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    carrier = np.float32(2.0 ** (facts.minexp + dropped))  # whose last bit is the smallest subnormal
    subnormal = (size + float(carrier)).bitcast(fx.Int32) - int(carrier.view(np.int32))
    code = (size < 2.0**facts.minexp).select(subnormal, rounded - (126 + facts.minexp << facts.nmant))
    code = (code > largest).select(fx.full_like(code, overflow), code)
    code = (bits > 0x7F800000).select(fx.full_like(code, nan), code)
    sign = (values.bitcast(fx.Int32) >> 24) & 0x80
    return (code == 0).select(sign & negative_zero, code | sign).to(fx.Int8)


def _call(name: str, *operands: Value) -> Value:
    return fx.Vector(llvm.call_intrinsic(operands[0].type, f"llvm.{name}", list(operands), [], []))


@cache
def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """Coefficients, the highest first, for the distance from the middle of the range."""
    middle, reach = (low + high) / 2, (high - low) / 2
    sample = np.vectorize(lambda offset: function(middle + offset))
    series = np.polynomial.Chebyshev.interpolate(sample, degree, (-reach, reach))
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _approximate(function: Callable[[float], float], degree: int, low: float, high: float, x: Value) -> Value:
    offset = x - (low + high) / 2
    value, *others = (fx.full_like(x, coefficient) for coefficient in _fit(function, degree, low, high))
    for coefficient in others:
        value = _call("fma", value, offset, coefficient)
    return value


def _tanh_ratio(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc(x: float) -> float:
    return math.log(math.erfc(x))


def _tanh(x: Value) -> Value:
    size = _call("fabs", x)
    far = 1.0 - 2.0 / (_call("exp", size + size) + 1.0)
    near = x * _approximate(_tanh_ratio, 5, 0, 0.625**2, x * x)
    return (size < 0.625).select(near, _call("copysign", far, x))


def _erf(x: Value) -> Value:
    size = _call("fabs", x)
    capped = (size > 4.0).select(fx.full_like(x, 4.0), size)  # there it rounds to 1
    far = 1.0 - _call("exp", _approximate(_log_erfc, 9, 1, 4, capped))
    near = x * _approximate(_erf_ratio, 6, 0, 1, x * x)
    return (size < 1.0).select(near, _call("copysign", far, x))


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "convert": lambda x: x,
    "neg": operator.neg,
    "abs": lambda x: _call("fabs", x),
    "exp": lambda x: _call("exp", x),
    "tanh": _tanh,
    "logistic": lambda x: 1.0 / (1.0 + _call("exp", -x)),
    "erf": _erf,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": lambda x, y: _call("maximum", x, y),
    "min": lambda x, y: _call("minimum", x, y),
}
