"""The smallest matmul that a subgroup makes at once: a matrix instruction (MFMA, DPAS), or FMAs.

To add a dot instruction, list a `MatrixInstruction` in the backend's `GpuTarget.matrix_instructions`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rounding import MAX_RUN
from jax_tenon.compiler.graph.types import F32, DType
from jax_tenon.compiler.llvm.arithmetic import apply
from jax_tenon.compiler.llvm.values import Value, type_text
from jax_tenon.compiler.loops.accumulators import plan_blocks
from jax_tenon.compiler.loops.index import ZERO, Index
from jax_tenon.compiler.targets.gpu.target import GpuTarget, MatrixInstruction

_FMA_BLOCK = 4  # the side of the outer product that one thread makes with FMAs


class Fragment(NamedTuple):
    """The consecutive elements of an operand that one lane holds."""

    outer: Index  # the first one's position along M in the lhs, or along N in the rhs
    k: Index
    length: int
    along_k: bool


@dataclass(frozen=True)
class DotInstruction:
    dtype: DType  # of the operands
    matrix: MatrixInstruction | None = None  # None for FMAs
    terms: int = 1  # that one instruction counts as, towards the bound on an accumulator's rounding

    def __str__(self) -> str:
        return f"{self.matrix.function if self.matrix else 'FMA'} on {self.dtype.name}"

    @property
    def accumulator_type(self) -> DType:
        return F32 if self.matrix else self.dtype

    def shape(self, target: GpuTarget) -> tuple[int, int, int]:
        """M, N and K."""
        if self.matrix:
            return self.matrix.rows, self.matrix.columns, self.matrix.depth
        lanes_n = _lanes_along_n(target)
        return target.subgroup // lanes_n * _FMA_BLOCK, lanes_n * _FMA_BLOCK, 1

    def blocks(self, k: int, tile_k: int, target: GpuTarget) -> list[int]:
        """For blocked summation in the K loop, whose pipelining takes one more trip than there are tiles."""
        terms = tile_k // self.shape(target)[2] * self.terms
        return plan_blocks([-(-k // tile_k) + 1], terms, MAX_RUN)[0]

    def fragments(self, lane: Index, target: GpuTarget) -> tuple[Fragment, Fragment]:
        """Of the lhs and of the rhs."""
        if self.matrix is None:
            lhs, rhs = (
                Fragment(i * _FMA_BLOCK, ZERO, _FMA_BLOCK, False) for i in lane.divmod(_lanes_along_n(target))
            )
            return lhs, rhs
        m, n, k = self.shape(target)
        lhs_layout, rhs_layout = self.matrix.left, self.matrix.right
        (row, lhs_k), (rhs_k, column) = lhs_layout(lane, 0), rhs_layout(lane, 0)
        return (
            Fragment(ZERO + row, ZERO + lhs_k, m * k // target.subgroup, lhs_layout(0, 1)[1] == 1),
            Fragment(ZERO + column, ZERO + rhs_k, n * k // target.subgroup, rhs_layout(0, 1)[0] == 1),
        )

    def accumulator_layout(self, lane: Index, target: GpuTarget) -> list[tuple[Index, Index]]:
        """The row and column of each element of a lane's accumulators, vector after vector."""
        if self.matrix is None:
            lhs, rhs = self.fragments(lane, target)
            return [(lhs.outer + i, rhs.outer + j) for i in range(_FMA_BLOCK) for j in range(_FMA_BLOCK)]
        count = self.matrix.rows * self.matrix.columns // target.subgroup
        places = (self.matrix.totals(lane, i) for i in range(count))
        return [(ZERO + row, ZERO + column) for row, column in places]

    def accumulator_widths(self, target: GpuTarget) -> list[int]:
        """The length of each of a lane's accumulator vectors."""
        m, n, _ = self.shape(target)
        return [m * n // target.subgroup] if self.matrix else [1] * _FMA_BLOCK**2

    def emit(self, lhs: Value, rhs: Value, accumulators: list[Value]) -> list[Value]:
        if self.matrix is None:
            pairs = ((lhs.lane(i), rhs.lane(j)) for i in range(_FMA_BLOCK) for j in range(_FMA_BLOCK))
            return [
                apply(Op.MUL_ADD, [*pair, x], self.dtype) for pair, x in zip(pairs, accumulators, strict=True)
            ]
        (x,) = accumulators
        call = f"call {type_text(F32, x.lanes)} @{self.matrix.function}({lhs}, {rhs}, {x})"
        return [x.function.effect(call, F32, x.lanes)]


def _lanes_along_n(target: GpuTarget) -> int:
    return 1 << math.ceil(math.log2(target.subgroup) / 2)
