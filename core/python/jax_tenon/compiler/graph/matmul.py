"""The sizes of a DOT as a matmul, which decide how it is fused and laid out."""

from __future__ import annotations

import math

from jax_tenon.compiler.graph.array import free_axes
from jax_tenon.compiler.graph.ir import Value
from jax_tenon.compiler.graph.ops import Op

MAX_NEST_ROWS = 4  # of a matmul that is always a plain loop nest
_MIN_DENSE_WORK = 8192


def matmul_sizes(dot: Value) -> tuple[int, int, int]:
    """M, N and K."""
    m, n = (math.prod(x.shape[d] for d in free_axes(x, dot.dot_axes, i)) for i, x in enumerate(dot.operands))
    return m, n, math.prod(dot.operands[0].shape[d] for d, _ in dot.dot_axes.contracted)


def is_dense(value: Value) -> bool:
    """Whether it is a GEMM that reuses both operands enough to be worth blocking and packing."""
    if value.op is not Op.DOT or value.dtype.bits < 32:
        return False
    m, n, k = matmul_sizes(value)
    return min(m, n) > MAX_NEST_ROWS and max(m, n) >= 8 and k > 8 and m * n * k >= _MIN_DENSE_WORK
