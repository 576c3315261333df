"""The shapes that a pattern's arrays have in memory."""

from __future__ import annotations

from jax_tenon.api.kernel_library import (
    Attention,
    Convolution,
    GroupedProduct,
    MatrixProduct,
    Pattern,
    ScaledProduct,
)
from jax_tenon.compiler.graph.ops import Shape


def _stack(count: int, rows: int, columns: int, transposed: bool) -> Shape:
    return (count, columns, rows) if transposed else (count, rows, columns)


def operand_shapes(p: Pattern) -> list[Shape]:
    match p:
        case MatrixProduct():
            read = {"row": (p.rows,), "column": (p.columns,), "element": result_shape(p)}
            return [
                _stack(p.batch, p.rows, p.depth, p.left_transposed),
                _stack(p.batch, p.depth, p.columns, p.right_transposed),
                *(read[step.op] for step in p.epilogue if step.op in read),
            ]
        case GroupedProduct():
            right = _stack(p.groups, p.depth, p.columns, p.right_transposed)
            return [(p.rows, p.depth), right, (p.groups + 1,)]
        case ScaledProduct():
            return [(p.batch, lines, p.depth // each) for each in (2, 32) for lines in (p.rows, p.columns)]
        case Attention():
            return [result_shape(p), *[(p.batch, p.keys, p.key_heads, p.width)] * 2]
        case Convolution():
            return [p.input_shape, p.kernel_shape]


def result_shape(p: Pattern) -> Shape:
    match p:
        case MatrixProduct() | ScaledProduct():
            return p.batch, p.rows, p.columns
        case GroupedProduct():
            return p.rows, p.columns
        case Attention():
            return p.batch, p.queries, p.heads, p.width
        case Convolution():
            return p.result_shape
