"""Cases of the elementwise operations: every pair of edge values, and an awkward shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax_tenon.tools.conformance.case import Case, Tolerance, Type, apply, awkward_shape, covers, type_of
from jax_tenon.tools.conformance.elements import (
    BOOL,
    ELEMENTS,
    Array,
    Element,
    Operands,
    edges,
    element_of,
    part_of,
    widened,
)


class _Function(NamedTuple):
    kinds: str
    arity: int
    on_floats: Callable[..., Array] | None = None
    ulps: float = 0


def _ordered(extreme: np.ufunc) -> Callable[..., Array]:
    """NumPy does not put -0 below +0."""
    return lambda x, y: np.where(
        x == y, np.copysign(x, extreme(np.copysign(1, x), np.copysign(1, y))), extreme(x, y)
    )


_FUNCTIONS = {
    "abs": _Function("ifc", 1, np.abs),
    "add": _Function("biufc", 2, np.add),
    "and": _Function("biu", 2),
    "atan2": _Function("fc", 2, np.arctan2, 4),
    "cbrt": _Function("fc", 1, np.cbrt, 4),
    "ceil": _Function("f", 1, np.ceil),
    "cosine": _Function("fc", 1, np.cos, 4),
    "count_leading_zeros": _Function("iu", 1),
    "divide": _Function("iufc", 2, np.divide),
    "exp2": _Function("fc", 1, np.exp2, 4),
    "exponential": _Function("fc", 1, np.exp, 4),
    "exponential_minus_one": _Function("fc", 1, np.expm1, 4),
    "floor": _Function("f", 1, np.floor),
    "imag": _Function("fc", 1, np.imag),
    "log": _Function("fc", 1, np.log, 4),
    "log2": _Function("fc", 1, np.log2, 4),
    "log_plus_one": _Function("fc", 1, np.log1p, 4),
    "logistic": _Function("fc", 1, lambda x: 1 / (1 + np.exp(-x)), 4),
    "maximum": _Function("biufc", 2, _ordered(np.maximum)),
    "minimum": _Function("biufc", 2, _ordered(np.minimum)),
    "multiply": _Function("biufc", 2, np.multiply),
    "negate": _Function("iufc", 1, np.negative),
    "not": _Function("biu", 1),
    "or": _Function("biu", 2),
    "popcnt": _Function("iu", 1),
    "power": _Function("iufc", 2, np.float_power, 4),
    "real": _Function("fc", 1, np.real),
    "remainder": _Function("iuf", 2, np.fmod),
    "round_nearest_afz": _Function("f", 1, lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x)),
    "round_nearest_even": _Function("f", 1, np.rint),
    "rsqrt": _Function("fc", 1, lambda x: 1 / np.sqrt(x), 4),
    "shift_left": _Function("iu", 2),
    "shift_right_arithmetic": _Function("iu", 2),
    "shift_right_logical": _Function("iu", 2),
    "sign": _Function("ifc", 1, lambda x: np.copysign(np.sign(x), x)),
    "sine": _Function("fc", 1, np.sin, 4),
    "sqrt": _Function("fc", 1, np.sqrt),
    "subtract": _Function("iufc", 2, np.subtract),
    "tan": _Function("fc", 1, np.tan, 4),
    "tanh": _Function("fc", 1, np.tanh, 8),
    "xor": _Function("biu", 2),
}


def _quotient(x: int, y: int) -> int:
    return int(Fraction(x, y)) if y else -1


def _power(x: int, y: int) -> int:
    return pow(x, abs(y), 1 << 64) if y >= 0 or abs(x) == 1 else 0


# StableHLO leaves some of these results open, and its interpreter stops on them. JAX needs XLA's answers.
_ON_INTEGERS = {"divide": _quotient, "remainder": lambda x, y: x - y * _quotient(x, y), "power": _power}
_NOT_INTERPRETED = ("exp2", "log2")
_EXACT_ON_COMPLEX = ("add", "subtract", "negate", "real", "imag")
_COMPLEX_ULPS = 32


def _crossed(x: Operands, arity: int) -> list[Array]:
    grids = np.meshgrid(*[edges(x.element)] * arity)
    return [np.concatenate([grid.ravel(), x.ordinary(37)]) for grid in grids]


def _rounded(element: Element, exact: Array) -> Array:
    """Masks what a type without NaN cannot hold, and the ends of one without zero."""
    result = widened(element.array(exact))
    is_open = np.isnan(exact) & ~np.isnan(result)
    return np.ma.array(result, mask=is_open if element.has_zero else np.abs(exact) < 2.0**-126)


def _function_case(op: str, operands: list[Array]) -> Case:
    function, element = _FUNCTIONS[op], element_of(operands[0])
    result = part_of(element) if op in ("abs", "real", "imag") else element
    expected, ulps = None, min(function.ulps, 1) if element.bits <= 16 else function.ulps
    if element.kind in "iu" and op in _ON_INTEGERS:
        exact = np.frompyfunc(_ON_INTEGERS[op], 2, 1)(*(widened(x).astype(object) for x in operands))
        expected = [widened(element.array(exact))]
    elif function.on_floats and (
        element.is_tiny_float or op in _NOT_INTERPRETED or (op, element.kind) == ("logistic", "f")
    ):
        # The interpreter stops on a NaN that the type lacks, and rounds each step of `logistic`.
        expected = [_rounded(element, function.on_floats(*map(widened, operands)))]
    if element.kind == "c" and op not in _EXACT_ON_COMPLEX:
        ulps = _COMPLEX_ULPS
    return apply(
        op, operands, [Type(result, operands[0].shape)], expected=expected, tolerance=Tolerance(ulps)
    )


def _function(op: str, x: Operands) -> Iterator[Case]:
    arity, shape = _FUNCTIONS[op].arity, awkward_shape(x)
    if x.element.kind == "c" and op not in _EXACT_ON_COMPLEX:  # the spec gives these no edge values
        yield _function_case(op, [x.ordinary(131) for _ in range(arity)])
    else:
        yield _function_case(op, _crossed(x, arity))
    yield _function_case(op, [x.ordinary(*shape) for _ in range(arity)])


for _op, _entry in _FUNCTIONS.items():
    covers(_op, _entry.kinds)(_function)


@covers("fma", "f")
def _fma(op: str, x: Operands) -> Iterator[Case]:
    operands = [x.ordinary(131) for _ in range(3)]
    exact = [Fraction(p) * Fraction(q) + Fraction(r) for p, q, r in zip(*map(widened, operands))]
    expected = [_rounded(x.element, np.array(exact, np.float64))]
    yield apply(
        op, operands, [type_of(operands[0])], expected=expected, tolerance=Tolerance(signed_zeros=False)
    )


@covers("is_finite", "f")
def _is_finite(op: str, x: Operands) -> Iterator[Case]:
    for operand in (edges(x.element), x.mixed(*awkward_shape(x))):
        yield apply(op, [operand], [Type(BOOL, operand.shape)])


@covers("complex", "c")
def _complex(op: str, x: Operands) -> Iterator[Case]:
    for z in (edges(x.element), x.mixed(*awkward_shape(x))):
        yield apply(op, [np.array(z.real), np.array(z.imag)], [type_of(z)])


@covers("compare")
def _compare(op: str, x: Operands) -> Iterator[Case]:
    operands = _crossed(x, 2)
    result = [Type(BOOL, operands[0].shape)]
    for direction in ("EQ", "NE") if x.element.kind == "c" else ("EQ", "NE", "LT", "LE", "GT", "GE"):
        yield apply(
            op, operands, result, comparison_direction=f"#stablehlo<comparison_direction {direction}>"
        )
    if x.element.kind == "f":
        left, right = map(widened, operands)
        below = (left < right) | ((left == right) & (np.signbit(left) > np.signbit(right)))
        below |= np.isnan(right) & ~np.isnan(left)
        # The one NaN of an fnuz type has its sign bit set, so its place in the order is open.
        is_open = (np.isnan(left) | np.isnan(right)) & x.element.name.endswith("UZ")
        yield apply(
            op,
            operands,
            result,
            expected=[np.ma.array(below, mask=is_open)],
            comparison_direction="#stablehlo<comparison_direction LT>",
            compare_type="#stablehlo<comparison_type TOTALORDER>",
        )


@covers("select")
def _select(op: str, x: Operands) -> Iterator[Case]:
    for chooser, shape in (((67,), (67,)), ((), awkward_shape(x))):
        chosen = np.asarray(x.integers(chooser, 0, 1), bool)
        yield apply(op, [chosen, x.mixed(*shape), x.mixed(*shape)], [Type(x.element, shape)])


@covers("clamp")
def _clamp(op: str, x: Operands) -> Iterator[Case]:
    make = x.ordinary if x.element.kind == "c" else x.mixed
    for bounds, shape in (((131,), (131,)), ((), awkward_shape(x))):
        yield apply(op, [make(*bounds), make(*shape), make(*bounds)], [Type(x.element, shape)])


def _converted(values: Array, target: Element) -> Array:
    if values.dtype.kind == "c" and target.kind != "c":
        values = values.real
    if target.kind in "iu" and values.dtype.kind == "f":
        low, high = target.limits
        return widened(
            target.array([0 if math.isnan(x) else int(min(max(x, low), high)) for x in values.tolist()])
        )
    if target.kind in "iu":
        return widened(target.array(values.astype(object)))
    return _rounded(target, values.astype(target.wide)) if target.is_inexact else values != 0


@covers("convert")
def _convert(op: str, x: Operands) -> Iterator[Case]:
    """The row of the table is the operand's type."""
    operand = np.concatenate([edges(x.element), x.ordinary(23)])
    for target in ELEMENTS.values():
        if (x.element.kind, target.kind) != ("c", "b"):  # the spec and XLA differ on the imaginary part
            yield apply(
                op, [operand], [Type(target, operand.shape)], expected=[_converted(widened(operand), target)]
            )


@covers("bitcast_convert", "iuf")
def _bitcast(op: str, x: Operands) -> Iterator[Case]:
    bits = x.element.bits
    for target in (ELEMENTS[f"ui{n}"] for n in (bits // 2, bits, bits * 2) if f"ui{n}" in ELEMENTS):
        operand = x.ordinary(13, 2)
        shape = (13, 2, 2)[: 2 + (target.bits < bits) - (target.bits > bits)]
        yield apply(op, [operand], [Type(target, shape)])
    yield apply(op, [x.ordinary(7).view(ELEMENTS[f"ui{bits}"].dtype)], [Type(x.element, (7,))])


@covers("reduce_precision", "f")
def _reduce_precision(op: str, x: Operands) -> Iterator[Case]:
    operand, info = _crossed(x, 1)[0], ml_dtypes.finfo(x.element.dtype)
    # With fewer exponent bits a result may be an infinity or a zero, which not every tiny type has.
    formats = [(info.nexp, info.nmant)] if x.element.is_tiny_float else [(5, 10), (8, 7), (4, 3), (2, 1)]
    for exponent, mantissa in formats:
        yield apply(
            op,
            [operand],
            [type_of(operand)],
            exponent_bits=f"{exponent} : i32",
            mantissa_bits=f"{mantissa} : i32",
        )
