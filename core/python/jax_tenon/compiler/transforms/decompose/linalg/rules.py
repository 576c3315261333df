"""Rules that replace linear algebra ops and custom calls with the portable factorisations."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Call, Op, Solve
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.transforms.decompose.linalg.jacobi import eigh, svd
from jax_tenon.compiler.transforms.decompose.linalg.lu import lu
from jax_tenon.compiler.transforms.decompose.linalg.matrices import (
    MAX_STEPS_UNROLLED,
    column_numbers,
    diagonal,
    first_failure,
    row_numbers,
)
from jax_tenon.compiler.transforms.decompose.linalg.qr import form_q, qr
from jax_tenon.compiler.transforms.decompose.linalg.triangular import cholesky, triangular_solve
from jax_tenon.compiler.transforms.decompose.table import decomposes

WITHOUT_LAPACK = RuleTable()
SMALL_LAPACK = RuleTable()

# Takes the call and its operands as the program wrote them, before any change of layout.
_Routine = Callable[..., Sequence[Value]]
_LAPACK_TARGET = re.compile(r"lapack_[sdcz](\w+)_ffi")


def _wide(x: Value) -> Value:
    return xp.convert(x, x.dtype.wide)


def _nan_if(failed: Value, x: Value) -> Value:
    nan = complex(math.nan, math.nan) if x.dtype.is_complex else math.nan
    return xp.where(xp.broadcast_in(failed, x.shape, range(failed.rank)), nan, x)


@decomposes(Op.CHOLESKY)
def cholesky_op(value: Value) -> Value:
    """cholesky(a)  ->  a blocked Cholesky loop, with NaN for a matrix that is not positive definite."""
    if not value.size:
        return value.operands[0]
    factor = cholesky(_wide(value.operands[0]), lower=bool(value.attribute))
    failed = first_failure(~(xp.real(diagonal(factor)) > 0)).ne(0)
    return xp.convert(_nan_if(failed, factor), value.dtype)


@decomposes(Op.TRIANGULAR_SOLVE)
def triangular_solve_op(value: Value) -> Value:
    """triangular_solve(a, b)  ->  blocked forward substitution"""
    a, b = value.operands
    return xp.convert(triangular_solve(_wide(a), _wide(b), value.solve), value.dtype) if b.size else b


def _replace(value: Value, routine: _Routine | None) -> Sequence[Value] | None:
    if routine is None:
        return None
    call = value.call
    if not value.operands[0].size:
        return _of_empty_matrix(value)
    operands = [
        _wide(xp.transpose(x, [order.index(d) for d in range(x.rank)]))
        for x, order in zip(value.operands, call.operand_orders, strict=True)
    ]
    results = zip(routine(call, *operands), call.result_orders, value.types, strict=True)
    return [xp.convert(xp.transpose(x, order), type.dtype) for x, order, type in results]


def _of_empty_matrix(value: Value) -> list[Value]:
    results = [xp.full(shape, 0, dtype) for dtype, shape in value.types]
    if value.call.target == "LuDecomposition":
        results[2] = xp.iota(results[2].shape, -1)
    return results


def _eigh_call(call: Call, a: Value) -> Sequence[Value]:
    config = call.attributes["backend_config"]  # "lower,sort,iterations,tolerance"
    vectors, values, failed = eigh(a, lower=config[:1] in ("1", b"1"))
    return _nan_if(failed, vectors), _nan_if(failed, values)


_XLA_ROUTINES: dict[str, _Routine] = {
    "LuDecomposition": lambda _, a: lu(a),
    "Qr": lambda _, a: qr(a),
    "ProductOfElementaryHouseholderReflectors": lambda _, a, taus: [form_q(a, taus, a.shape[-1])],
    "Eigh": _eigh_call,
}


@decomposes(Op.CUSTOM_CALL)
def xla_routine(value: Value) -> Sequence[Value] | None:
    """custom_call(LuDecomposition, Qr, Eigh, ...)  ->  the portable factorisation"""
    return _replace(value, _XLA_ROUTINES.get(value.call.target))


def _letter(call: Call, name: str) -> str:
    return chr(int(call.attributes[name]))


def _getrf(_: Call, a: Value) -> Sequence[Value]:
    factors, pivots, _order = lu(a)
    return factors, pivots + 1, first_failure(diagonal(factors).eq(0))


def _potrf(call: Call, a: Value) -> Sequence[Value]:
    lower, i, k = _letter(call, "uplo") == "L", row_numbers(a), column_numbers(a)
    factor = cholesky(a, lower)
    return xp.where(i < k if lower else i > k, a, factor), first_failure(xp.real(diagonal(factor)) <= 0)


def _trsm(call: Call, a: Value, b: Value, alpha: Value | None = None) -> Sequence[Value]:
    """Only modules exported by older versions of JAX pass `alpha`."""
    side, triangle, unit, transpose = (_letter(call, name) for name in ("side", "uplo", "diag", "trans_x"))
    form = Solve(side == "L", triangle == "L", unit == "U", transpose != "N", transpose == "C")
    return [triangular_solve(a, b if alpha is None else b * alpha, form)]


def _syevd(call: Call, a: Value) -> Sequence[Value]:
    return eigh(a, _letter(call, "uplo") == "L")


def _gesdd(call: Call, a: Value) -> Sequence[Value]:
    mode = _letter(call, "mode")
    u, values, vh, failed = svd(a, full=mode == "A", with_vectors=mode != "N")
    if mode == "N":
        u, vh = (xp.full(shape, 0, dtype) for dtype, shape in call.result_types[2:4])
    return a, values, u, vh, failed


_UNROLLABLE_ROUTINES: dict[str, _Routine] = {"getrf": _getrf, "potrf": _potrf, "trsm": _trsm}
_LAPACK_ROUTINES: dict[str, _Routine] = {
    **_UNROLLABLE_ROUTINES,
    "geqrf": _XLA_ROUTINES["Qr"],
    **dict.fromkeys(("orgqr", "ungqr"), _XLA_ROUTINES["ProductOfElementaryHouseholderReflectors"]),
    **dict.fromkeys(("syevd", "heevd"), _syevd),
    **dict.fromkeys(("gesdd", "gesvd"), _gesdd),
}


def _routine_name(call: Call) -> str:
    match = _LAPACK_TARGET.fullmatch(call.target)
    return match[1] if match else ""


@WITHOUT_LAPACK.on(Op.CUSTOM_CALL)
def any_lapack_routine(value: Value) -> Sequence[Value] | None:
    """custom_call(lapack_*)  ->  the portable factorisation, for targets that have no LAPACK."""
    return _replace(value, _LAPACK_ROUTINES.get(_routine_name(value.call)))


@SMALL_LAPACK.on(Op.CUSTOM_CALL)
def small_lapack_routine(value: Value) -> Sequence[Value] | None:
    """custom_call(lapack getrf, potrf, trsm)  ->  unrolled elementwise ops, for a small matrix."""
    call = value.call
    routine = _UNROLLABLE_ROUTINES.get(_routine_name(call))
    if routine is None or max(call.operand_types[0].shape[-2:]) > MAX_STEPS_UNROLLED:
        return None
    return _replace(value, routine)
