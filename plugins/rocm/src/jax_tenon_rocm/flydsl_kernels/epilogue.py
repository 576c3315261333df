"""Evaluates an epilogue on vectors of float32, rounding each step to its own type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

import flydsl.expr as fx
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
