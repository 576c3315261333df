"""Sorts the axes of a matrix product into rows, columns and depth, and chooses its block sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_tenon.graph.ops import Op
from jax_tenon.graph.types import I8, I16, I32, U8
from jax_tenon.loops.cpu.blocking import block_size
from jax_tenon.loops.cpu.microkernel import register_block
from jax_tenon.loops.cpu.target import CpuTarget
from jax_tenon.loops.expr import Expr, Form, apply, constant, post_order
from jax_tenon.loops.index import Axis
from jax_tenon.loops.stage import Stage
from jax_tenon.loops.substitution import Substitution


class Roles(NamedTuple):
    """The right factor is read in vectors along `column`. Lists of axes go outermost first."""

    left: Expr
    right: Expr
    batch: list[Axis]
    rows: list[Axis]
    column: Axis
    depth: list[Axis]
    paired: bool = False  # each element of a factor holds two 16-bit integers, one step of the depth apart

    @property
    def sizes(self) -> tuple[int, int, int]:
        return (
            math.prod(x.extent for x in self.rows),
            self.column.extent,
            math.prod(x.extent for x in self.depth),
        )


@dataclass(frozen=True)
class ProductSchedule:
    rows: int
    columns: int
    depth: int
    collected_rows: int  # of the result, kept while the depth is done in steps
    packs_left: bool
    packs_right: bool


def _stride(x: Expr, axis: Axis) -> int:
    """The stride along the axis of the largest array that the expression accesses along it, or 0."""
    accesses = (
        [x] if x.op is Form.STORE else [y for y in post_order([x]) if y.op is Form.LOAD and axis in y.axes]
    )
    if not accesses:
        return 0
    stride = max(accesses, key=lambda y: y.detail.array.size).detail.offset.stride(axis)
    return 1 << 40 if stride is None else abs(stride)


def unit_stride_axis(x: Expr, axes: Sequence[Axis]) -> Axis | None:
    return next((axis for axis in axes if _stride(x, axis) == 1), None)


def find_roles(stage: Stage) -> Roles | None:
    """None if the stage has no product, or tiling or a broadcast has left it without rows or columns."""
    if stage.product is None:
        return None
    left, right = stage.product.operands[1].operands
    rows, columns = (
        [x for x in stage.axes if x in a.axes and x not in b.axes] for a, b in ((left, right), (right, left))
    )
    depth, store = list(stage.product.detail.axes), stage.stores[0]
    if stage.ragged is not None:
        group = stage.ragged.low.axes | stage.ragged.high.axes
        rows = [x for x in rows if x not in group] if stage.ragged.axis in depth else [stage.ragged.axis]
        columns = [x for x in columns if x not in group and x not in rows] or [Axis(1)]
    elif not rows or not columns or not depth:
        return None

    def merit(axis: Axis) -> tuple[int, bool, bool, int]:
        # The other axes on the column's side become a batch, and the left factor is packed for each.
        is_alone = len(columns if axis in columns else rows) == 1 and axis.extent >= 16
        is_contiguous = _stride(store, axis) == 1 and axis.extent >= 16
        is_long = is_contiguous and axis.extent >= 128
        return (
            min(axis.extent, 8),
            is_alone or is_long,
            is_contiguous,
            min(axis.extent, 64) + (axis in columns),
        )

    column = max(columns if stage.ragged else columns + rows, key=merit)
    if column in rows:
        left, right, rows = right, left, columns
    by_columns = unit_stride_axis(left, rows) is not None
    rows = sorted(rows, key=lambda axis: -_stride(left if by_columns else store, axis))
    depth.sort(key=lambda axis: -_stride(right if by_columns else left, axis))
    return Roles(
        left, right, [x for x in stage.axes if x is not column and x not in rows], rows, column, depth
    )


def pair_small_integers(roles: Roles) -> Roles:
    """Halves the depth of a product of widened 8 or 16-bit integers, for instructions that take pairs."""
    sources = [x.operands[0] for x in (roles.left, roles.right) if x.op is Op.CONVERT and x.dtype is I32]
    if len(sources) < 2 or any(x.dtype not in (I8, U8, I16) for x in sources) or roles.depth[-1].extent % 2:
        return roles
    pairs = Axis(roles.depth[-1].extent // 2, roles.depth[-1].nesting)

    def paired(x: Expr) -> Expr:
        low, high = (Substitution({roles.depth[-1]: pairs.index * 2 + i})([x])[0] for i in range(2))
        low = apply(Op.AND, I32, low, constant(0xFFFF, I32))
        return apply(Op.OR, I32, low, apply(Op.SHIFT_LEFT, I32, high, constant(16, I32)))

    depth = [*roles.depth[:-1], pairs]
    return roles._replace(left=paired(roles.left), right=paired(roles.right), depth=depth, paired=True)


def schedule_product(stage: Stage, roles: Roles, target: CpuTarget) -> ProductSchedule:
    """A block of the right factor fills half the second cache, and the left streams past it."""
    dtype = roles.left.dtype
    rows, columns, depth = roles.sizes
    block_rows, block_columns = register_block(target, dtype)
    room = min(target.l2_bytes // 2, 384 << 10) // dtype.size
    is_load = roles.left.op is Form.LOAD and not roles.left.detail.checks and len(roles.depth) <= 1
    reach = sum(_stride(roles.left, axis) * axis.extent for axis in roles.depth) * dtype.size
    packs_left = not is_load or (
        unit_stride_axis(roles.left, roles.depth) is None and reach > target.l1_bytes
    )
    # The left factor is packed again for each block of columns, so then the blocks must be wide.
    narrowest = min(columns, 128 if packs_left else 64)
    step = block_size(depth, max(256, room // narrowest))
    if stage.ragged is not None and stage.ragged.axis in roles.depth:
        step = min(step, 64)
    width = min(1024, max(block_columns, room // step // block_columns * block_columns))
    row_bytes = max([_stride(roles.right, axis) for axis in roles.depth[-1:]], default=0) * dtype.size
    packs_right = rows > 2 * block_rows and row_bytes > 256 and depth * row_bytes > target.l1_bytes
    packs_right = packs_right or (depth * row_bytes > target.l2_bytes and row_bytes > 256)
    by_columns = packs_left and unit_stride_axis(roles.left, roles.rows) is not None
    height = (
        16
        if by_columns
        else max(block_rows, min(48, 8192 // min(width, columns), 16384 // step if packs_left else 48))
    )
    if stage.ragged is not None and stage.ragged.axis in roles.rows:
        height = block_rows
    return ProductSchedule(
        height, width, step, max(height, room // min(width, columns)), packs_left, packs_right
    )
