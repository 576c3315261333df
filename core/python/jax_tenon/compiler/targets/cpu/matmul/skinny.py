"""Emits a product of a few rows by a large matrix, such as a small batch by a layer's weights.

Packing the matrix would take longer than using it, and leave the multipliers idle while memory is read.
So it is read in the order in which it lies, converted in registers, and prefetched a few rows ahead.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jax_tenon.choices.options import choose, part
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Array, Expr, Form, Reduction, post_order
from jax_tenon.compiler.loops.index import ZERO, Axis, Index
from jax_tenon.compiler.loops.nest import emit_nest
from jax_tenon.compiler.loops.schedule import Schedule, Split
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.loops.values import CACHE_LINE
from jax_tenon.compiler.targets.cpu.blocking import Span, block_size, cover, whole
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.cost import weight
from jax_tenon.compiler.targets.cpu.matmul.contraction import find_contraction, group_size
from jax_tenon.compiler.targets.cpu.matmul.epilogue import emit_epilogue
from jax_tenon.compiler.targets.cpu.matmul.packing import Matrix, counters, flat, nest_of, starts
from jax_tenon.compiler.targets.cpu.target import CpuTarget
from jax_tenon.compiler.targets.cpu.tile_accumulator import TileAccumulator

MIN_SIDE = 64  # of the matrix
_MAX_ROWS = 32
_MAX_TUNED_ROWS = 64
_LIGHT = 6  # instructions that make an element of the matrix, which each block of rows repeats


class SkinnyMatmul(NamedTuple):
    few: Expr
    matrix: Expr
    batch: list[Axis]
    rows: list[Axis]
    column: Axis
    depth: Axis
    source: Expr  # the load of the matrix's largest array

    def stride(self, axis: Axis) -> int:
        return self.source.access.offset.stride(axis) or 0

    @property
    def along_depth(self) -> bool:
        return self.stride(self.depth) == 1

    @property
    def row_count(self) -> int:
        return math.prod(axis.extent for axis in self.rows)


def find_skinny(stage: Stage, target: CpuTarget) -> SkinnyMatmul | None:
    product = stage.matmul
    if product is None or stage.fixed_axes or not product.dtype.is_float or len(product.reduction.axes) != 1:
        return None
    factors = product.operands[1].operands
    for few, matrix in (factors, factors[::-1]):
        thin = _as_thin(stage, few, matrix, product.reduction.axes[0])
        if thin is not None and _fits(thin, target):
            streams = choose("streams the matrix", _beats_packing(stage, thin, target), (False, True))
            return thin if streams else None
    return None


def _as_thin(stage: Stage, few: Expr, matrix: Expr, depth: Axis) -> SkinnyMatmul | None:
    """None unless the matrix is cheap to make, in whole vectors along its depth or its columns."""
    rows = [x for x in stage.axes if x in few.axes and x not in matrix.axes]
    columns = [x for x in stage.axes if x in matrix.axes and x not in few.axes]
    nodes = post_order([matrix])
    loads = [x for x in nodes if x.op is Form.LOAD]
    if not (rows and columns and loads) or matrix.reduces or any(x.access.checks for x in loads):
        return None
    source = max(loads, key=lambda x: stage.trips(x.axes))
    column = min(columns, key=lambda axis: abs(source.access.offset.stride(axis) or math.inf))
    batch = [x for x in stage.axes if x is not column and x not in rows]
    thin = SkinnyMatmul(few, matrix, batch, rows, column, depth, source)
    vector, across = (depth, column) if thin.along_depth else (column, depth)
    is_regular = thin.stride(vector) == 1 and thin.stride(across) > 0
    is_regular &= all(x.access.offset.stride(vector) in (0, 1) for x in loads)
    return thin if is_regular and weight(x for x in nodes if vector in x.axes) <= _LIGHT else None


def _fits(thin: SkinnyMatmul, target: CpuTarget) -> bool:
    rows, depth = thin.row_count, thin.depth.extent
    is_thin = rows <= _MAX_TUNED_ROWS and min(thin.column.extent, depth) >= max(MIN_SIDE, rows)
    return is_thin and rows * depth * thin.few.dtype.size <= target.l2_bytes // 2


def _beats_packing(stage: Stage, thin: SkinnyMatmul, target: CpuTarget) -> bool:
    # Packing costs the same for any number of rows. Here each total has a cost, for any depth.
    if thin.row_count > min(_MAX_ROWS, thin.depth.extent // 16 + 4):
        return False
    has_pairs = group_size(thin.few, thin.matrix, thin.depth, target) > 1
    rows, roles = thin.row_count, find_contraction(stage)
    if thin.along_depth and roles is not None and roles.column in thin.rows:
        # The few rows can be the vectors of a blocked product, which then packs only them.
        if has_pairs or (thin.matrix is thin.source and rows % target.lanes(thin.few.dtype)):
            return rows < _MAX_ROWS * 3 // 4
        return thin.matrix is not thin.source or rows < _MAX_ROWS // 2
    if has_pairs and rows > _MAX_ROWS // 2:  # only packed factors are multiplied in pairs
        return False
    if thin.along_depth:
        return True
    row_bytes = thin.stride(thin.depth) * thin.source.dtype.size
    if thin.matrix is not thin.source:
        return row_bytes > 2 * CACHE_LINE
    # A plain matrix that stays in the cache is not packed anyway.
    return row_bytes > 4 * CACHE_LINE and thin.depth.extent >= max(256, target.l2_bytes // 2 // row_bytes)


def emit_skinny_matmul(context: Context, stage: Stage, thin: SkinnyMatmul, may_repeat: bool) -> None:
    evaluator, target = context.evaluator, context.target
    # Row by row, a wide block of totals makes for long runs of memory.
    room = target.l1_bytes // 2 if thin.along_depth else target.l2_bytes // 8
    wanted = max(MIN_SIDE, room // thin.few.dtype.size // thin.row_count)
    width = block_size(thin.column.extent, wanted, 48 if thin.along_depth else 64)
    for batch in cover(evaluator, whole(thin.batch), [1] * len(thin.batch), exact=True):
        with context.frame():
            product = _OneOfBatch(context, thin, starts(batch))
            for (columns,) in cover(evaluator, whole([thin.column]), [width], exact=not may_repeat):
                with context.frame():
                    totals, block = product.totals(columns), [*whole(thin.rows), columns]
                    emit_epilogue(context, stage, totals, starts(batch), block, may_repeat)


class _OneOfBatch:
    """Copies the few rows, and then gives the totals of any block of columns."""

    def __init__(self, context: Context, thin: SkinnyMatmul, batch: dict[Axis, Index]) -> None:
        self._context, self._thin, self._batch = context, thin, batch
        self._dtype, self._registers = thin.few.dtype, context.target.machine.vector_registers
        self._lanes = context.target.lanes(self._dtype)
        self._few = self._local_rows(thin.depth.extent)
        (row_axes, row), k = counters(whole(thin.rows)), Axis(thin.depth.extent)
        (value,) = Substitution(batch | starts(whole([*thin.rows, thin.depth]), [*row_axes, k]))([thin.few])
        copy = e.store(flat(self._few.array, row * self._few.outer + k.index), value)
        with part("packing left"):
            context.nest(nest_of([*row_axes, k], [copy]), True)

    def totals(self, columns: Span) -> Matrix:
        totals = self._local_rows(columns.size)
        with part("streaming"):
            (self._sum_along_depth if self._thin.along_depth else self._sum_row_by_row)(totals, columns)
        return totals

    def _local_rows(self, length: int) -> Matrix:
        """Rows an odd number of cache lines apart, so that they do not compete for a place in the cache."""
        line = CACHE_LINE // self._dtype.size
        stride = (-(-length // line) | 1) * line
        return Matrix(
            self._context.local(Array(self._dtype, (self._thin.row_count * stride,))), ZERO, stride, 1
        )

    def _sum_along_depth(self, totals: Matrix, columns: Span) -> None:
        across = choose("register columns", 3, (2, 4, 6))
        splits = Split(1, across), self._row_split(across), Split(self._lanes)
        ahead = across * self._thin.stride(self._thin.column)
        self._multiply(totals, columns, whole([self._thin.depth])[0], splits, ahead)

    def _sum_row_by_row(self, totals: Matrix, columns: Span) -> None:
        thin, array = self._thin, totals.array
        vectors = choose("register vectors", self._registers // 8, (2, 4))
        step = block_size(thin.depth.extent, choose("rows at once", 16, (8, 32)))
        splits = Split(vectors * self._lanes), self._row_split(vectors), Split()
        steps = -(-thin.depth.extent // step)
        accumulator = TileAccumulator(self._context, Op.ADD, array, ZERO, array.size, steps, step)
        accumulator.fill(e.constant(0, self._dtype))
        for (depth,) in cover(self._context.evaluator, whole([thin.depth]), [step], exact=True):
            with accumulator.step():
                self._multiply(totals, columns, depth, splits, step * thin.stride(thin.depth))
        accumulator.finish()

    def _row_split(self, vectors: int) -> Split:
        """Even blocks of rows whose totals fill the registers, less the matrix's vectors and one more."""
        rows, most = self._thin.row_count, max(1, min(8, (self._registers - 1) // vectors - 1))
        most = choose("register rows", most, range(2, most))
        return Split(1, math.ceil(rows / math.ceil(rows / most)))

    def _multiply(
        self, totals: Matrix, columns: Span, depth: Span, splits: tuple[Split, ...], ahead: int
    ) -> None:
        """`splits` are those of the columns, the rows and the depth. `ahead` counts elements to prefetch."""
        thin, dtype, evaluator = self._thin, self._dtype, self._context.evaluator
        column, row, k = axes = [Axis(columns.size), Axis(thin.row_count), Axis(depth.size, 1)]
        few = e.load(flat(self._few.array, row.index * self._few.outer + depth.start + k.index))
        (matrix,) = Substitution(self._batch | starts([columns, depth], [column, k]))([thin.matrix])
        place = flat(totals.array, row.index * totals.outer + column.index)
        initial = e.constant(0, dtype) if thin.along_depth else e.load(place)
        total = e.reduce(dtype, (initial, e.apply(Op.MUL, dtype, few, matrix)), Reduction((k,), Op.ADD))
        nest, schedule = (
            nest_of([column, row], [e.store(place, total)]),
            Schedule(axes, dict(zip(axes, splits))),
        )
        before, array = evaluator.lookahead, thin.source.access.array
        evaluator.lookahead = {array: ahead * array.dtype.size}
        emit_nest(evaluator, nest, schedule, may_repeat=thin.along_depth)
        evaluator.lookahead = before
