"""Matches MXFP4 matmuls, whose operands are E2M1 numbers with one E8M0 scale for each 32 along K.

`mxfp4_matmul`, `lax.scaled_dot` and `nn.scaled_matmul` all decompose into that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from jax_tenon.api.kernel_library import MatrixProduct, ScaledProduct
from jax_tenon.compiler.graph import array as a
from jax_tenon.compiler.graph.builder import emit
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BF16, BY_NAME, F32, U4, U8, DType
from jax_tenon.compiler.transforms.library_calls.matching import (
    Match,
    Uses,
    is_broadcast_along,
    is_reshape,
    source,
)
from jax_tenon.compiler.transforms.library_calls.matmul import plain_matmul

_BLOCK = 32
_E2M1, _E8M0 = BY_NAME["float4_e2m1fn"], BY_NAME["float8_e8m0fnu"]
_EXACT = (BF16, F32)  # these hold any E2M1 number times a scale, short of overflow and underflow


def match_scaled_matmul(value: Value, _uses: Uses) -> Iterator[Match]:
    if not value.dtype.is_float or value.dtype.bits > 32:
        return
    plain = plain_matmul(value)
    p = plain.pattern
    assert isinstance(p, MatrixProduct)
    if p.depth % _BLOCK:
        return
    lhs = _packed(plain.operands[0], p, p.rows, p.left_transposed)
    rhs = lhs and _packed(plain.operands[1], p, p.columns, not p.right_transposed)
    if lhs and rhs:
        pattern = ScaledProduct(p.batch, p.rows, p.columns, p.depth, p.result_type)
        yield Match(pattern, (lhs[0], rhs[0], lhs[1], rhs[1]), plain.flops)


def _packed(x: Value, p: MatrixProduct, free_size: int, k_first: bool) -> tuple[Value, Value] | None:
    """An MXFP4 operand's numbers, packed two to a byte, and its scales. None if it is not MXFP4."""
    while x.dtype in _EXACT and (x.op is Op.CONVERT or is_reshape(x)):
        x = x.operands[0]
    if x.op is not Op.MUL or x.dtype not in _EXACT:
        return None

    def every(step: int, start: int, y: Value) -> Value:
        y = a.reshape(y, (p.batch, p.depth, free_size) if k_first else (p.batch, free_size, p.depth))
        return a.at(a.move_axis(y, 1, 2) if k_first else y, slice(start, None, step))

    for first, second in itertools.permutations(x.operands):
        numbers, scales = _before_widening(first, _E2M1), _before_widening(second, _E8M0)
        if (
            numbers is not None
            and scales is not None
            and is_broadcast_along(scales, free_size if k_first else 1, _BLOCK)
        ):
            codes = a.convert(a.bitcast(numbers, U4), U8)
            return every(2, 0, codes) | every(2, 1, codes) << 4, source(every(_BLOCK, 0, scales))
    return None


def _before_widening(x: Value, dtype: DType) -> Value | None:
    """`x` in `dtype`, if it was converted from that type and has only been viewed or reshaped since."""
    moves = []
    while x.dtype in _EXACT and x.op in (Op.CONVERT, Op.VIEW, Op.RESHAPE):
        moves += [x] * (x.op is not Op.CONVERT)
        x = x.operands[0]
    if x.dtype is not dtype:
        return None
    for move in reversed(moves):
        x = emit(move.op, (x,), dtype, move.shape, move.attribute)
    return x
