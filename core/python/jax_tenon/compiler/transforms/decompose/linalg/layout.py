"""Spares LAPACK's operands their transposed copies, since a row-major matrix is a column-major transpose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jax_tenon.compiler.graph import array as xp
from jax_tenon.compiler.graph.builder import emit_tuple
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Call, Op, TensorType
from jax_tenon.compiler.graph.rewrite import RuleTable
from jax_tenon.compiler.graph.routines import routine_of
from jax_tenon.compiler.graph.types import BOOL
from jax_tenon.compiler.transforms.decompose.linalg.calls import letter, routine_name
from jax_tenon.compiler.transforms.decompose.linalg.matrices import is_column_major, transposed, unmasked

LAPACK_LAYOUT = RuleTable()

_OPPOSITES = {"side": "LR", "uplo": "LU", "trans_x": "NT"}


@LAPACK_LAYOUT.on(Op.LE)
def info_is_not_negative(value: Value) -> Value | None:
    """0 <= getrf(a).info  ->  true

    Only an illegal argument makes it negative. JAX's test of that would copy the factors.
    """
    bound, info = value.operands
    if bound.splat == 0 and info.op is Op.RESULT and info.position == 2:
        source = info.operands[0]
        if source.op is Op.CUSTOM_CALL and (
            routine_name(source.call) == "getrf" or routine_of(source.call) == "lu"
        ):
            return xp.full(value.shape, True, BOOL)
    return None


@LAPACK_LAYOUT.on(Op.CUSTOM_CALL)
def cholesky_of_transpose(value: Value) -> Sequence[Value] | None:
    """potrf(transpose(a), lower)  ->  transpose(potrf(a, upper))"""
    call = value.call
    if routine_name(call) != "potrf" or not is_column_major(value.operands[0]):
        return None
    flipped = replace(call, attributes=_flipped(call, "uplo"))
    factor, info = emit_tuple(Op.CUSTOM_CALL, [transposed(value.operands[0])], value.types, flipped)
    return transposed(factor), info


@LAPACK_LAYOUT.on(Op.CUSTOM_CALL)
def solve_with_transposes(value: Value) -> Sequence[Value] | None:
    """trsm(transpose(a), transpose(b))  ->  transpose(trsm(a, b)), with the other triangle and side.

    Either operand may be the only transpose. A mask that hides only the unread triangle is dropped.
    """
    call = value.call
    if routine_name(call) != "trsm":
        return None
    given, b, *alpha = value.operands
    a = unmasked(given, lower=letter(call, "uplo") == "U")
    flip_a, flip_b = is_column_major(a), is_column_major(b)
    if letter(call, "trans_x") == "C" and flip_a != flip_b:  # BLAS cannot conjugate without transposing
        if not b.dtype.is_complex:
            call = replace(call, attributes=call.attributes | {"trans_x": np.uint8(ord("T"))})
        else:
            flip_a = flip_b = flip_a if a.size > b.size else flip_b
    if a is given and not flip_a and not flip_b:
        return None
    names = ["uplo"] * flip_a + ["side"] * flip_b + ["trans_x"] * (flip_a != flip_b)
    call = replace(call, attributes=_flipped(call, *names))
    if flip_b:
        types = (call.operand_types[0], TensorType(b.dtype, b.shape), *call.operand_types[2:])
        call, b = replace(call, operand_types=types, result_types=types[1:2]), transposed(b)
    (x,) = emit_tuple(Op.CUSTOM_CALL, [transposed(a) if flip_a else a, b, *alpha], [b.type], call)
    return [transposed(x) if flip_b else x]


def _flipped(call: Call, *names: str) -> dict[str, object]:
    opposites = {name: _OPPOSITES[name].replace(letter(call, name), "") for name in names}
    return call.attributes | {name: np.uint8(ord(opposite)) for name, opposite in opposites.items()}
