"""Conversions between all pairs of types, against rounding that is done by search in a table."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest
from elementwise_runner import MACHINES, Kernel
from operands import assert_same, every_value, flushed, values

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BF16, BOOL, BY_NAME, F16, F32, F64, I4, I8, I32, TOKEN, U4, U8
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.function import Function, Module

# Older versions of ml_dtypes have no int1.
TYPES = [
    t
    for t in BY_NAME.values()
    if not t.is_complex and t is not TOKEN and (hasattr(ml_dtypes, t.name) or hasattr(np, t.name))
]
NARROW_FLOATS = [t for t in TYPES if t.is_float and t.is_narrow]
E8M0 = BY_NAME["float8_e8m0fnu"]
EXACT = np.longdouble  # holds every value of every type

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@cache
def ladder(dtype):
    """The finite sizes in order, and one more step, at which the type overflows."""
    numbers = every_value(dtype).astype(np.float64)
    steps = np.unique(np.abs(numbers[np.isfinite(numbers)]))
    # The top two differ by the last place, except in the type with no mantissa.
    return np.append(steps, 2 * steps[-1] - (0 if dtype is E8M0 else steps[-2])).astype(EXACT)


def round_to_narrow(exact, dtype):
    steps, size = ladder(dtype), np.abs(exact)
    above = np.searchsorted(steps, size).clip(1, len(steps) - 1)
    middle = (steps[above - 1] + steps[above]) / 2
    up = (size > middle) | (size == middle) & ((above % 2 == 0) | (dtype is E8M0))
    index = above - 1 + up
    rounded = np.copysign(np.where(index == len(steps) - 1, np.inf, steps[index]), exact)
    if dtype is E8M0:
        rounded[exact == 0] = np.nan
    rounded[np.isnan(exact)] = np.nan
    # What is left to ml_dtypes is how to write a number that it holds, an overflow or a NaN.
    return rounded.astype(np.float32).astype(dtype.numpy)


def expected(x, source, target):
    exact = (x.astype(np.float64 if source.is_float else np.int8) if source.is_narrow else x).astype(EXACT)
    if target is source:
        return x
    if source is BF16 and target in (F64, BOOL):  # by way of a subnormal float32
        exact = flushed(x.astype(np.float32)).astype(EXACT)
    if target is BOOL:
        return exact != 0
    if target.is_float and target.is_narrow:
        return round_to_narrow(exact, target)
    if target.is_float:
        return flushed(exact.astype(target.numpy)) if source is F64 else exact.astype(target.numpy)
    if source.is_float:
        whole = np.nan_to_num(exact, nan=0).clip(*map(EXACT, target.limits)).astype(target.wide.numpy)
    else:
        whole = x.astype(source.wide.numpy).astype(target.wide.numpy)
    return (whole.view(U8.numpy) & (1 << target.bits) - 1).view(target.numpy) if target.is_narrow else whole


def operands(source):
    """With the ties of every narrower type, and their neighbours."""
    x = values(source)
    if source.bits <= 16:
        return x
    ties = [((ladder(t)[1:] + ladder(t)[:-1]) / 2)[:: 37 if t.bits == 16 else 1] for t in NARROW_FLOATS]
    ends = [np.array([t.limits[0], t.limits[1] + 1], EXACT) for t in TYPES if t.is_integer]
    points = np.concatenate([*ties, *ends, 2.0 ** np.arange(24, 64) * (1 + 2.0**-24)])
    points = np.concatenate([points, -points])
    if source.is_float:
        points = points.astype(source.numpy)
        return flushed(
            np.concatenate([x, points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
        )
    points = points[(points > source.limits[0]) & (points < source.limits[1])].astype(source.numpy)
    return np.concatenate([x, points - 1, points, points + 1])


@cache
def cases(source):
    x = operands(source)
    return x, [expected(x, source, target) for target in TYPES]


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_conversion(machine, source):
    x, wanted = cases(source)
    for lanes in (1, 8):
        kernel = Kernel(machine, lanes, [source], lambda a: [apply(Op.CONVERT, [a], t) for t in TYPES])
        for target, got, want in zip(TYPES, kernel(x), wanted):
            assert_same(got, want, f"{target} in {lanes} lanes", x)


def test_narrowing_float32_matches_ml_dtypes(machine):
    x = np.concatenate([operands(F32), np.array([1e-40, -1e-40, 0.7 * 2**-126, 0.8 * 2**-126], np.float32)])
    x = x[~np.isnan(x)]
    kernel = Kernel(machine, 7, [F32], lambda a: [apply(Op.CONVERT, [a], t) for t in NARROW_FLOATS])
    for target, got in zip(NARROW_FLOATS, kernel(x)):
        assert_same(got, x.astype(target.numpy), target, x)


@pytest.mark.parametrize("source", [t for t in TYPES if t.is_narrow and t.bits < 8], ids=str)
def test_spare_bits_are_ignored(machine, source):
    kernel = Kernel(machine, 8, [source], lambda a: [apply(Op.CONVERT, [a], F32)])
    noisy = every_value(U8)
    clean = (noisy & (1 << source.bits) - 1).view(source.numpy)
    assert_same(kernel(noisy)[0], clean.astype(np.float32), source, noisy)


@pytest.mark.parametrize(("source", "target"), [(F32, I32), (BF16, F16), (I4, U4), (I8, E8M0)], ids=str)
def test_bitcast(machine, source, target):
    x = values(source)
    (got,) = Kernel(machine, 5, [source], lambda a: [apply(Op.BITCAST, [a], target)])(x)
    assert got.tobytes() == x.tobytes()


def test_constants_stay_known():
    f = Function(Module(MACHINES["baseline"]), "f", [])
    assert apply(Op.CONVERT, [f.constant(0xC000, BF16)], F32).number == -2
    assert apply(Op.CONVERT, [f.constant(15, I4)], I32).number == -1
    assert apply(Op.CONVERT, [f.constant(-3, I32)], U8).number == 253
    assert apply(Op.CONVERT, [f.constant(-3, I32)], BOOL).number == 1
    assert apply(Op.CONVERT, [f.constant(True, BOOL)], F64).number == 1
