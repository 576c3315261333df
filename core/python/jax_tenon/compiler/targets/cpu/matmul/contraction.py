"""Sorts the axes of a matrix product into rows, columns and depth, and chooses its block sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_tenon.choices.options import choose
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.types import BF16, F32, I8, I16, I32, U8
from jax_tenon.compiler.loops.expr import Expr, Form, apply, constant, post_order
from jax_tenon.compiler.loops.index import Axis
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import block_size, size_options
from jax_tenon.compiler.targets.cpu.matmul.microkernel import register_block
from jax_tenon.compiler.targets.cpu.target import CpuTarget

_MAX_PACKED_BYTES = 4 << 20
_MAX_DEPTH_STEP = 4096  # a microkernel sums no more
_MAX_STREAMED_USES = 80  # of each element
_CLASHING_BYTES = 2048  # rows that are a multiple of this apart share one or two sets of the first cache


class ContractionDims(NamedTuple):
    """The right factor is read in vectors along `column`. Lists of axes go outermost first."""

    left: Expr
    right: Expr
    batch: list[Axis]
    rows: list[Axis]
    column: Axis
    depth: list[Axis]
    group: int = 1  # how many narrow elements, one step of the depth apart, each element of a factor holds
    unsigned_left: bool = False  # in x86's groups of four, where one factor is signed and the other is not

    @property
    def sizes(self) -> tuple[int, int, int]:
        return (
            math.prod(x.extent for x in self.rows),
            self.column.extent,
            math.prod(x.extent for x in self.depth),
        )


@dataclass(frozen=True)
class MatmulSchedule:
    rows: int
    columns: int
    depth: int
    collected_rows: int  # of the result, kept while the depth is done in steps
    packs_left: bool
    packs_right: bool
    streams_right: bool  # it comes from far memory as it lies, and is worth prefetching
    left_panel: int  # rows in each panel of a packed left factor, or 0 for no panels
    register_rows: int
    register_columns: int


def _stride(x: Expr, axis: Axis) -> int:
    """The stride along the axis of the largest array that the expression accesses along it, or 0."""
    accesses = (
        [x] if x.op is Form.STORE else [y for y in post_order([x]) if y.op is Form.LOAD and axis in y.axes]
    )
    if not accesses:
        return 0
    stride = max(accesses, key=lambda y: y.access.array.size).access.offset.stride(axis)
    return 1 << 40 if stride is None else abs(stride)


def unit_stride_axis(x: Expr, axes: Sequence[Axis]) -> Axis | None:
    return next((axis for axis in axes if _stride(x, axis) == 1), None)


def find_contraction(stage: Stage) -> ContractionDims | None:
    """None if the stage has no product, or tiling or a broadcast has left it without rows or columns."""
    if stage.matmul is None:
        return None
    left, right = stage.matmul.operands[1].operands
    rows, columns = (
        [x for x in stage.axes if x in a.axes and x not in b.axes] for a, b in ((left, right), (right, left))
    )
    depth, store = list(stage.matmul.reduction.axes), stage.stores[0]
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
    return ContractionDims(
        left, right, [x for x in stage.axes if x is not column and x not in rows], rows, column, depth
    )


def group_size(left: Expr, right: Expr, depth: Axis, target: CpuTarget) -> int:
    """How many elements one instruction multiplies and adds in each 32-bit lane."""
    machine, dtype = target.machine, left.dtype
    sources = {x.operands[0].dtype if x.op is Op.CONVERT else None for x in (left, right)}
    pairs = fours = False
    if dtype is F32:
        pairs = sources == {BF16} and "avx512bf16" in machine.features
    elif dtype is I32 and machine.is_x86:
        pairs, fours = sources <= {I8, U8, I16}, sources == {I8, U8} and machine.has_vnni
    elif dtype is I32:
        fours = sources == {I8} and "dotprod" in machine.features
    return 4 if fours and depth.extent % 4 == 0 else 2 if pairs and depth.extent % 2 == 0 else 1


def group_narrow_factors(roles: ContractionDims, target: CpuTarget) -> ContractionDims:
    """Packs widened elements into 32 bits, for instructions that multiply and add several at once."""
    last = roles.depth[-1]
    if (group := group_size(roles.left, roles.right, last, target)) == 1:
        return roles
    groups, bits = Axis(last.extent // group, last.nesting), 32 // group

    def packed(x: Expr) -> Expr:
        word, integer = None, x
        if x.dtype is F32:
            integer = apply(Op.CONVERT, I32, apply(Op.BITCAST, I16, x.operands[0]))
        for i in range(group):
            (part,) = Substitution({last: groups.index * group + i})([integer])
            part = apply(Op.AND, I32, part, constant((1 << bits) - 1, I32)) if i < group - 1 else part
            word = (
                apply(Op.OR, I32, word, apply(Op.SHIFT_LEFT, I32, part, constant(bits * i, I32)))
                if word
                else part
            )
        assert word is not None
        return word

    depth = [*roles.depth[:-1], groups]
    is_unsigned = group == 4 and roles.left.operands[0].dtype is U8
    return roles._replace(
        left=packed(roles.left),
        right=packed(roles.right),
        depth=depth,
        group=group,
        unsigned_left=is_unsigned,
    )


def _is_used_too_little_to_pack(
    stage: Stage, roles: ContractionDims, block_rows: int, target: CpuTarget
) -> bool:
    """Such are the weights under a small batch. Packing would wait for memory with the multipliers idle."""
    right = roles.right
    if right.op is not Form.LOAD or right.access.checks or len(roles.depth) != 1:
        return False
    array, row_bytes = right.access.array, _stride(right, roles.depth[0]) * right.dtype.size
    if _stride(right, roles.column) != 1 or row_bytes <= 256 or array.bytes < target.l2_bytes // 2:
        return False
    uses = max(stage.trips(stage.loop_axes) * stage.repeats / array.size, roles.sizes[0])
    if stage.ragged is not None and stage.ragged.axis in roles.rows and len(array.shape) >= 3:
        uses = roles.sizes[0] / array.shape[-3]  # the groups share the rows out
    return uses <= (_MAX_STREAMED_USES if row_bytes % _CLASHING_BYTES else 2 * block_rows)


def _is_cheap_to_read_across(roles: ContractionDims, block_columns: int, target: CpuTarget) -> bool:
    """Whether a transposed left factor can stay where it is, though each step then reads another line."""
    size, depth = roles.left.dtype.size, roles.sizes[2]
    row_bytes = _stride(roles.left, roles.depth[0]) * size
    if row_bytes % (_CLASHING_BYTES // 2) == 0 or roles.left.access.array.bytes > 16 * target.l2_bytes:
        return False
    # Wide register blocks have time to wait for the second cache.
    return depth * CACHE_LINE <= 1.5 * target.l1_bytes or block_columns * size >= 4 * CACHE_LINE


def schedule_matmul(stage: Stage, roles: ContractionDims, target: CpuTarget) -> MatmulSchedule:
    """A block of the right factor fills half the second cache, and the left streams past it."""
    dtype = roles.left.dtype
    rows, columns, depth = roles.sizes
    block_rows, block_columns = register_block(target, dtype, roles.group)
    room = min(target.l2_bytes // 2, 384 << 10) // dtype.size
    by_columns = unit_stride_axis(roles.left, roles.rows) is not None
    is_load = roles.left.op is Form.LOAD and not roles.left.access.checks and len(roles.depth) <= 1
    reach = sum(_stride(roles.left, axis) * axis.extent for axis in roles.depth) * dtype.size
    along_depth = unit_stride_axis(roles.left, roles.depth) is not None
    packs_left = not is_load or (not along_depth and reach > target.l1_bytes // 2)
    if is_load and packs_left and by_columns:
        packs_left = not _is_cheap_to_read_across(roles, block_columns, target)
    if is_load:
        packs_left = choose("packs left", packs_left, (False, True))
    # The left factor is packed again for each block of columns, so then the blocks must be wide.
    narrowest = min(columns, 64 if not packs_left else 256 if by_columns else 128)
    step = block_size(depth, min(_MAX_DEPTH_STEP, max(256, room // narrowest)))
    ragged = stage.ragged and stage.ragged.axis
    step = min(step, 64) if ragged in roles.depth else step
    step = choose("depth", step, size_options(depth, 8, _MAX_DEPTH_STEP))
    width = min(1024, max(block_columns, room // step // block_columns * block_columns))
    if width < columns < width + block_columns:  # a second block would mostly repeat the first
        width = columns
    if width < columns or columns > block_columns:
        widths = size_options(columns, block_columns, 2048, block_columns)
        width = choose("columns", width, (n for n in widths if n * step * dtype.size <= _MAX_PACKED_BYTES))
    row_bytes = max([_stride(roles.right, axis) for axis in roles.depth[-1:]], default=0) * dtype.size
    # Rows that are far apart compete for the same few places in the cache.
    reach = depth * row_bytes * (1 if rows < 4 * block_rows else 8)
    packs_right = row_bytes > 256 and reach > (target.l1_bytes if rows > 2 * block_rows else target.l2_bytes)
    streams_right = _is_used_too_little_to_pack(stage, roles, block_rows, target)
    packs_right = choose("packs right", packs_right and not streams_right, (False, True))
    height = max(block_rows, min(48, 8192 // min(width, columns), 16384 // step if packs_left else 48))
    left_panel = 0
    if ragged in roles.rows:
        height = block_rows
    elif by_columns and packs_left:
        # Several cache lines of each row are read at once, but go to panels that fit the first cache.
        height, left_panel = (64, 16) if roles.rows[-1].extent >= 64 else (16, 0)
        left_panel = left_panel and choose("left panel", left_panel, (block_rows, 2 * block_rows, 8, 32))
    if ragged not in roles.rows or rows > block_rows:
        heights = (block_rows * n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32))
        height = choose("rows", height, (n for n in heights if n < rows + block_rows))
    collected_rows = max(height, room // min(width, columns))
    return MatmulSchedule(
        height, width, step, collected_rows, packs_left, packs_right, streams_right and not packs_right,
        left_panel, block_rows, block_columns,
    )  # fmt: skip
