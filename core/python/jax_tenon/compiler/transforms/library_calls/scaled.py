"""Finds products whose factors are E2M1 numbers times an E8M0 scale for each 32 terms.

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
from jax_tenon.compiler.transforms.library_calls.describing import (
    Described,
    Uses,
    only_reshapes,
    repeats,
    source,
)
from jax_tenon.compiler.transforms.library_calls.products import plain_product

_BLOCK = 32
_E2M1, _E8M0 = BY_NAME["float4_e2m1fn"], BY_NAME["float8_e8m0fnu"]
_EXACT = (BF16, F32)  # these hold any E2M1 number times a scale, short of overflow and underflow


def describe_scaled_product(value: Value, _uses: Uses) -> Iterator[Described]:
    if not value.dtype.is_float or value.dtype.bits > 32:
        return
    plain = plain_product(value)
    p = plain.pattern
    assert isinstance(p, MatrixProduct)
    if p.depth % _BLOCK:
        return
    left = _packed(plain.operands[0], p, p.rows, p.left_transposed)
    right = left and _packed(plain.operands[1], p, p.columns, not p.right_transposed)
    if left and right:
        pattern = ScaledProduct(p.batch, p.rows, p.columns, p.depth, p.result_type)
        yield Described(pattern, (left[0], right[0], left[1], right[1]), plain.flops)


def _packed(x: Value, p: MatrixProduct, lines: int, depth_first: bool) -> tuple[Value, Value] | None:
    """A factor's pairs of numbers and its scales, as bytes."""
    while x.dtype in _EXACT and (x.op is Op.CONVERT or only_reshapes(x)):
        x = x.operands[0]
    if x.op is not Op.MUL or x.dtype not in _EXACT:
        return None

    def every(step: int, start: int, y: Value) -> Value:
        y = a.reshape(y, (p.batch, p.depth, lines) if depth_first else (p.batch, lines, p.depth))
        return a.at(a.move_axis(y, 1, 2) if depth_first else y, slice(start, None, step))

    for first, second in itertools.permutations(x.operands):
        numbers, scales = _before_widening(first, _E2M1), _before_widening(second, _E8M0)
        if (
            numbers is not None
            and scales is not None
            and repeats(scales, lines if depth_first else 1, _BLOCK)
        ):
            codes = a.convert(a.bitcast(numbers, U4), U8)
            return every(2, 0, codes) | every(2, 1, codes) << 4, source(every(_BLOCK, 0, scales))
    return None


def _before_widening(x: Value, dtype: DType) -> Value | None:
    """The same elements in `dtype`, if they came from that type and were only moved since."""
    moves = []
    while x.dtype in _EXACT and x.op in (Op.CONVERT, Op.VIEW, Op.RESHAPE):
        moves += [x] * (x.op is not Op.CONVERT)
        x = x.operands[0]
    if x.dtype is not dtype:
        return None
    for move in reversed(moves):
        x = emit(move.op, (x,), dtype, move.shape, move.attribute)
    return x
