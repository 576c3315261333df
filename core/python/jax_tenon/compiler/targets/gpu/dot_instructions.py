"""The smallest product that a sub-group makes at once: the chip's matrix instruction, or multiply-adds."""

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

_SIDE = 4  # of the block that one thread makes by multiply-adds


class Share(NamedTuple):
    """The neighbouring elements of an operand that one lane holds."""

    outer: Index  # the first one's row in the left operand, or column in the right
    depth: Index
    length: int
    along_depth: bool


@dataclass(frozen=True)
class Multiplier:
    dtype: DType  # of the operands
    instruction: MatrixInstruction | None = None
    terms: int = 1  # that one multiplication counts as, towards an accumulator's run

    @property
    def total_type(self) -> DType:
        return F32 if self.instruction else self.dtype

    def shape(self, target: GpuTarget) -> tuple[int, int, int]:
        """Rows, columns and depth."""
        if self.instruction:
            return self.instruction.rows, self.instruction.columns, self.instruction.depth
        across = _lanes_across(target)
        return target.subgroup // across * _SIDE, across * _SIDE, 1

    def blocks(self, depth: int, tile_depth: int, target: GpuTarget) -> list[int]:
        """Those of the loop over the depth, which makes one more trip than there are tiles."""
        terms = tile_depth // self.shape(target)[2] * self.terms
        return plan_blocks([-(-depth // tile_depth) + 1], terms, MAX_RUN)[0]

    def shares(self, lane: Index, target: GpuTarget) -> tuple[Share, Share]:
        """Of the left operand and of the right."""
        if self.instruction is None:
            down, across = lane.divmod(_lanes_across(target))
            return Share(down * _SIDE, ZERO, _SIDE, False), Share(across * _SIDE, ZERO, _SIDE, False)
        (rows, columns, depth), left, right = (
            self.shape(target),
            self.instruction.left,
            self.instruction.right,
        )
        (row, left_step), (right_step, column) = left(lane, 0), right(lane, 0)
        return (
            Share(ZERO + row, ZERO + left_step, rows * depth // target.subgroup, left(0, 1)[1] == 1),
            Share(ZERO + column, ZERO + right_step, columns * depth // target.subgroup, right(0, 1)[0] == 1),
        )

    def total_places(self, lane: Index, target: GpuTarget) -> list[tuple[Index, Index]]:
        """The row and column of each element of a lane's totals, vector after vector."""
        if self.instruction is None:
            left, right = self.shares(lane, target)
            return [(left.outer + i, right.outer + j) for i in range(_SIDE) for j in range(_SIDE)]
        count = self.instruction.rows * self.instruction.columns // target.subgroup
        places = (self.instruction.totals(lane, i) for i in range(count))
        return [(ZERO + row, ZERO + column) for row, column in places]

    def total_lanes(self, target: GpuTarget) -> list[int]:
        """The length of each vector of totals."""
        rows, columns, _ = self.shape(target)
        return [rows * columns // target.subgroup] if self.instruction else [1] * _SIDE**2

    def multiply(self, left: Value, right: Value, totals: list[Value]) -> list[Value]:
        if self.instruction is None:
            pairs = ((left.lane(i), right.lane(j)) for i in range(_SIDE) for j in range(_SIDE))
            return [apply(Op.MUL_ADD, [*pair, x], self.dtype) for pair, x in zip(pairs, totals, strict=True)]
        (total,) = totals
        call = f"call {type_text(F32, total.lanes)} @{self.instruction.function}({left}, {right}, {total})"
        return [total.function.effect(call, F32, total.lanes)]


def _lanes_across(target: GpuTarget) -> int:
    return 1 << math.ceil(math.log2(target.subgroup) / 2)
