"""Emits a stage that holds a matrix product, on one core.

The factors may be any expressions, so packing them also converts, pads and gathers the windows of a
convolution. Whatever else the stage computes runs on each block of the result while it is in cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_tenon.graph.ops import Op
from jax_tenon.graph.types import BOOL, I64
from jax_tenon.llvm import memory
from jax_tenon.llvm.values import Value
from jax_tenon.loops import expr as e
from jax_tenon.loops.cpu.blocking import Span, block_size, block_sizes, cover, volume, whole
from jax_tenon.loops.cpu.context import Context
from jax_tenon.loops.cpu.microkernel import Block, multiply_block, register_block
from jax_tenon.loops.cpu.roles import (
    ProductSchedule,
    Roles,
    pair_small_integers,
    schedule_product,
    unit_stride_axis,
)
from jax_tenon.loops.expr import Access, Array, Expr, Form
from jax_tenon.loops.index import ZERO, Axis, Index, row_major
from jax_tenon.loops.stage import Stage
from jax_tenon.loops.substitution import Substitution


class Matrix(NamedTuple):
    """A block in memory. For the right operand, `outer` steps from one panel of columns to the next."""

    array: Array
    offset: Index
    outer: int
    inner: int


def emit_product(context: Context, stage: Stage, roles: Roles, overlaps: bool, may_repeat: bool) -> None:
    """`overlaps` says that another thread may write some of the same results."""
    if context.target.machine.is_x86 and stage.ragged is None:
        roles = pair_small_integers(roles)
    with context.frame():
        _Product(context, stage, roles, overlaps, may_repeat).run()


def _at(spans: Sequence[Span], offsets: Sequence[Axis] | None = None) -> dict[Axis, Index]:
    steps = [ZERO] * len(spans) if offsets is None else [axis.index for axis in offsets]
    return {span.axis: span.start + step for span, step in zip(spans, steps, strict=True)}


def _counters(spans: Sequence[Span]) -> tuple[list[Axis], Index]:
    axes = [Axis(span.size) for span in spans]
    return axes, row_major([axis.index for axis in axes], [span.size for span in spans])


def _stage(axes: Sequence[Axis], stores: Sequence[Expr], keep: Expr | None = None) -> Stage:
    return Stage(tuple(axis for axis in axes if axis.extent > 1), tuple(stores), keep)


def _flat(array: Array, offset: Index) -> Access:
    return Access(array, (offset,), ())


def _stride_over(x: Expr, spans: Sequence[Span]) -> int | None:
    """The stride, if an access walks the block's points evenly in row-major order."""
    offset, moving = x.detail.offset, [span for span in spans if span.size > 1]
    step = offset.stride(moving[-1].axis) if moving else 0
    even = step is not None and all(
        offset.stride(s.axis) == step * volume(moving[i + 1 :]) for i, s in enumerate(moving)
    )
    return step if even else None


class _Product:
    def __init__(
        self, context: Context, stage: Stage, roles: Roles, overlaps: bool, may_repeat: bool
    ) -> None:
        assert stage.product is not None
        self._context, self._evaluator, self._stage, self._roles = context, context.evaluator, stage, roles
        self._product, self._dtype = stage.product, stage.product.dtype
        self._rows, self._columns = register_block(context.target, self._dtype, roles.paired)
        self._schedule: ProductSchedule = schedule_product(stage, roles, context.target)
        self._may_repeat = may_repeat
        ragged = stage.ragged and stage.ragged.axis
        self._ragged_rows, self._ragged_depth = ragged in roles.rows, ragged in roles.depth
        self._depth_sizes = block_sizes([axis.extent for axis in roles.depth], self._schedule.depth)
        self._in_steps = self._ragged_depth or self._depth_sizes != [axis.extent for axis in roles.depth]
        store, initial = stage.stores[0], self._product.operands[0]
        self._from_zero = initial.op is Form.CONSTANT and initial.detail == 0
        is_bare = (
            len(stage.stores) == 1 and store.operands[0] is self._product and self._from_zero and not ragged
        )
        is_bare = is_bare and _stride_over(store, whole(roles.rows)) is not None
        self._direct = (
            is_bare and store.detail.offset.stride(roles.column) == 1 and not (self._in_steps and overlaps)
        )
        self._batch: dict[Axis, Index] = {}

    def run(self) -> None:
        roles, evaluator = self._roles, self._evaluator
        exact = not self._may_repeat
        width = block_size(roles.column.extent, self._schedule.columns, self._columns)
        for batch in cover(evaluator, whole(roles.batch), [1] * len(roles.batch), exact):
            self._batch = _at(batch)
            for (columns,) in cover(evaluator, whole([roles.column]), [width], exact):
                with self._context.frame():
                    (self._run_in_steps if self._in_steps else self._run_at_once)(columns)

    def _run_at_once(self, columns: Span) -> None:
        depth = whole(self._roles.depth)
        for _ in self._unless_group_is_empty():
            right = self._right(depth, columns)
            for rows in self._row_blocks(self._schedule.rows, not self._may_repeat):
                with self._context.frame():
                    result = self._result(rows, columns)
                    self._multiply(
                        self._left(rows, depth), right, result, volume(rows), columns.size, volume(depth)
                    )
                    self._finish(result, rows, columns)

    def _run_in_steps(self, columns: Span) -> None:
        """The depth does not fit the cache, so a tall block of the result collects it part by part."""
        schedule, context = self._schedule, self._context
        tall = (
            math.prod(axis.extent for axis in self._roles.rows) if self._direct else schedule.collected_rows
        )
        for chunk in self._row_blocks(tall, not self._may_repeat):
            with context.frame():
                result = self._result(chunk, columns)
                for depth, adds, skipped, count in self._depth_steps(result):
                    with context.frame():
                        right = self._right(depth, columns)
                        right = right._replace(offset=right.offset + skipped * right.inner)
                        sizes = block_sizes([span.size for span in chunk], schedule.rows, 2)
                        for rows in cover(self._evaluator, chunk, sizes, exact=True):
                            above = row_major(
                                [r.start - c.start for r, c in zip(rows, chunk, strict=True)],
                                [c.size for c in chunk],
                            )
                            part = result._replace(offset=result.offset + above * result.outer)
                            with context.frame():
                                left = self._left(rows, depth)
                                left = left._replace(offset=left.offset + skipped * left.inner)
                                self._multiply(left, right, part, volume(rows), columns.size, count, adds)
                self._finish(result, chunk, columns)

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
            with f.loop(low, high, size) as at, self._evaluator.scope(position, at):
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
                self._evaluator, whole(axes), block_sizes([x.extent for x in axes], wanted, 2), exact
            )

    def _depth_steps(self, result: Matrix) -> Iterator[tuple[list[Span], Value, Index, Value | int]]:
        """Yields a block of the depth, whether to add to the result, and the block's part that counts."""
        axes, f = self._roles.depth, self._context.function
        if self._ragged_depth:
            fill = Axis(result.array.size)
            self._context.nest(
                _stage([fill], [e.store(_flat(result.array, fill.index), e.constant(0, self._dtype))]), True
            )
            for span, skipped, count in self._walk_group(axes[0], self._depth_sizes[0]):
                yield [span], f.constant(True, BOOL), skipped, count
            return
        for depth in cover(self._evaluator, whole(axes), self._depth_sizes, exact=True):
            before = row_major([span.start for span in depth], [1] * len(depth))
            yield depth, self._evaluator.index(before).ne(0), ZERO, volume(depth)

    # Operands.

    def _in_place(self, x: Expr, *spans: Span) -> Index:
        (placed,) = Substitution(self._batch | _at(spans))([x])
        offset: Index = placed.detail.offset
        return offset

    def _is_plain(self, x: Expr) -> bool:
        return x.op is Form.LOAD and not x.detail.checks and not x.inputs and x.detail.array.elements is None

    def _pack(self, x: Expr, place: Access, axes: Sequence[Axis], at: dict[Axis, Index]) -> None:
        self._context.nest(_stage(axes, [e.store(place, *Substitution(self._batch | at)([x]))]), True)

    def _left(self, rows: list[Span], depth: list[Span]) -> Matrix:
        x = self._roles.left
        if not self._schedule.packs_left and self._is_plain(x):
            outer, inner = _stride_over(x, rows), _stride_over(x, depth)
            if outer is not None and inner is not None:
                return Matrix(x.detail.array, self._in_place(x, *rows, *depth), outer, inner)
        array = self._context.local(Array(self._dtype, (volume(rows) * volume(depth),)))
        (row_axes, row), (depth_axes, k) = _counters(rows), _counters(depth)
        by_columns = unit_stride_axis(x, self._roles.rows) is not None
        outer, inner = (1, volume(rows)) if by_columns else (volume(depth), 1)
        axes = depth_axes + row_axes if by_columns else row_axes + depth_axes
        self._pack(
            x, _flat(array, row * outer + k * inner), axes, _at(rows, row_axes) | _at(depth, depth_axes)
        )
        return Matrix(array, ZERO, outer, inner)

    def _right(self, depth: list[Span], columns: Span) -> Matrix:
        x, width = self._roles.right, self._columns
        if not self._schedule.packs_right and self._is_plain(x) and x.detail.offset.stride(columns.axis) == 1:
            inner = _stride_over(x, depth)
            if inner is not None:
                return Matrix(x.detail.array, self._in_place(x, columns, *depth), width, inner)
        panels, rest = divmod(columns.size, width)
        panel_size = volume(depth) * width
        array = Array(self._dtype, ((panels + bool(rest)) * panel_size,))
        starts = self._batch | _at([columns, *depth])
        varying = frozenset().union(*(starts[axis].axes if axis in starts else {axis} for axis in x.axes))
        for _ in self._context.filling(array, x, varying):
            for first, count, size in ((0, panels, width), (panels, 1, rest)):
                if count and size:
                    panel, within, (depth_axes, k) = Axis(count), Axis(size), _counters(depth)
                    column = columns.start + (panel.index + first) * width + within.index
                    place = _flat(array, (panel.index + first) * panel_size + k * width + within.index)
                    at = _at(depth, depth_axes) | {columns.axis: column}
                    self._pack(x, place, [panel, *depth_axes, within], at)
        return Matrix(array, ZERO, panel_size, width)

    def _result(self, rows: list[Span], columns: Span) -> Matrix:
        if self._direct:
            store = self._stage.stores[0]
            offset = Substitution(self._batch | _at([*rows, columns])).index(store.detail.offset)
            return Matrix(store.detail.array, offset, _stride_over(store, whole(self._roles.rows)) or 0, 1)
        return Matrix(
            self._context.local(Array(self._dtype, (volume(rows) * columns.size,))), ZERO, columns.size, 1
        )

    def _multiply(
        self,
        left: Matrix,
        right: Matrix,
        result: Matrix,
        rows: int,
        columns: int,
        depth: Value | int,
        adds: Value | None = None,
    ) -> None:
        f, evaluator, dtype = self._context.function, self._evaluator, self._dtype

        def number(x: Value | int) -> Value:
            return x if isinstance(x, Value) else f.constant(x, I64)

        def at(matrix: Matrix, offset: Index) -> Value:
            return memory.advance(
                evaluator.address(matrix.array, matrix.offset), evaluator.index(offset), dtype
            )

        for row, height in self._register_steps(rows, self._rows, balance=True):
            for column, width in self._register_steps(columns, self._columns, balance=False):
                multiply_block(
                    self._context, Block(dtype, height, width, self._roles.paired),
                    at(left, row * left.outer), number(left.outer), number(left.inner),
                    at(right, column // self._columns * right.outer), number(right.inner),
                    at(result, row * result.outer + column), number(result.outer),
                    number(depth), f.constant(False, BOOL) if adds is None else adds,
                )  # fmt: skip

    def _register_steps(self, extent: int, size: int, balance: bool) -> Iterator[tuple[Index, int]]:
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
        if self._direct:
            return
        (row_axes, row), column = _counters(rows), Axis(columns.size)
        total = e.load(_flat(result.array, row * result.outer + column.index))
        if not self._from_zero:
            total = e.apply(Op.ADD, self._dtype, self._product.operands[0], total)
        stores = Substitution(replace={self._product: total})(self._stage.stores)
        place = Substitution(self._batch | _at([*rows, columns], [*row_axes, column]))
        keep = self._stage.keep and place([self._stage.keep])[0]
        self._context.nest(_stage([*row_axes, column], place(stores), keep), self._may_repeat)
