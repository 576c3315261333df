"""How many terms an accumulator may take, which bounds a reduction's rounding error. See docs/numerics.md."""

from __future__ import annotations

from jax_tenon.compiler.graph.ir import Graph
from jax_tenon.compiler.graph.ops import ELEMENTWISE, Op
from jax_tenon.compiler.graph.types import DType

# Blocked summation: a longer reduction is cut into blocks, each with its own accumulator.
BLOCK_TERMS = 128
MATMUL_BLOCK_TERMS = 256  # larger, since ending a block spills a whole register tile
OUTER_BLOCK_TERMS = 32  # at each higher level, which reduces the results of blocks
MAX_RUN = MATMUL_BLOCK_TERMS + 16  # the checked limit per accumulator, with room for a loop remainder

_EXACT = frozenset({Op.MAX, Op.MIN, Op.NEG, Op.ABS, Op.SELECT, Op.CONVERT, Op.BITCAST})


def rounds(op: object, dtype: DType) -> bool:
    """Whether an op with a result of this type adds a rounding error."""
    return (dtype.is_float or dtype.is_complex) and op in ELEMENTWISE and op not in _EXACT


def keeps_order(op: Op, dtype: DType) -> bool:
    """Whether a reduction by `op` must not be reassociated: a partial float product may overflow."""
    return op is Op.MUL and rounds(op, dtype)


def region_rounds(region: Graph) -> bool:
    """Whether any op of the region adds a rounding error."""
    return any(rounds(value.op, value.dtype) for value in region.walk())
