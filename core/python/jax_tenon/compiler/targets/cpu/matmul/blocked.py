"""Emits a blocked matmul (GEMM) on one core: loops over cache blocks, packing and microkernel calls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from jax_tenon.compiler.graph.ops import Op
from jax_tenon.compiler.graph.rounding import MATMUL_BLOCK_TERMS
from jax_tenon.compiler.graph.types import BOOL, I64
from jax_tenon.compiler.llvm import memory
from jax_tenon.compiler.llvm.values import Value
from jax_tenon.compiler.loops import expr as e
from jax_tenon.compiler.loops.expr import Array, Expr, Form, post_order
from jax_tenon.compiler.loops.index import ZERO, Axis, Index, row_major
from jax_tenon.compiler.loops.stage import Stage
from jax_tenon.compiler.loops.substitution import Substitution
from jax_tenon.compiler.targets.cpu.blocking import (
    Span,
    block_size,
    block_sizes,
    cover,
    starts,
    volume,
    whole,
)
from jax_tenon.compiler.targets.cpu.context import Context
from jax_tenon.compiler.targets.cpu.matmul.epilogue import emit_epilogue
from jax_tenon.compiler.targets.cpu.matmul.lookahead import Queue, Region, following, loops_of, regions
from jax_tenon.compiler.targets.cpu.matmul.microkernel import Microkernel, emit_block_call, multiply_block
from jax_tenon.compiler.targets.cpu.matmul.packing import Matrix, Operands
from jax_tenon.compiler.targets.cpu.matmul.routine import has_microkernels
from jax_tenon.compiler.targets.cpu.matmul.schedule import MIN_COLD_BYTES, MatmulSchedule, stride_over
from jax_tenon.compiler.targets.cpu.matmul.sides import added_load, is_from_zero, is_same_place
from jax_tenon.compiler.targets.cpu.tile_accumulator import TileAccumulator, flush_periods
from jax_tenon.support.structs import NamedTuple

_Step: TypeAlias = tuple[Index, int]  # where it starts, and its length


def emit_blocked(
    context: Context, stage: Stage, schedule: MatmulSchedule, overlaps: bool, may_repeat: bool
) -> None:
    """`overlaps` says that another thread may write some of the same results."""
    with context.frame():
        _Blocked(context, stage, schedule, overlaps, may_repeat).run()


class _KStep(NamedTuple):
    spans: list[Span]
    skipped: Index  # points at the start of the block that belong to another step
    length: Value | int
    adds: Value


class _Blocked:
    def __init__(
        self, context: Context, stage: Stage, schedule: MatmulSchedule, overlaps: bool, may_repeat: bool
    ) -> None:
        assert stage.matmul is not None
        self._context, self._evaluator, self._stage = context, context.evaluator, stage
        self._dims = dims = schedule.dims
        self._matmul, self._dtype = stage.matmul, stage.matmul.dtype
        self._schedule, self._may_repeat = schedule, may_repeat
        self._block_m, self._block_n, block_k = schedule.block
        self._register_m, self._register_n = schedule.registers
        ragged = stage.ragged and stage.ragged.axis
        self._ragged_m, self._ragged_k = ragged in dims.m, ragged in dims.k
        self._k_sizes = block_sizes([axis.extent for axis in dims.k], block_k)
        self._steps = math.prod(-(-x.extent // n) for x, n in zip(dims.k, self._k_sizes, strict=True))
        self._terms = math.prod(self._k_sizes) * schedule.instruction.group  # of each step
        self._in_steps = self._ragged_k or self._steps > 1
        store = stage.stores[0]
        addend = added_load(store, self._matmul)
        self._adds_in_place = addend is not None and is_same_place(store, addend)
        is_bare = self._adds_in_place or (store.operands[0] is self._matmul and is_from_zero(self._matmul))
        is_matrix = (
            stride_over(store, whole(dims.m)) is not None and store.access.offset.stride(dims.n[0]) == 1
        )
        # Steps add to the result itself only if no other thread does, and its run of terms stays short.
        needs_tile = self._in_steps and (
            overlaps
            or store.access.array in self._evaluator.accumulating
            or bool(flush_periods(Op.ADD, self._dtype, self._steps, self._terms))
        )
        self._direct = is_bare and is_matrix and len(stage.stores) == 1 and not ragged and not needs_tile
        self._in_driver = has_microkernels(schedule, context.target)
        self._operands = Operands(context, schedule, {}, whole_vectors=self._in_driver)
        self._batch: dict[Axis, Index] = {}

    def run(self) -> None:
        dims, evaluator = self._dims, self._evaluator
        exact = not self._may_repeat
        width = block_size(dims.n[0].extent, self._block_n, self._register_n)
        for batch in cover(evaluator, whole(dims.batch), [1] * len(dims.batch), exact):
            self._batch = self._operands.batch = starts(batch)
            for (columns,) in cover(evaluator, whole(dims.n), [width], exact):
                with self._context.frame():
                    (self._run_in_steps if self._in_steps else self._run_at_once)(columns)

    def _run_at_once(self, columns: Span) -> None:
        k = whole(self._dims.k)
        adds = self._context.function.constant(self._direct and self._adds_in_place, BOOL)
        for _ in self._unless_group_is_empty():
            rhs = self._operands.rhs(k, columns)
            for rows in self._row_blocks(self._block_m, not self._may_repeat):
                with self._context.frame():
                    lhs, result = self._operands.lhs(rows, k), self._result(rows, columns)
                    ahead = self._ahead(rows, rows, columns, k)
                    self._multiply(lhs, rhs, result, (volume(rows), columns.size, volume(k)), adds, ahead)
                    self._finish(result, rows, columns)

    def _run_in_steps(self, columns: Span) -> None:
        """K takes several blocks, so a tall block of the result accumulates them in turn."""
        tall = self._dims.sizes[0] if self._direct else self._schedule.accumulated_rows
        for chunk in self._row_blocks(tall, not self._may_repeat):
            with self._context.frame():
                result = self._result(chunk, columns)
                accumulator = TileAccumulator(self._context, Op.ADD, result.array, self._steps, self._terms)
                if self._ragged_k:
                    accumulator.fill(e.constant(0, self._dtype))
                for step in self._k_steps():
                    with self._context.frame(), accumulator.step():
                        self._accumulate(result, chunk, columns, step)
                accumulator.finish()
                self._finish(result, chunk, columns)

    def _accumulate(self, result: Matrix, chunk: list[Span], columns: Span, step: _KStep) -> None:
        rhs = self._operands.rhs(step.spans, columns).along_k(step.skipped)
        extents = [span.size for span in chunk]
        for rows in cover(self._evaluator, chunk, self._row_sizes(extents, self._block_m), exact=True):
            above = row_major([r.start - c.start for r, c in zip(rows, chunk, strict=True)], extents)
            part = result._replace(offset=result.offset + above * result.outer)
            with self._context.frame():
                lhs = self._operands.lhs(rows, step.spans).along_k(step.skipped)
                ahead = self._ahead(chunk, rows, columns, step.spans)
                self._multiply(lhs, rhs, part, (volume(rows), columns.size, step.length), step.adds, ahead)

    def _ahead(self, chunk: list[Span], rows: list[Span], columns: Span, k: list[Span]) -> list[Region]:
        """What to prefetch under one block: the next lhs, and shares of the next rhs and of the epilogue."""
        if not self._schedule.looks_ahead:
            return []
        dims, batch = self._dims, [Span(axis, start, 1) for axis, start in self._batch.items()]
        outputs = [*batch, *chunk, columns]
        within_chunk = [x for x in loops_of(rows + k) if x not in loops_of(chunk)]
        lhs, rhs = following([*batch, *rows, *k]), following([*batch, columns, *k])
        epilogue = self._cold(self._stage.stores)
        found = list(regions(self._cold([dims.lhs]), lhs)) if loops_of(lhs) else []
        if loops_of(rhs):
            found += regions(self._cold([dims.rhs]), rhs, loops_of(rows))
        if not self._direct:
            found += regions(epilogue, outputs, within_chunk)
        elif not self._in_steps:
            found += regions(epilogue, following(outputs))
        return found

    def _cold(self, roots: Sequence[Expr]) -> list[Expr]:
        """One access for each large array and each way through it, outside fused reductions."""
        accesses = {
            (x.access.array, x.access.offset): x
            for x in post_order(roots, {self._matmul}, enter_reductions=False)
            if x.op in (Form.LOAD, Form.STORE) and not any(y.reduces for y in x.index_inputs)
        }
        return [
            x
            for (array, _), x in accesses.items()
            if array.bytes >= MIN_COLD_BYTES and not self._context.is_local(array)
        ]

    def _row_sizes(self, extents: list[int], wanted: int) -> list[int]:
        return block_sizes(extents, wanted, self._schedule.lhs_panel or 2)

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
        axes = self._dims.m
        if self._ragged_m:
            yield from (
                [span] for span, _, _ in self._walk_group(axes[0], min(axes[0].extent, self._block_m))
            )
        else:
            yield from cover(
                self._evaluator, whole(axes), self._row_sizes([x.extent for x in axes], wanted), exact
            )

    def _k_steps(self) -> Iterator[_KStep]:
        axes, f = self._dims.k, self._context.function
        if self._ragged_k:
            for span, skipped, count in self._walk_group(axes[0], self._k_sizes[0]):
                yield _KStep([span], skipped, count, f.constant(True, BOOL))
            return
        for k in cover(self._evaluator, whole(axes), self._k_sizes, exact=True):
            before = row_major([span.start for span in k], [1] * len(k))
            adds = self._evaluator.index(before + (self._direct and self._adds_in_place)).ne(0)
            yield _KStep(k, ZERO, volume(k), adds)

    # Operands.

    def _result(self, rows: list[Span], columns: Span) -> Matrix:
        if self._direct:
            store = self._stage.stores[0]
            offset = Substitution(self._batch | starts([*rows, columns])).index(store.access.offset)
            return Matrix(store.access.array, offset, stride_over(store, whole(self._dims.m)) or 0, 1)
        tile = self._context.local(Array(self._dtype, (volume(rows) * columns.size,)))
        return Matrix(tile, ZERO, columns.size, 1)

    def _multiply(
        self,
        lhs: Matrix,
        rhs: Matrix,
        result: Matrix,
        sizes: tuple[int, int, Value | int],
        adds: Value,
        ahead: list[Region],
    ) -> None:
        f, evaluator, dtype = self._context.function, self._evaluator, self._dtype
        rows, columns, k = sizes
        if self._in_driver:
            queue = Queue(self._context, ahead, 1) if ahead else None
            emit_block_call(self._context, self._schedule, (lhs, rhs, result), sizes, adds, queue)
            return
        is_deep = dtype.is_float and self._terms > MATMUL_BLOCK_TERMS
        main_width = min(self._register_n, columns)
        trips = k // self._schedule.k_unroll if isinstance(k, int) else 0
        panel = lhs.panel_width or rows
        calls = max(1, rows // panel) * -(-panel // self._register_m) * (columns // main_width)
        queue = Queue(self._context, ahead, calls * trips) if ahead and trips else None

        def number(x: Value | int) -> Value:
            return x if isinstance(x, Value) else f.constant(x, I64)

        def at(matrix: Matrix, offset: Index) -> Value:
            return memory.advance(
                evaluator.address(matrix.array, matrix.offset), evaluator.index(offset), dtype
            )

        for first, count in self._register_steps(rows, lhs.panel_width or rows, balance=False):
            for (row, height), (column, width) in self._register_blocks(count, columns):
                block = Microkernel(dtype, height, width, self._schedule.instruction, is_deep)
                is_main = width == main_width and (3 * height >= 2 * self._register_m - 1 or rows == height)
                if self._schedule.k_unroll > 1 and is_main:
                    block = block._replace(
                        strides=(lhs.inner, rhs.inner),
                        k_unroll=self._schedule.k_unroll,
                        prefetch=self._schedule.prefetch,
                        has_queue=queue is not None,
                    )
                multiply_block(
                    self._context, block, math.prod(self._k_sizes),
                    at(lhs, lhs.line(first) + row * lhs.outer), number(lhs.outer), number(lhs.inner),
                    at(rhs, rhs.line(column)), number(rhs.inner),
                    at(result, (first + row) * result.outer + column), number(result.outer),
                    number(k), adds, *(queue.next(trips) if queue and block.has_queue else ()),
                )  # fmt: skip

    def _register_blocks(self, rows: int, columns: int) -> Iterator[tuple[_Step, _Step]]:
        """The operand along the outer loop stays in L1, and the other streams past it."""
        if self._schedule.n_outermost:
            for column in self._register_steps(columns, self._register_n, balance=False):
                yield from (
                    (row, column) for row in self._register_steps(rows, self._register_m, balance=True)
                )
        else:
            for row in self._register_steps(rows, self._register_m, balance=True):
                yield from ((row, x) for x in self._register_steps(columns, self._register_n, balance=False))

    def _register_steps(self, extent: int, size: int, balance: bool) -> Iterator[_Step]:
        count, rest = divmod(extent, size)
        pieces = [(count, size), (1, rest)]
        if balance and count and 0 < rest <= size // 3:  # too few rows to keep the multipliers busy
            half = (size + rest) // 2
            halves = [(2, half)] if 2 * half == size + rest else [(1, half + 1), (1, half)]
            pieces = [(count - 1, size), *halves]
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
