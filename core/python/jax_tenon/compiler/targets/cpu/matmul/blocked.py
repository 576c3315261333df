"""Emits a stage that holds a matrix product, on one core.

Whatever else the stage computes runs on each block of the result while that is in cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from jax_tenon.choices import options as choices
from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rounding import MATMUL_BLOCK_TERMS
from jax_tenon.compiler.graph.types import BOOL, I64
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Array, Expr, Form
from jax_tenon.compiler.loops.index import ZERO, Axis, Index, row_major
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.cpu.blocking import Span, block_size, block_sizes, cover, volume, whole
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.contraction import (
    ContractionDims,
    MatmulSchedule,
    group_narrow_factors,
    schedule_matmul,
)
from jax_tenon.compiler.targets.cpu.matmul.epilogue import emit_epilogue, is_from_zero
from jax_tenon.compiler.targets.cpu.matmul.microkernel import Block, multiply_block
from jax_tenon.compiler.targets.cpu.matmul.packing import Factors, Matrix, starts, stride_over
from jax_tenon.compiler.targets.cpu.tile_accumulator import TileAccumulator, flush_periods

_Step: TypeAlias = tuple[Index, int]  # where it starts, and its length

_MIN_UNROLLED_FLOPS = 24 << 20  # below this, unrolling takes longer to compile than it saves


def emit_matmul(
    context: Context, stage: Stage, roles: ContractionDims, overlaps: bool, may_repeat: bool
) -> None:
    """`overlaps` says that another thread may write some of the same results."""
    if stage.ragged is None:
        roles = group_narrow_factors(roles, context.target)
    with context.frame():
        _Product(context, stage, roles, overlaps, may_repeat).run()


def _adds_in_place(store: Expr, product: Expr) -> bool:
    """Whether the store only adds the product to what is already in its place."""
    value = store.operands[0]
    if value is product:
        old = product.operands[0]
    elif value.op is Op.ADD and product in value.operands and is_from_zero(product):
        old = value.operands[value.operands[0] is product]
    else:
        return False
    if old.op is not Form.LOAD or old.inputs or old.access.offset != store.access.offset:
        return False
    arrays = old.access.array, store.access.array
    return arrays[0] is arrays[1] or (
        all(hasattr(x, "buffer") for x in arrays) and arrays[0].buffer.final is arrays[1].buffer.final
    )


class _DepthStep(NamedTuple):
    spans: list[Span]
    skipped: Index  # points at the start of the block that belong to another step
    length: Value | int
    adds: Value


class _Product:
    def __init__(
        self, context: Context, stage: Stage, roles: ContractionDims, overlaps: bool, may_repeat: bool
    ) -> None:
        assert stage.matmul is not None
        self._context, self._evaluator, self._stage, self._roles = context, context.evaluator, stage, roles
        self._product, self._dtype = stage.matmul, stage.matmul.dtype
        self._schedule: MatmulSchedule = schedule_matmul(stage, roles, context.target)
        self._rows, self._columns = self._schedule.register_rows, self._schedule.register_columns
        self._may_repeat = may_repeat
        streams = self._schedule.streams_right
        is_large = streams or stage.flops * stage.repeats >= _MIN_UNROLLED_FLOPS
        self._unrolled_steps = choices.choose("depth unrolling", 4 if is_large else 1, (1, 2, 4, 8))
        distances = (0, 4, 8, 16, 32) if self._unrolled_steps > 1 else ()
        self._lookahead = choices.choose("depth prefetching", 8 if streams and distances else 0, distances)
        self._columns_first = choices.choose("columns outermost", False, (True,))
        ragged = stage.ragged and stage.ragged.axis
        self._ragged_rows, self._ragged_depth = ragged in roles.rows, ragged in roles.depth
        self._depth_sizes = block_sizes([axis.extent for axis in roles.depth], self._schedule.depth)
        self._steps = math.prod(
            -(-x.extent // n) for x, n in zip(roles.depth, self._depth_sizes, strict=True)
        )
        self._terms = math.prod(self._depth_sizes) * roles.group  # of each step
        self._in_steps = self._ragged_depth or self._steps > 1
        store = stage.stores[0]
        self._adds_in_place = _adds_in_place(store, self._product)
        is_bare = self._adds_in_place or (store.operands[0] is self._product and is_from_zero(self._product))
        is_matrix = (
            stride_over(store, whole(roles.rows)) is not None
            and store.access.offset.stride(roles.column) == 1
        )
        # Steps add to the result itself only if no other thread does, and its run of terms stays short.
        needs_tile = self._in_steps and (
            overlaps
            or store.access.array in self._evaluator.accumulating
            or bool(flush_periods(Op.ADD, self._dtype, self._steps, self._terms))
        )
        self._direct = is_bare and is_matrix and len(stage.stores) == 1 and not ragged and not needs_tile
        self._factors = Factors(context, roles, self._schedule, self._columns, {})
        self._batch: dict[Axis, Index] = {}

    def run(self) -> None:
        roles, evaluator = self._roles, self._evaluator
        exact = not self._may_repeat
        width = block_size(roles.column.extent, self._schedule.columns, self._columns)
        for batch in cover(evaluator, whole(roles.batch), [1] * len(roles.batch), exact):
            self._batch = self._factors.batch = starts(batch)
            for (columns,) in cover(evaluator, whole([roles.column]), [width], exact):
                with self._context.frame():
                    (self._run_in_steps if self._in_steps else self._run_at_once)(columns)

    def _run_at_once(self, columns: Span) -> None:
        depth = whole(self._roles.depth)
        adds = self._context.function.constant(self._direct and self._adds_in_place, BOOL)
        for _ in self._unless_group_is_empty():
            right = self._factors.right(depth, columns)
            for rows in self._row_blocks(self._schedule.rows, not self._may_repeat):
                with self._context.frame():
                    left, result = self._factors.left(rows, depth), self._result(rows, columns)
                    self._multiply(left, right, result, (volume(rows), columns.size, volume(depth)), adds)
                    self._finish(result, rows, columns)

    def _run_in_steps(self, columns: Span) -> None:
        """The depth does not fit the cache, so a tall block of the result collects it part by part."""
        tall = self._roles.sizes[0] if self._direct else self._schedule.collected_rows
        for chunk in self._row_blocks(tall, not self._may_repeat):
            with self._context.frame():
                result = self._result(chunk, columns)
                accumulator = TileAccumulator(
                    self._context, Op.ADD, result.array, ZERO, result.array.size, self._steps, self._terms
                )
                if self._ragged_depth:
                    accumulator.fill(e.constant(0, self._dtype))
                for step in self._depth_steps():
                    with self._context.frame(), accumulator.step():
                        self._collect(result, chunk, columns, step)
                accumulator.finish()
                self._finish(result, chunk, columns)

    def _collect(self, result: Matrix, chunk: list[Span], columns: Span, step: _DepthStep) -> None:
        right = self._factors.right(step.spans, columns).deeper(step.skipped)
        extents = [span.size for span in chunk]
        for rows in cover(self._evaluator, chunk, self._row_sizes(extents, self._schedule.rows), exact=True):
            above = row_major([r.start - c.start for r, c in zip(rows, chunk, strict=True)], extents)
            part = result._replace(offset=result.offset + above * result.outer)
            with self._context.frame():
                left = self._factors.left(rows, step.spans).deeper(step.skipped)
                self._multiply(left, right, part, (volume(rows), columns.size, step.length), step.adds)

    def _row_sizes(self, extents: list[int], wanted: int) -> list[int]:
        return block_sizes(extents, wanted, self._schedule.left_panel or 2)

    # Loops. A ragged axis is walked from its group's first point to its last.

    def _group(self) -> list[Value]:
        assert self._stage.ragged is not None
        with self._evaluator.scope():
            return [
                x.cast(I64) for x in self._evaluator.values(Substitution(self._batch)(self._stage.ragged[1:]))
            ]

    def _unless_group_is_empty(self) -> Iterator[None]:
        if self._stage.ragged is None:
            yield
            return
        low, high = self._group()
        with self._context.function.when(low < high), self._evaluator.scope():
            yield

    def _walk_group(self, axis: Axis, size: int) -> Iterator[tuple[Span, Index, Value]]:
        """Yields a block inside the axis, where in it the group's next point is, and how many follow."""
        f, position = self._context.function, Axis(axis.extent + 1)
        for _ in self._unless_group_is_empty():
            low, high = self._group()
            with (
                f.loop(low, high, size, max_trips=-(-axis.extent // size)) as at,
                self._evaluator.scope(position, at),
            ):
                start = position.index.clamp(axis.extent - size)
                yield Span(axis, start, size), position.index - start, f.intrinsic("smin", high - at, size)

    def _row_blocks(self, wanted: int, exact: bool) -> Iterator[list[Span]]:
        axes = self._roles.rows
        if self._ragged_rows:
            yield from (
                [span] for span, _, _ in self._walk_group(axes[0], min(axes[0].extent, self._schedule.rows))
            )
        else:
            yield from cover(
                self._evaluator, whole(axes), self._row_sizes([x.extent for x in axes], wanted), exact
            )

    def _depth_steps(self) -> Iterator[_DepthStep]:
        axes, f = self._roles.depth, self._context.function
        if self._ragged_depth:
            for span, skipped, count in self._walk_group(axes[0], self._depth_sizes[0]):
                yield _DepthStep([span], skipped, count, f.constant(True, BOOL))
            return
        for depth in cover(self._evaluator, whole(axes), self._depth_sizes, exact=True):
            before = row_major([span.start for span in depth], [1] * len(depth))
            adds = self._evaluator.index(before + (self._direct and self._adds_in_place)).ne(0)
            yield _DepthStep(depth, ZERO, volume(depth), adds)

    # Operands.

    def _result(self, rows: list[Span], columns: Span) -> Matrix:
        if self._direct:
            store = self._stage.stores[0]
            offset = Substitution(self._batch | starts([*rows, columns])).index(store.access.offset)
            return Matrix(store.access.array, offset, stride_over(store, whole(self._roles.rows)) or 0, 1)
        tile = self._context.local(Array(self._dtype, (volume(rows) * columns.size,)))
        return Matrix(tile, ZERO, columns.size, 1)

    def _multiply(
        self, left: Matrix, right: Matrix, result: Matrix, sizes: tuple[int, int, Value | int], adds: Value
    ) -> None:
        f, evaluator, dtype = self._context.function, self._evaluator, self._dtype
        rows, columns, depth = sizes
        is_deep = dtype.is_float and self._terms > MATMUL_BLOCK_TERMS

        def number(x: Value | int) -> Value:
            return x if isinstance(x, Value) else f.constant(x, I64)

        def at(matrix: Matrix, offset: Index) -> Value:
            return memory.advance(
                evaluator.address(matrix.array, matrix.offset), evaluator.index(offset), dtype
            )

        for first, count in self._register_steps(rows, left.panel_width or rows, balance=False):
            for (row, height), (column, width) in self._register_blocks(count, columns):
                block = Block(dtype, height, width, self._roles.group, self._roles.unsigned_left, is_deep)
                is_main = width == self._columns and (height >= self._rows - 2 or rows == height)
                if self._unrolled_steps > 1 and is_main:
                    block = block._replace(
                        strides=(left.inner, right.inner),
                        unrolled_steps=self._unrolled_steps,
                        lookahead=self._lookahead,
                    )
                multiply_block(
                    self._context, block, math.prod(self._depth_sizes),
                    at(left, left.line(first) + row * left.outer), number(left.outer), number(left.inner),
                    at(right, right.line(column)), number(right.inner),
                    at(result, (first + row) * result.outer + column), number(result.outer),
                    number(depth), adds,
                )  # fmt: skip

    def _register_blocks(self, rows: int, columns: int) -> Iterator[tuple[_Step, _Step]]:
        """The factor along the outer loop stays in the first cache, and the other streams past it."""
        if self._columns_first:
            for column in self._register_steps(columns, self._columns, balance=False):
                yield from ((row, column) for row in self._register_steps(rows, self._rows, balance=True))
        else:
            for row in self._register_steps(rows, self._rows, balance=True):
                yield from ((row, x) for x in self._register_steps(columns, self._columns, balance=False))

    def _register_steps(self, extent: int, size: int, balance: bool) -> Iterator[_Step]:
        count, rest = divmod(extent, size)
        pieces = [(count, size), (1, rest)]
        if balance and count and 0 < rest <= size // 3:  # too few rows to keep the multipliers busy
            half = (size + rest) // 2
            pieces = [
                (count - 1, size),
                *([(2, half)] if 2 * half == size + rest else [(1, half + 1), (1, half)]),
            ]
        start = 0
        for repeats, step in pieces:
            if repeats and step:
                counter = Axis(repeats)
                with self._evaluator.loop(counter):
                    yield counter.index * step + start, step
                start += repeats * step

    def _finish(self, result: Matrix, rows: list[Span], columns: Span) -> None:
        if not self._direct:
            emit_epilogue(self._context, self._stage, result, self._batch, [*rows, columns], self._may_repeat)
