"""Operations with exact results, against Python's integers and NumPy's floats."""

from fractions import Fraction

import numpy as np
import pytest
from elementwise_runner import MACHINES, Kernel
from operands import all_pairs, assert_same, flushed, special_floats, special_integers, values

from jax_tenon.compiler.graph.ops import COMPARISONS, Op
from jax_tenon.compiler.graph.types import BF16, BOOL, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.function import Function, Module

INTEGERS = I8, U8, I16, U16, I32, U32, I64, U64


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def integer_power(a, b, n):
    return pow(a, abs(b), 1 << n) if b >= 0 or abs(a) == 1 else 0


# Each takes the operands and the width. The result is then wrapped.
BINARY = {
    Op.ADD: lambda a, b, n: a + b,
    Op.SUB: lambda a, b, n: a - b,
    Op.MUL: lambda a, b, n: a * b,
    Op.DIV: lambda a, b, n: quotient(a, b) if b else -1,
    Op.REM: lambda a, b, n: a - quotient(a, b) * b if b else a,
    Op.MAX: lambda a, b, n: max(a, b),
    Op.MIN: lambda a, b, n: min(a, b),
    Op.AND: lambda a, b, n: a & b,
    Op.OR: lambda a, b, n: a | b,
    Op.XOR: lambda a, b, n: a ^ b,
    Op.SHIFT_LEFT: lambda a, b, n: a << b if 0 <= b < n else 0,
    Op.SHIFT_RIGHT_LOGICAL: lambda a, b, n: a % (1 << n) >> b if 0 <= b < n else 0,
    Op.SHIFT_RIGHT_ARITHMETIC: lambda a, b, n: (a + 2 ** (n - 1)) % 2**n - 2 ** (n - 1) >> min(b % 2**n, n),
    Op.POW: integer_power,
    Op.EQ: lambda a, b, n: a == b,
    Op.NE: lambda a, b, n: a != b,
    Op.LT: lambda a, b, n: a < b,
    Op.LE: lambda a, b, n: a <= b,
}
UNARY = {
    Op.NEG: lambda a, n: -a,
    Op.ABS: lambda a, n: abs(a),
    Op.NOT: lambda a, n: ~a,
    Op.POPCOUNT: lambda a, n: f"{a % (1 << n):b}".count("1"),
    Op.LEADING_ZEROS: lambda a, n: (f"{a % (1 << n):0{n}b}" + "1").index("1"),
}


def run(op, *operands):
    return apply(op, operands, BOOL if op in COMPARISONS else operands[-1].dtype)


def expected_integers(op, dtype, *operands):
    rule = (BINARY | UNARY)[op]
    exact = [rule(*row, dtype.bits) for row in zip(*(x.tolist() for x in operands))]
    return np.array(exact) if op in COMPARISONS else np.array([dtype.wrap(n) for n in exact], dtype.numpy)


def integer_pairs(dtype):
    if dtype.bits == 8:
        return all_pairs(values(dtype), values(dtype))
    a, b = all_pairs(special_integers(dtype), special_integers(dtype))
    random = np.random.default_rng(0)
    return tuple(np.concatenate([x, random.choice(values(dtype), 3000)]) for x in (a, b))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations(machine, dtype):
    for ops, operands in ((BINARY, integer_pairs(dtype)), (UNARY, [values(dtype)])):
        expected = [expected_integers(op, dtype, *operands) for op in ops]
        for lanes in (1, 3, 8):
            inputs = [dtype] * len(operands)
            kernel = Kernel(machine, lanes, inputs, lambda *xs, ops=ops: [run(op, *xs) for op in ops])
            for op, got, wanted in zip(ops, kernel(*operands), expected):
                assert_same(got, wanted, op, *operands)


@pytest.mark.parametrize("dtype", [I8, U16, I32, U64], ids=str)
def test_integer_operations_with_a_constant(machine, dtype):
    x = special_integers(dtype)
    ops = Op.DIV, Op.REM, Op.POW, Op.SHIFT_LEFT, Op.SHIFT_RIGHT_LOGICAL, Op.SHIFT_RIGHT_ARITHMETIC
    numbers = [dtype.wrap(n) for n in (0, 1, -1, -2, 7, dtype.bits, *dtype.limits)]
    cases = [(op, n) for op in ops for n in numbers]
    kernel = Kernel(
        machine, 4, [dtype], lambda a: [run(op, a, a.function.constant(n, dtype)) for op, n in cases]
    )
    for (op, n), got in zip(cases, kernel(x)):
        assert_same(got, expected_integers(op, dtype, x, np.full_like(x, n)), f"{op} by {n}", x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_constants_fold(dtype):
    f = Function(Module(MACHINES["baseline"]), "f", [])
    x = special_integers(dtype)
    for ops, operands in ((BINARY, all_pairs(x, x)), (UNARY, [x])):
        for op in ops:
            got = [run(op, *(f.constant(int(n), dtype) for n in row)).number for row in zip(*operands)]
            assert got == expected_integers(op, dtype, *operands).tolist(), op


@pytest.mark.parametrize("lanes", [1, 5, 64])
def test_bool_operations(machine, lanes):
    a, b = all_pairs(values(BOOL), values(BOOL))
    expected = {Op.ADD: a | b, Op.MAX: a | b, Op.OR: a | b, Op.MUL: a & b, Op.MIN: a & b, Op.AND: a & b}
    expected |= {Op.XOR: a ^ b, Op.EQ: a == b, Op.NE: a != b, Op.LT: a < b, Op.LE: a <= b}
    kernel = Kernel(
        machine, lanes, [BOOL] * 2, lambda x, y: [*(run(op, x, y) for op in expected), run(Op.NOT, x)]
    )
    for got, (op, wanted) in zip(kernel(a, b), [*expected.items(), (Op.NOT, ~a)]):
        assert_same(got, wanted, op, a, b)


def maximum(a, b):
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


FLOAT_BINARY = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.REM: np.fmod,
    Op.MAX: maximum,
    Op.MIN: lambda a, b: -maximum(-a, -b),
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
}
FLOAT_UNARY = {
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND_EVEN: np.rint,
    Op.SQRT: np.sqrt,
}


@pytest.mark.parametrize("lanes", [1, 3, 8])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_exact_float_operations(machine, dtype, lanes):
    for ops, operands in (
        (FLOAT_BINARY, all_pairs(*[values(dtype, 100)] * 2)),
        (FLOAT_UNARY, [values(dtype)]),
    ):
        inputs = [dtype] * len(operands)
        kernel = Kernel(machine, lanes, inputs, lambda *xs, ops=ops: [run(op, *xs) for op in ops])
        for op, got in zip(ops, kernel(*operands)):
            with np.errstate(all="ignore"):
                wanted = ops[op](*operands)
            assert_same(got, wanted if op in COMPARISONS else flushed(wanted), op, *operands)


@pytest.mark.parametrize("lanes", [1, 8])
def test_max_and_min_with_a_constant(machine, lanes):
    x = special_floats(F32)
    numbers = 0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan
    cases = [(op, n, order) for op in (Op.MAX, Op.MIN) for n in numbers for order in (1, -1)]

    def body(a):
        return [run(op, *(a, a.function.constant(n, F32))[::order]) for op, n, order in cases]

    for (op, n, _), got in zip(cases, Kernel(machine, lanes, [F32], body)(x)):
        with np.errstate(all="ignore"):
            assert_same(got, FLOAT_BINARY[op](x, np.full_like(x, n)), f"{op} with {n}", x)


def test_fma_rounds_once(machine):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 50))
    kernel = Kernel(machine, 4, [F64] * 3, lambda *xs: [run(Op.FMA, *xs)])
    lost = [float(Fraction(x) * Fraction(y) - Fraction(x * y)) for x, y in zip(a, b)]
    assert_same(kernel(a, b, -(a * b))[0], np.array(lost), "fma", a, b)


def test_select_takes_scalars_and_narrow_types(machine):
    x = values(BF16)[1000:1008]

    def body(c, a):
        one = a.function.constant(0x3F80, BF16)
        return [run(Op.SELECT, c, a, one), run(Op.SELECT, c.lane(1), one, a)]

    mask = np.arange(8) % 3 == 0
    by_lane, by_scalar = Kernel(machine, 8, [BOOL, BF16], body)(mask, x)
    assert_same(by_lane, np.where(mask, x, np.ones_like(x)), "select")
    assert_same(by_scalar, x, "select")


def test_an_operation_on_the_wrong_type_is_named():
    f = Function(Module(MACHINES["baseline"]), "f", [I32, BF16])
    with pytest.raises(TypeError, match="no exp on int32"):
        run(Op.EXP, f.parameters[0])
    with pytest.raises(TypeError, match="no neg on bfloat16"):
        run(Op.NEG, f.parameters[1])
