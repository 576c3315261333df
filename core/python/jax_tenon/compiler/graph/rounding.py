"""How many terms an accumulator may take, which bounds a reduction's rounding error. See docs/numerics.md."""

from __future__ import annotations

from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import ELEMENTWISE, Op
from jax_tenon.compiler.graph.types import DType

# A longer reduction is cut into blocks, each with an accumulator of its own, and so are the blocks' results.
BLOCK_TERMS = 128
MATMUL_BLOCK_TERMS = 256  # there the end of a block spills a whole tile of registers
OUTER_BLOCK_TERMS = 32
MAX_RUN = MATMUL_BLOCK_TERMS + 16  # what the verifier allows, with the tail of an unrolled loop

_EXACT = frozenset({Op.MAX, Op.MIN, Op.NEG, Op.ABS, Op.SELECT, Op.CONVERT, Op.BITCAST})


def rounds(op: object, dtype: DType) -> bool:
    """Whether an op with a result of this type adds a rounding error."""
    return (dtype.is_float or dtype.is_complex) and op in ELEMENTWISE and op not in _EXACT


def keeps_order(op: Op, dtype: DType) -> bool:
    """Whether a monoid must be applied in order. Some factors may overflow without the rest."""
    return op is Op.MUL and rounds(op, dtype)


def region_rounds(region: Graph) -> bool:
    return any(rounds(value.op, value.dtype) for value in region.walk())
